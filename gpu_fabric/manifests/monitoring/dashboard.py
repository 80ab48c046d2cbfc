"""The Grafana dashboard."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.monitoring.alerts import AGENT_JOB, CONTROLLER_JOB
from gpu_fabric.spec import names

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_WIDTH = 24
_POOLS = f'{CONTROLLER_JOB},pool=~"$pool"'
_OURS = f'job=~"{names.AGENT}|{names.CONTROLLER}"'


def model() -> Object:
    """The dashboard's JSON model."""
    granted, nodes = _of_agents("gpu_fabric_node_gpus_granted"), f"gpu_fabric_pool_nodes{{{_POOLS}"
    plan_time = f"rate(gpu_fabric_controller_plan_seconds_bucket{{{CONTROLLER_JOB}}}[$__rate_interval])"
    gpus = "gpu_fabric_node_gpu_state"
    out_of_service = _of_agents(gpus, 'state=~"faulty|cordoned"')
    identity = f"max by (node, address, uuid, serial) (gpu_fabric_node_gpu_info{{{AGENT_JOB}}})"
    rows = [
        [
            _stat("Ready nodes", f'sum({nodes},state="ready"}})'),
            _stat("Waiting nodes", f'sum({nodes},state="waiting"}})', alarm="orange"),
            _stat("Failed nodes", f'sum({nodes},state="failed"}})', alarm="red"),
            _stat("GPUs on ready nodes", f"sum(gpu_fabric_pool_gpus{{{_POOLS}}})"),
            _stat("GPUs granted", f"sum({granted})"),
        ],
        [
            _stat("Faulty GPUs", _total(gpus, 'kind="gpu"', 'state="faulty"'), alarm="red"),
            _stat("Cordoned GPUs", _total(gpus, 'kind="gpu"', 'state="cordoned"'), alarm="orange"),
            _stat("VMs that lost NVLink", _total("gpu_fabric_node_nvlink_lost"), alarm="red"),
        ],
        [
            _series("VMs that could start", _of_pools("free_vms", "pool, size"), "{{pool}}, {{size}} GPUs", "none"),
            _series(
                "VMs that wait", _of_pools("pending_vms", "pool, tenant, size"), "{{tenant}}, {{size}} GPUs", "none"
            ),
            _graph("GPUs held by tenant", "tenant", _of_pools("gpus_held", "pool, tenant")),
            _panel(
                "bargauge",
                "GPU-hours by tenant",
                {"expr": gpu_hours("$__range", _POOLS), "instant": True, "legendFormat": "{{tenant}}"},
                {"min": 0, "decimals": 0},
            ),
        ],
        [
            _table("Pools", f"max by (pool, phase) (gpu_fabric_pool_phase{{{_POOLS}}})"),
            _table(
                "Nodes that are not ready",
                f'max by (pool, node, state, reason) (gpu_fabric_pool_node_state{{{_POOLS},state!="ready"}})',
            ),
        ],
        [
            _table(
                "Devices out of service",
                f"max by (node, address, state, reason) ({out_of_service}) "
                f"* on (node, address) group_left (uuid, serial) topk by (node, address) (1, {identity})",
            ),
            _graph("GPUs by state", "state", _of_agents(gpus, 'kind="gpu"')),
        ],
        [
            _graph("Nodes by state", "state", f"{nodes}}}"),
            _graph("GPUs by driver", "driver", _of_agents("gpu_fabric_node_gpus")),
            _graph("Devices on offer", "resource", _of_agents("gpu_fabric_node_offered")),
            _graph("Active partitions by size", "size", _of_agents("gpu_fabric_node_active_partitions")),
        ],
        [
            _graph(
                "Controller writes",
                "result",
                f"rate(gpu_fabric_controller_writes_total{{{CONTROLLER_JOB}}}[$__rate_interval])",
                "wps",
            ),
            _series("Time to plan a pass", f"histogram_quantile(0.99, sum by (le) ({plan_time}))", "p99", "s"),
            _graph("Memory of the largest pod", "job", f"process_resident_memory_bytes{{{_OURS}}}", "bytes", "max"),
            _graph(
                "CPU of the busiest pod",
                "job",
                f"rate(process_cpu_seconds_total{{{_OURS}}}[$__rate_interval])",
                "percentunit",
                "max",
            ),
        ],
    ]
    pool = {
        "name": "pool",
        "label": "Pool",
        "type": "query",
        "datasource": _SOURCE,
        "query": f"label_values(gpu_fabric_pool_gpus{{{CONTROLLER_JOB}}}, pool)",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
        "current": {"text": "All", "value": "$__all"},
    }
    source = {"name": "datasource", "label": "Data source", "type": "datasource", "query": "prometheus"}
    return {
        "uid": names.PART_OF,
        "title": names.PART_OF,
        "tags": ["gpu"],
        "schemaVersion": 39,
        "editable": False,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "templating": {"list": [source, pool]},
        "panels": _laid_out(rows),
    }


def gpu_hours(period: str, matchers: str = CONTROLLER_JOB) -> str:
    """The query for each tenant's GPU-hours in a period. `max` counts once where two leaders' series overlap."""
    held = f"max by (pool, tenant) (gpu_fabric_pool_gpus_held{{{matchers}}})"
    return f"sum by (tenant) (sum_over_time({held}[{period}:1m])) / 60"


def _of_pools(metric: str, labels: str) -> str:
    return f"max by ({labels}) (gpu_fabric_pool_{metric}{{{_POOLS}}})"


def _of_agents(metric: str, *matchers: str) -> str:
    """A query of the agents' metrics, limited to the chosen pools.

    An agent's metrics name no pool: the controller says which nodes a pool has.
    """
    return f"{metric}{{{','.join((AGENT_JOB, *matchers))}}} and on (node) gpu_fabric_pool_node_state{{{_POOLS}}}"


def _total(metric: str, *matchers: str) -> str:
    """A sum over series that exist only while there is trouble."""
    return f"sum({_of_agents(metric, *matchers)}) or vector(0)"


def _laid_out(rows: list[list[Object]]) -> list[Object]:
    panels: list[Object] = []
    top = 0
    for row in rows:
        height = 4 if row[0]["type"] == "stat" else 8
        edges = [_GRID_WIDTH * index // len(row) for index in range(len(row) + 1)]
        for panel, left, right in zip(row, edges, edges[1:], strict=False):
            panels.append(
                {"id": len(panels) + 1, "gridPos": {"x": left, "y": top, "w": right - left, "h": height}} | panel
            )
        top += height
    return panels


def _panel(kind: str, title: str, target: Object, defaults: Object) -> Object:
    return {
        "type": kind,
        "title": title,
        "datasource": _SOURCE,
        "targets": [{"refId": "A", "datasource": _SOURCE, **target}],
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def _stat(title: str, query: str, alarm: str = "") -> Object:
    steps = [{"color": "green", "value": None}, *([{"color": alarm, "value": 1}] if alarm else [])]
    return _panel("stat", title, {"expr": query, "instant": True}, {"thresholds": {"mode": "absolute", "steps": steps}})


def _table(title: str, query: str) -> Object:
    tidy = {"id": "organize", "options": {"excludeByName": {"Time": True, "Value": True}}}
    panel = _panel("table", title, {"expr": query, "instant": True, "format": "table"}, {"noValue": "None"})
    return panel | {"transformations": [tidy]}


def _graph(title: str, label: str, query: str, unit: str = "none", aggregate: str = "sum") -> Object:
    return _series(title, f"{aggregate} by ({label}) ({query})", "{{" + label + "}}", unit)


def _series(title: str, query: str, legend: str, unit: str) -> Object:
    return _panel("timeseries", title, {"expr": query, "legendFormat": legend}, {"unit": unit, "min": 0})

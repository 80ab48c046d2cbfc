"""Prometheus alert rules.

An agent is not trusted, so those on pools and nodes read the controller's job alone. Those on GPUs read the agents',
whose `node` label Prometheus sets.
"""

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names

AGENT_JOB = f'job="{names.AGENT}"'
CONTROLLER_JOB = f'job="{names.CONTROLLER}"'

_EXPLAIN_NODE = "Run `gpu-fabric explain node {{ $labels.node }}`."
_EXPLAIN_POOL = "Run `gpu-fabric explain pool {{ $labels.pool }}`."


def rule_groups() -> Object:
    """The `spec` of a PrometheusRule, which is also a Prometheus rule file."""
    rules = [
        _alert(
            "ControllerDown",
            f"absent(gpu_fabric_controller_leader{{{CONTROLLER_JOB}}} == 1)",
            "10m",
            "critical",
            "No gpu-fabric controller leads.",
            "Running VMs are safe, but new nodes are not set up and changes stop. Run `gpu-fabric status`.",
        ),
        _alert(
            "ControllerWritesFailing",
            f"sum by (kind) ({_writes('failed')}) > 0 unless sum by (kind) ({_writes('ok')}) > 0",
            "15m",
            "warning",
            "None of the controller's writes of a {{ $labels.kind }} succeeds.",
            "The controller's log and `gpu-fabric status` give the API server's answer.",
        ),
        _alert(
            "AgentDown",
            f"max by (node) (up{{{AGENT_JOB}}}) == 0",
            "10m",
            "warning",
            "The gpu-fabric agent on {{ $labels.node }} does not answer.",
            f"Running VMs are safe, but its device plugin grants no GPUs. {_EXPLAIN_NODE}",
        ),
        _alert("PoolFailed", _pools("Failed"), "5m", "critical", "Pool {{ $labels.pool }} has failed.", _EXPLAIN_POOL),
        _alert(
            "PoolDeletionStuck",
            _pools("Deleting"),
            "1h",
            "warning",
            "Pool {{ $labels.pool }} has been waiting to be deleted for an hour.",
            _EXPLAIN_POOL,
        ),
        _alert(
            "NodeFailed",
            f"max by (pool, node, reason) ({_nodes('failed')})",
            "5m",
            "warning",
            "Node {{ $labels.node }} has failed: {{ $labels.reason }}.",
            _EXPLAIN_NODE,
        ),
        # Not by reason: a node that goes round in circles changes its reason, which would start the clock again.
        _alert(
            "NodeStuck",
            "max by (pool, node) (" + _nodes("progressing", 'reason!="Queued"') + ")",
            "45m",
            "warning",
            "Node {{ $labels.node }} has been changing for 45 minutes.",
            _EXPLAIN_NODE,
        ),
        _alert(
            "NodeWaiting",
            "max by (pool, node, reason) (" + _nodes("waiting", 'reason!~"Queued|Paused"') + ")",
            "6h",
            "info",
            "Node {{ $labels.node }} has been waiting for six hours: {{ $labels.reason }}.",
            _EXPLAIN_NODE,
        ),
        _alert(
            "NoRoomForFullSizeVm",
            f"max by (pool) (gpu_fabric_pool_free_full_size_vms{{{CONTROLLER_JOB}}}) == 0",
            "15m",
            "info",
            "A full-size VM no longer fits in pool {{ $labels.pool }}.",
            "Run `gpu-fabric status --pool {{ $labels.pool }}` to see what is free, and who holds the rest.",
        ),
        # Not by reason either: a dying GPU is first unreachable, and then missing.
        _alert(
            "GpuFaulty",
            _gpus("faulty"),
            "1m",
            "warning",
            "Device {{ $labels.address }} on {{ $labels.node }} is faulty.",
            f"The others serve on, and a VM that holds it is not evicted. {_EXPLAIN_NODE}",
        ),
        _alert(
            "GpuCordonedLong",
            _gpus("cordoned"),
            "24h",
            "info",
            "Device {{ $labels.address }} on {{ $labels.node }} has been cordoned for a day.",
            "`gpu-fabric status` says why. To put it back in service, run "
            "`gpu-fabric uncordon {{ $labels.node }} --device-id {{ $labels.address }}`.",
        ),
        _alert(
            "NvLinkLost",
            f"max by (node, holder) (gpu_fabric_node_nvlink_lost{{{AGENT_JOB}}}) == 1",
            "1m",
            "critical",
            "The VM of pod {{ $labels.holder }} on {{ $labels.node }} has lost NVLink.",
            "It needs a restart. Run `gpu-fabric explain pod {{ $labels.holder }}`.",
        ),
    ]
    return {"groups": [{"name": names.PART_OF, "rules": rules}]}


def _writes(result: str) -> str:
    return f'rate(gpu_fabric_controller_writes_total{{{CONTROLLER_JOB},result="{result}"}}[5m])'


def _pools(phase: str) -> str:
    return f'max by (pool) (gpu_fabric_pool_phase{{{CONTROLLER_JOB},phase="{phase}"}})'


def _nodes(state: str, *matchers: str) -> str:
    return "gpu_fabric_pool_node_state{" + ",".join((CONTROLLER_JOB, f'state="{state}"', *matchers)) + "}"


def _gpus(state: str) -> str:
    return f'max by (node, address) (gpu_fabric_node_gpu_state{{{AGENT_JOB},state="{state}"}})'


def _alert(name: str, expression: str, lasting: str, severity: str, summary: str, description: str) -> Object:
    return {
        "alert": f"GpuFabric{name}",
        "expr": expression,
        "for": lasting,
        "labels": {"severity": severity},
        "annotations": {"summary": summary, "description": description},
    }

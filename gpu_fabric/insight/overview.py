"""The cluster at a glance: pools, nodes, GPUs, partitions and their holders."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from gpu_fabric.controller.node_state import NodeState, Verdict
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.insight import scheduling
from gpu_fabric.insight.fields import listed
from gpu_fabric.insight.judgement import Judgement, pool_names
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import resources, roles

FORMAT_VERSION = 1

_BUS_ID = "resource.kubernetes.io/pciBusID"


@dataclass(frozen=True)
class Cluster:
    """What is read: the controller's snapshot, and what tells who can ask for a GPU by DRA and who holds one."""

    snapshot: Snapshot
    claims: Mapping[str, Object] = field(default_factory=dict)
    slices: Mapping[str, Object] = field(default_factory=dict)
    device_classes: Mapping[str, Object] = field(default_factory=dict)


@dataclass(frozen=True)
class Device:
    address: str
    id: str
    kind: str
    driver: str | None
    iommu_group: int | None
    numa_node: int | None
    selected: bool
    holder: str | None


@dataclass(frozen=True)
class Partition:
    id: int
    addresses: list[str]
    active: bool
    holders: list[str]


@dataclass(frozen=True)
class NodeView:
    """Everything from `stale` on is the agent's word. It is `stale` if that is about an earlier spec or boot."""

    name: str
    pools: list[str]
    state: str
    reason: str
    message: str
    stale: bool
    devices: list[Device]
    partitions: list[Partition]
    offered: dict[str, int]
    workloads: list[str]
    warnings: list[str]

    @property
    def gpus(self) -> list[Device]:
        return [device for device in self.devices if device.kind == "gpu" and device.selected]

    @property
    def free_gpus(self) -> set[str]:
        return {gpu.address for gpu in self.gpus if not gpu.holder}


@dataclass(frozen=True)
class PoolView:
    name: str
    phase: str
    progress: str
    workload: str | None
    fabric_mode: str | None
    publisher: str | None
    nodes: dict[str, int]
    gpus: int
    gpus_held: int
    errors: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Overview:
    controller_runs: bool
    pools: list[PoolView]
    nodes: list[NodeView]

    def of_pool(self, name: str) -> "Overview":
        pools = [pool for pool in self.pools if pool.name == name]
        return replace(self, pools=pools, nodes=[node for node in self.nodes if name in node.pools])


def overview(cluster: Cluster, judgement: Judgement) -> Overview:
    claimed = _holders_by_dra(cluster.claims.values(), cluster.slices.values())
    nodes = [_node(node, verdict, claimed.get(name, {})) for name, (node, verdict) in judgement.members.items()]
    pools = [_pool(name, judgement, nodes) for name in sorted(judgement.pools)]
    return Overview(judgement.controller_runs, pools, nodes)


def _pool(name: str, judgement: Judgement, nodes: list[NodeView]) -> PoolView:
    summary, footprint = judgement.summaries[name], judgement.pools[name].footprint
    gpus = [gpu for node in nodes if node.pools[:1] == [name] for gpu in node.gpus]
    counts = {state: summary.counts[state] for state in ("ready", "progressing", "waiting", "failed")}
    return PoolView(
        name=name,
        phase=summary.phase,
        progress=summary.progress,
        workload=footprint.spec.workload if footprint else None,
        fabric_mode=roles.fabric_mode(footprint.spec) if footprint else None,
        publisher=footprint.publisher if footprint else None,
        nodes={"total": summary.counts.total()} | counts,
        gpus=len(gpus),
        gpus_held=sum(bool(gpu.holder) for gpu in gpus),
        errors=list(summary.errors),
        warnings=list(summary.warnings),
    )


def _node(node: NodeState, verdict: Verdict, claimed: Mapping[str, str]) -> NodeView:
    status = node.status
    devices = [
        Device(
            address=each["address"],
            id=each["id"],
            kind=each["kind"],
            driver=each.get("driver"),
            iommu_group=each.get("iommuGroup"),
            numa_node=each.get("numaNode"),
            selected=each.get("selected", False),
            holder=each.get("holder") or claimed.get(each["address"]),
        )
        for each in status.get("devices", ())
    ]
    holders = {device.address: device.holder for device in devices if device.holder}
    partitions = []
    for each in status.get("fabric", {}).get("partitions", ()):
        addresses, active = each.get("addresses", []), each.get("active", False)
        holding = sorted({holders[address] for address in addresses if address in holders}) if active else []
        partitions.append(Partition(each["id"], addresses, active, holding))
    return NodeView(
        name=node.name,
        pools=pool_names(node),
        state=verdict.state,
        reason=verdict.reason,
        message=verdict.message,
        stale=bool(status) and (node.phase is None or not node.reachable),
        devices=devices,
        partitions=partitions,
        offered=_offered(node),
        workloads=sorted({*status.get("workloads", ()), *holders.values()}),
        warnings=status.get("warnings", []),
    )


def _offered(node: NodeState) -> dict[str, int]:
    """The agent reports what has a plugin. The shared counter has none, and stands only in the Node."""
    offered = dict(node.status.get("offered", {}))
    counter = resources.resources(node.current.spec).counter if node.current else None
    if offered and counter and (quantity := node.node["status"]["allocatable"].get(counter)):
        offered[counter] = scheduling.count(quantity)
    return offered


def _holders_by_dra(claims: Iterable[Object], slices: Iterable[Object]) -> dict[str, dict[str, str]]:
    """By node, then by PCI address."""
    located = {
        (each["spec"]["pool"]["name"], device["name"]): (each["spec"].get("nodeName", ""), bus_id["string"].lower())
        for each in slices
        for device in listed(each, "spec", "devices")
        if "string" in (bus_id := device.get("attributes", {}).get(_BUS_ID, {}))
    }
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for claim in claims:
        status, namespace = claim.get("status", {}), claim["metadata"]["namespace"]
        users = [f"{namespace}/{each['name']}" for each in listed(status, "reservedFor")]
        for result in listed(status, "allocation", "devices", "results"):
            place = located.get((result["pool"], result["device"]))
            if place and result["driver"] == resources.DRA_DRIVER and not result.get("adminAccess"):
                holders[place[0]][place[1]] = ", ".join(users) or f"claim {namespace}/{claim['metadata']['name']}"
    return holders

"""The cluster at a glance: pools, nodes, GPUs, partitions and their holders."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gpu_fabric.api import cordons, scheduling
from gpu_fabric.api.gpu_node import GpuState
from gpu_fabric.api.gpu_pool import NodeCounts, PoolPhase
from gpu_fabric.api.status import State
from gpu_fabric.api.views.dra import ClaimView, SliceView
from gpu_fabric.api.views.gpu_node import DeviceView
from gpu_fabric.controller.evaluation import Evaluation, NodeEvaluation, PoolEvaluation
from gpu_fabric.insight.cluster import GPU_DRIVERS, Cluster
from gpu_fabric.pci import is_vfio
from gpu_fabric.plan.capacity import Free
from gpu_fabric.spec import names, own_dra
from gpu_fabric.spec.resources import NVIDIA_GPU

FORMAT_VERSION = 1

OUT_OF_SERVICE: tuple[GpuState, ...] = ("faulty", "cordoned")
STATEFUL_KINDS = ("gpu", "nvswitch")  # a card's other functions go with its GPU


@dataclass(frozen=True)
class Partition:
    id: int
    addresses: list[str]
    active: bool
    holders: list[str]


@dataclass(frozen=True)
class NodeOverview:
    """One node. From `devices` to `warnings` it is the agent's report, which is `stale` unless it describes now.

    `cordons` and `retired` are an administrator's words by address, whether or not the agent has heard of them.
    """

    name: str
    pools: list[str]
    state: State
    reason: str
    message: str
    stale: bool
    devices: list[DeviceView]
    partitions: list[Partition]
    offered: dict[str, int]
    workloads: list[str]
    warnings: list[str]
    cordons: dict[str, str]
    retired: dict[str, str]
    container_gpus: list[str]  # those that a VM pool keeps for containers
    unschedulable: bool  # the whole node is cordoned
    free: dict[str, int]  # by number of GPUs, how many VMs of that size could start now
    driver_version: str | None  # NVIDIA's, where the host runs it for the pool

    @property
    def gpus(self) -> list[DeviceView]:
        return [device for device in self.devices if device.kind == "gpu" and device.selected]

    @property
    def free_gpus(self) -> set[str]:
        return {gpu.address for gpu in self.gpus if gpu.state == "free"}

    @property
    def out_of_service(self) -> list[DeviceView]:
        return [device for device in self.devices if device.state in OUT_OF_SERVICE]

    def held_by(self, pod: str) -> list[DeviceView]:
        return [device for device in self.devices if pod in (device.holder or "").split(", ")]


@dataclass(frozen=True)
class PoolOverview:
    name: str
    phase: PoolPhase
    progress: str
    workload: str | None
    fabric_mode: str | None
    publisher: str | None
    nodes: NodeCounts
    gpus: int
    gpus_held: int
    gpus_faulty: int
    gpus_cordoned: int
    free: dict[str, int]
    errors: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Overview:
    controller_runs: bool
    missing_crds: list[str]  # by kind
    pools: list[PoolOverview]
    nodes: list[NodeOverview]

    def of_pool(self, name: str) -> "Overview":
        pools = [pool for pool in self.pools if pool.name == name]
        return replace(self, pools=pools, nodes=[node for node in self.nodes if name in node.pools])


def overview(cluster: Cluster, evaluation: Evaluation) -> Overview:
    claimed = _holders_by_dra(cluster.claims.values(), cluster.snapshot.slices.values())
    nodes = [_node(node, claimed.get(name, {})) for name, node in evaluation.nodes.items()]
    pools = [_pool(evaluation.pools[name], nodes) for name in sorted(evaluation.pools)]
    return Overview(evaluation.controller_runs, list(cluster.snapshot.missing_kinds), pools, nodes)


def node_overview(cluster: Cluster, node: NodeEvaluation) -> NodeOverview:
    claimed = _holders_by_dra(cluster.claims.values(), cluster.snapshot.slices_of(node.name))
    return _node(node, claimed.get(node.name, {}))


def _pool(pool: PoolEvaluation, nodes: list[NodeOverview]) -> PoolOverview:
    group = pool.resolved.plan.primary if pool.resolved else None
    own = [node for node in nodes if node.pools[:1] == [pool.name]]
    gpus = [gpu for node in own for gpu in node.gpus]
    sizes = sorted({size for node in own for size in node.free}, key=int)
    return PoolOverview(
        name=pool.name,
        phase=pool.phase,
        progress=pool.progress,
        workload=group.workload if group else None,
        fabric_mode=group.fabric_mode if group else None,
        publisher=group.publisher.name if group else None,
        nodes=pool.counts,
        gpus=len(gpus),
        gpus_held=sum(bool(gpu.holder) for gpu in gpus),
        gpus_faulty=sum(gpu.state == "faulty" for gpu in gpus),
        gpus_cordoned=sum(gpu.state == "cordoned" for gpu in gpus),
        free={size: sum(node.free.get(size, 0) for node in own) for size in sizes},
        errors=list(pool.errors),
        warnings=list(pool.warnings),
    )


def _node(node: NodeEvaluation, claimed: Mapping[str, str]) -> NodeOverview:
    devices = [_device(each, each.holder or claimed.get(each.address), node) for each in node.report.devices]
    holders = {device.address: device.holder for device in devices if device.holder}
    partitions = []
    for each in node.report.partitions:
        holding = {holders[address] for address in each.addresses if address in holders} if each.active else ()
        partitions.append(Partition(each.id, list(each.addresses), each.active, sorted(holding)))
    return NodeOverview(
        name=node.name,
        pools=node.pools,
        state=node.status.state,
        reason=node.status.reason,
        message=node.status.message,
        stale=node.stale,
        devices=devices,
        partitions=partitions,
        offered=_offered(node),
        workloads=sorted({*node.report.workloads, *holders.values()}),
        warnings=list(node.report.warnings),
        cordons=cordons.read(names.CORDON_ANNOTATION_PREFIX, node.view.annotations).reasons,
        retired=cordons.read(names.RETIRED_ANNOTATION_PREFIX, node.view.annotations).reasons,
        container_gpus=list(node.report.share.gpus) if node.report.share else [],
        unschedulable=node.view.unschedulable,
        free={str(size): count for size, count in _free(node, devices, claimed).items()},
        driver_version=node.report.driver_version,
    )


def _free(node: NodeEvaluation, devices: list[DeviceView], claimed: Mapping[str, str]) -> Free:
    """The agent hears of a claim only when its pod starts, and the scheduler has given its GPUs away before."""
    if not claimed:
        return node.free
    for_containers = node.report.share.gpus if node.report.share else ()
    free = (each.address for each in devices if each.kind == "gpu" and each.state == "free")
    room = node.room_among(set(free).difference(for_containers))
    return {size: min(count, room[size]) for size, count in node.free.items()}


def _device(device: DeviceView, holder: str | None, node: NodeEvaluation) -> DeviceView:
    """A device with its holder and state. No agent knows of claims, and one of the first release gives no state."""
    if device.state in OUT_OF_SERVICE or not device.selected or device.kind not in STATEFUL_KINDS:
        return device if holder == device.holder else replace(device, holder=holder)
    if holder:
        return replace(device, holder=holder, state="held", since=device.since if device.state == "held" else None)
    unbound = node.current and node.current.plan.primary.binder == "agent" and not is_vfio(device.driver)
    return device if device.state or unbound else replace(device, state="free")


def _offered(node: NodeEvaluation) -> dict[str, int]:
    """What our own publishers offer. The shared counter has no plugin, so it stands only in the Node."""
    offered = dict(node.report.offered)
    if node.stale and node.current and node.current.plan.primary.device_class:
        return {}  # the kubelet deletes the slice of a driver that is away
    if node.stale:  # then only a living kubelet knows what is left of it
        offered = {name: scheduling.allocatable(node.view, name) for name in offered} if node.view.ready else {}
    counter = node.current.plan.primary.resources.counter if node.current else None
    if offered and counter and (quantity := node.view.allocatable.get(counter)):
        offered[counter] = scheduling.count(quantity)
    if node.report.share and node.view.ready and (count := scheduling.allocatable(node.view, NVIDIA_GPU)):
        offered[NVIDIA_GPU] = count
    return offered


def _holders_by_dra(claims: Iterable[ClaimView], slices: Iterable[SliceView]) -> dict[str, dict[str, str]]:
    """Who holds each GPU through a claim: by node, then by PCI address."""
    located = {
        (each.pool, device): (each.node, address)
        for each in slices
        for device, address in each.devices.items()
        if address
    }
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for claim in claims:
        users = ", ".join(f"{claim.namespace}/{name}" for name in claim.reserved_for)
        for each in claim.devices:
            address = own_dra.address_of(each.device) if each.driver == own_dra.DRIVER else None
            place = (each.pool, address) if address else located.get((each.pool, each.device))
            if place and each.driver in GPU_DRIVERS and not each.admin_access:
                holders[place[0]][place[1]] = users or f"claim {claim.qualified_name}"
    return holders

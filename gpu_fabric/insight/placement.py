"""Why a pod has no node. Each node that could have it is tried, and the one that comes nearest gives the reason."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from gpu_fabric.api import scheduling
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import missing_labels
from gpu_fabric.api.views.node import Taint
from gpu_fabric.api.views.tenant_pod import TenantPodView
from gpu_fabric.controller.evaluation import Evaluation, NodeEvaluation
from gpu_fabric.controller.resolved import ResolvedPool
from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.insight.demand import Demand, on_offer, why_no_pool
from gpu_fabric.insight.explanation import (
    CONTROLLER_DOWN,
    UNDER_WAY,
    Explanation,
    explain_node,
    explain_pool,
    is_offering,
    labels_text,
    states_text,
)
from gpu_fabric.insight.overview import OUT_OF_SERVICE, NodeOverview, overview
from gpu_fabric.spec import names, own_dra
from gpu_fabric.spec.resources import NVIDIA_GPU
from gpu_fabric.text import listing

_SCHEDULABLE = "kubevirt.io/schedulable"
_CPU_MANAGER = frozenset({"kubevirt.io/cpumanager", "cpumanager"})  # the second before KubeVirt 1.8


class _Nearness(IntEnum):
    """How near a node comes to taking a pod. Full nodes are usual, so an idle one that could be mended is nearer."""

    NOT_SELECTED = auto()
    TOO_SMALL = auto()
    FULL = auto()
    FRAGMENTED = auto()
    OUT_OF_SERVICE = auto()
    TAINTED = auto()
    NOT_SERVING = auto()
    FITS = auto()


def why_unplaced(
    pod: TenantPodView,
    demand: Demand,
    cluster: Cluster,
    evaluation: Evaluation,
    placed: Callable[[], Iterable[TenantPodView]],
) -> Explanation:
    """Why a pod has no node. `placed` lists the pods that have one and have not ended; it is called once at most."""
    if not demand.names and not demand.allocated_on:
        return Explanation(
            "waiting", Reason.NO_GPU_REQUEST, f"it asks for nothing that a pool offers; {_scheduler_says(pod)}"
        )
    if demand.allocated_on and demand.allocated_on not in evaluation.nodes:
        message = f"its claim has GPUs on node {demand.allocated_on}, which is in no pool; {_scheduler_says(pod)}"
        return Explanation("waiting", Reason.UNSCHEDULABLE, message)

    def meets(pool: ResolvedPool | None) -> bool:
        return pool is not None and demand.names <= set(on_offer(pool, cluster.device_classes))

    offering = [pool for pool in evaluation.pools.values() if meets(pool.resolved)]
    declared = {pool.name for pool in offering}
    candidates = [
        node for node in evaluation.nodes.values() if declared.intersection(node.pools) or meets(node.current)
    ]
    candidates = [node for node in candidates if node.name == demand.allocated_on] or candidates
    outside = [
        node
        for name, node in cluster.snapshot.nodes.items()
        if name not in evaluation.nodes
        and demand.resources
        and all(scheduling.allocatable(node, each) for each in demand.resources)
    ]
    if (outside and not offering and not candidates) or (
        any(scheduling.may_use(node, pod) for node in outside)
        and not any(scheduling.may_use(node.view, pod) for node in candidates)
    ):
        message = f"of the nodes that it may use, only those outside our pools have {demand}; {_scheduler_says(pod)}"
        return Explanation("waiting", Reason.UNSCHEDULABLE, message)
    if not candidates:
        if offering:
            cause = explain_pool(offering[0], cluster, evaluation)
            return replace(cause, state="waiting") if cause.state == "ready" else cause
        # A pool that cannot be read may be the one that is meant.
        unread = (pool for pool in evaluation.pools.values() if not pool.resolved)
        meant = next((pool for pool in unread if any(pool.name in name for name in demand.names)), None)
        return explain_pool(meant, cluster, evaluation) if meant else why_no_pool(demand, cluster, evaluation)
    views = {view.name: view for view in overview(cluster, evaluation).nodes}
    trial = _Trial(pod, demand, evaluation, cluster, placed)
    tried = [(*trial.on(node, views[node.name]), node.name) for node in candidates]
    _, nearest, name = max(tried, key=lambda each: (each[0], len(views[each[2]].free_gpus)))
    others = Counter(explanation.reason for _, explanation, other in tried if other != name)
    rest = [f"the other nodes: {listing(f'{count} {reason}' for reason, count in others.most_common())}"]
    return replace(nearest, node=name, warnings=rest if others else [])


@dataclass
class _Trial:
    """One pod, tried on one node after another."""

    pod: TenantPodView
    demand: Demand
    evaluation: Evaluation
    cluster: Cluster
    placed: Callable[[], Iterable[TenantPodView]]

    def on(self, node: NodeEvaluation, view: NodeOverview) -> tuple[_Nearness, Explanation]:
        lacking = missing_labels(self.pod.node_selector, node.view.labels)
        # Labels that the controller or virt-handler sets are never the user's to add.
        unlabelled = node.owner is not None and lacking.get(names.POOL_LABEL) == node.owner
        kubevirts = {key: value for key, value in lacking.items() if _is_kubevirts(key)}
        if theirs := {
            k: v for k, v in lacking.items() if k not in kubevirts and not (unlabelled and k == names.POOL_LABEL)
        }:
            fix = "change the nodeSelector" + ("" if theirs.keys() & set(names.NODE_LABELS) else ", or label the node")
            message = f"node {node.name} lacks {labels_text(theirs)}; {fix}"
            return _Nearness.NOT_SELECTED, Explanation("failed", Reason.SELECTOR_MISMATCH, message)
        if kubevirts and _SCHEDULABLE not in kubevirts:
            fix = "virt-handler sets that by what the node can do, so change the VM's CPU or machine settings"
            if kubevirts.keys() & _CPU_MANAGER:
                fix = (
                    "a VM with dedicated cores needs the kubelet's cpuManagerPolicy: static and KubeVirt's feature "
                    "gate CPUManager, and virt-handler then sets that label; set both, or do not pin the VM"
                )
            message = f"node {node.name} lacks {labels_text(kubevirts)}; {fix}"
            return _Nearness.NOT_SELECTED, Explanation("failed", Reason.SELECTOR_MISMATCH, message)
        if not scheduling.affinity_allows(node.view, self.pod):
            message = f"its node affinity rules out node {node.name}; change the affinity, or label the node"
            return _Nearness.NOT_SELECTED, Explanation("failed", Reason.SELECTOR_MISMATCH, message)
        side = ""
        if view.container_gpus:
            for_containers = NVIDIA_GPU in self.demand.resources
            view, side = _one_side(view, for_containers), " for containers" if for_containers else " for VMs"
        if view.gpus and self.demand.gpus > len(view.gpus):
            message = f"it asks for {self.demand.gpus} GPUs, and node {node.name} has {len(view.gpus)}{side}"
            message = f"{message}; ask for fewer"
            return _Nearness.TOO_SMALL, Explanation("failed", Reason.REQUEST_TOO_LARGE, message)
        taints = scheduling.untolerated(node.view, self.pod)
        shortage = self._shortage(node, view)
        # A node that waits for its turn, or has one refused card, still offers GPUs.
        if shortage and node.intent == "Serve" and shortage[0] is not _Nearness.NOT_SERVING:
            return shortage
        ours = unlabelled or any(taint.key in (names.STARTUP_TAINT, names.DRAINING_TAINT) for taint in taints)
        if shortage or ours or not node.view.ready:
            cause = explain_node(node.view, self.cluster, self.evaluation)
            if cause.state != "ready":
                closed = "offers only some of its devices" if is_offering(node) and not ours else "takes no new work"
                return _Nearness.NOT_SERVING, cause.after(f"node {node.name} {closed}")
        if ours:
            return _Nearness.NOT_SERVING, self._unopened(node.name)
        if shortage:
            return shortage
        if taints:
            return _Nearness.TAINTED, _tainted(node.name, taints[0])
        if kubevirts:
            message = (
                f"virt-handler has not marked node {node.name} {_SCHEDULABLE}=true; check that its pod runs there, "
                "and that KubeVirt's `workloads` placement selects and tolerates the node"
            )
            return _Nearness.NOT_SERVING, Explanation("waiting", Reason.VIRT_HANDLER_NOT_READY, message)
        has = f"{self.demand} free" if self.demand.names else self.demand
        message = f"node {node.name} has {has}, so the cause is not the GPUs; {_scheduler_says(self.pod)}"
        return _Nearness.FITS, Explanation("waiting", Reason.UNSCHEDULABLE, message)

    def _unopened(self, node: str) -> Explanation:
        """Why a ready node still has our taint, or lacks our label."""
        if not self.evaluation.controller_runs:
            return CONTROLLER_DOWN.after(f"node {node} takes no new work")
        message = f"node {node} is ready, and the controller has yet to open it to pods; {UNDER_WAY}"
        return Explanation("progressing", Reason.AWAITING_CONTROLLER, message)

    def _shortage(self, node: NodeEvaluation, view: NodeOverview) -> tuple[_Nearness, Explanation] | None:
        demand, allocatable = self.demand, functools.partial(scheduling.allocatable, node.view)
        users = self._users.get(node.name, {})
        used = sum(users.values(), Counter[str]())
        short = [name for name, n in demand.resources.items() if n > allocatable(name) - used[name]]
        if not demand.names or (demand.resources and not short):
            return None
        pods = sorted({*view.workloads, *users})
        free, holders, stop = view.free_gpus, listing(pods), "stop it" if len(pods) == 1 else "stop enough of them"
        needed = max(demand.gpus, len(view.gpus)) if demand.whole_node else demand.gpus
        # Stopping a pod helps only where the node would then have enough.
        freeable = all(allocatable(name) >= demand.resources[name] for name in short)
        fitting = [set(each.addresses) for each in view.partitions if len(each.addresses) == demand.gpus]

        def fits(gpus: set[str]) -> bool:
            return len(gpus) >= needed and not (demand.partition and fitting and not any(map(gpus.issuperset, fitting)))

        offers = is_offering(node)
        in_slices = sum(len(each.devices) for each in self.cluster.snapshot.slices_of(node.name))
        in_slices += view.offered.get(node.current.plan.primary.device_class or "", 0) if node.current else 0
        serving = offers or view.state == "ready" or (in_slices and not node.stale and view.state != "failed")
        idle = {gpu.address for gpu in view.gpus if not gpu.holder}
        in_service = {gpu.address for gpu in view.gpus if gpu.state not in OUT_OF_SERVICE}
        # Either their return would be enough, or stopping every pod would not.
        if len(in_service) < len(view.gpus) and not fits(idle & in_service) and (fits(idle) or not fits(in_service)):
            if serving or view.reason == Reason.NO_GPU_IN_SERVICE:
                return _Nearness.OUT_OF_SERVICE, _out_of_service(view, demand, [] if fits(idle) else pods)
        elif holders and (
            (view.gpus and len(idle & in_service) < needed) or (short and freeable and not demand.partition)
        ):
            if idle and _asks_for_switches(demand, node):
                return _Nearness.FRAGMENTED, _partly_held(node.name, holders)
            message = f"node {node.name} has too little left for {demand}, beside {holders}; {stop}, or add a node"
            return _Nearness.FULL, Explanation("waiting", Reason.GPUS_TAKEN, message)
        if holders and serving and demand.partition and (not fits(free) or (short and offers)):
            message = (
                f"node {node.name} has {len(free)} free GPUs, but no partition of {demand.gpus} is on offer beside "
                f"{holders}; {stop}, ask for another size, or add a node"
            )
            return _Nearness.FRAGMENTED, Explanation("waiting", Reason.NO_FREE_PARTITION, message)
        if short and serving and any(device.kind == "nvswitch" for device in view.out_of_service):
            return _Nearness.OUT_OF_SERVICE, _out_of_service(view, demand, [])
        switch_is_held = any(device.kind == "nvswitch" and device.holder for device in view.devices)
        if serving and switch_is_held and _asks_for_switches(demand, node):
            return _Nearness.FRAGMENTED, _partly_held(node.name, holders)
        if short or not in_slices or min(in_slices, len(free)) < demand.gpus:
            has = ", ".join(f"{name}: {allocatable(name)}" for name in short) or "no ResourceSlice with enough devices"
            message = f"node {node.name} has {has}; ask for less, or read its publisher's log"
            return _Nearness.NOT_SERVING, Explanation("waiting", Reason.NOT_ENOUGH_OFFERED, message)
        return None

    @functools.cached_property
    def _users(self) -> dict[str, dict[str, Counter[str]]]:
        """By node, what each pod has of the resources in demand. The scheduler counts these, granted yet or not."""
        users: dict[str, dict[str, Counter[str]]] = defaultdict(dict)
        for pod in self.placed() if self.demand.resources else ():
            requests = scheduling.extended_requests(pod)
            if pod.node and not self.demand.resources.keys().isdisjoint(requests):
                users[pod.node][pod.qualified_name] = requests
        return users


def _asks_for_switches(demand: Demand, node: NodeEvaluation) -> bool:
    if node.current is None:
        return False
    names_of_switches = node.current.plan.primary.resources.nvswitches, own_dra.class_of(node.current.spec, "nvswitch")
    return not demand.names.isdisjoint(names_of_switches)


def _partly_held(node: str, holders: str) -> Explanation:
    message = (
        f"it needs the board of node {node}, and part of that is held by {holders}; stop what is named, or add a "
        "node, and set wholeBoard in the pool to keep boards whole"
    )
    return Explanation("waiting", Reason.BOARD_PARTLY_HELD, message)


def _one_side(node: NodeOverview, for_containers: bool) -> NodeOverview:
    """A node with `containerGpus`, as if it had only the containers' GPUs or only the VMs'."""
    devices = [each for each in node.devices if (each.address in node.container_gpus) == for_containers]
    elsewhere = {each.holder for each in node.devices} - {each.holder for each in devices}
    return replace(node, devices=devices, workloads=[name for name in node.workloads if name not in elsewhere])


def _out_of_service(node: NodeOverview, demand: Demand, holders: list[str]) -> Explanation:
    """`holders` are the pods that stand in the way as well."""
    states = {device.state for device in node.out_of_service}
    fix = " or ".join(verb for state, verb in (("faulty", "mend"), ("cordoned", "uncordon")) if state in states)
    stop = f" and stop {'enough of ' if len(holders) > 1 else ''}{listing(holders)}" if holders else ""
    message = (
        f"node {node.name} has too little in service for {demand}, as {states_text(node.out_of_service)}; "
        f"{fix} what it needs{stop}, ask for less, or add a node"
    )
    return Explanation("waiting", Reason.GPUS_OUT_OF_SERVICE, message, devices=node.out_of_service)


def _is_kubevirts(label: str) -> bool:
    return label in (_SCHEDULABLE, *_CPU_MANAGER) or label.partition("/")[0].endswith(".node.kubevirt.io")


def _tainted(node: str, taint: Taint) -> Explanation:
    if taint.key == scheduling.CORDON_TAINT:
        return Explanation("waiting", Reason.CORDONED, f"node {node} is cordoned; run `kubectl uncordon {node}`")
    written = taint.key + (f"={taint.value}" if taint.value else "") + f":{taint.effect}"
    return Explanation("waiting", Reason.TAINTED, f"node {node} has the taint {written}; tolerate it, or remove it")


def _scheduler_says(pod: TenantPodView) -> str:
    said = pod.scheduler_message
    return f"the scheduler says: {said}" if said else "no scheduler has tried it yet; check its schedulerName"

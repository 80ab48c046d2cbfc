"""Why a pod has no node. Each node that could have it is tried, and the one that comes nearest gives the reason."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from gpu_fabric.controller.footprint import Footprint
from gpu_fabric.controller.node_state import NodeState
from gpu_fabric.insight import scheduling
from gpu_fabric.insight.demand import Demand, on_offer, why_no_pool
from gpu_fabric.insight.explanation import (
    CONTROLLER_DOWN,
    UNDER_WAY,
    Explanation,
    explain_node,
    explain_pool,
    labels_text,
    missing_labels,
)
from gpu_fabric.insight.fields import listed
from gpu_fabric.insight.judgement import Judgement, pool_names
from gpu_fabric.insight.overview import Cluster, NodeView, overview
from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names
from gpu_fabric.text import listing

_CORDON = "node.kubernetes.io/unschedulable"
_SCHEDULABLE = "kubevirt.io/schedulable"


class _Nearness(IntEnum):
    """Waiting for a full node is the usual state of a busy pool, so an idle one that could be mended is nearer."""

    NOT_SELECTED = auto()
    TOO_SMALL = auto()
    FULL = auto()
    FRAGMENTED = auto()
    TAINTED = auto()
    NOT_SERVING = auto()
    FITS = auto()


def why_unplaced(
    pod: Object, demand: Demand, cluster: Cluster, judgement: Judgement, placed: Callable[[], Iterable[Object]]
) -> Explanation:
    """`placed` lists the pods that have a node and have not ended. It is called once at most."""
    if not demand.names and not demand.allocated_on:
        return Explanation("waiting", "NoGpuRequest", f"it asks for nothing that a pool offers; {_scheduler_says(pod)}")
    if demand.allocated_on and demand.allocated_on not in judgement.members:
        message = f"its claim has GPUs on node {demand.allocated_on}, which is in no pool; {_scheduler_says(pod)}"
        return Explanation("waiting", "Unschedulable", message)

    def meets(pool: Footprint | None) -> bool:
        return pool is not None and demand.names <= set(on_offer(pool.spec, cluster.device_classes))

    offering = [pool for pool in judgement.pools.values() if meets(pool.footprint)]
    declared = {pool.name for pool in offering}
    candidates = [
        node for node, _ in judgement.members.values() if declared.intersection(pool_names(node)) or meets(node.current)
    ]
    candidates = [node for node in candidates if node.name == demand.allocated_on] or candidates
    outside = [
        node
        for name, node in cluster.snapshot.nodes.items()
        if name not in judgement.members and demand.resources and _allocatable(node, demand)
    ]
    if (outside and not offering and not candidates) or (
        any(_selects(pod, node) for node in outside) and not any(_selects(pod, node.node) for node in candidates)
    ):
        message = f"of the nodes that it may use, only those outside our pools have {demand}; {_scheduler_says(pod)}"
        return Explanation("waiting", "Unschedulable", message)
    if not candidates:
        if offering:
            cause = explain_pool(offering[0], judgement)
            return replace(cause, state="waiting") if cause.state == "ready" else cause
        # A pool that cannot be read may be the one that is meant.
        unread = (pool for pool in judgement.pools.values() if not pool.footprint)
        meant = next((pool for pool in unread if any(pool.name in name for name in demand.names)), None)
        return explain_pool(meant, judgement) if meant else why_no_pool(demand, cluster, judgement)
    views = {view.name: view for view in overview(cluster, judgement).nodes}
    publishing = {each["spec"].get("nodeName") for each in cluster.slices.values() if each["spec"].get("devices")}
    trial = _Trial(pod, demand, judgement, publishing, placed)
    tried = [(*trial.on(node, views[node.name]), node.name) for node in candidates]
    _, nearest, name = max(tried, key=lambda each: (each[0], len(views[each[2]].free_gpus)))
    others = Counter(explanation.reason for _, explanation, other in tried if other != name)
    rest = [f"the other nodes: {listing(f'{count} {reason}' for reason, count in others.most_common())}"]
    return replace(nearest, node=name, warnings=rest if others else [])


@dataclass
class _Trial:
    pod: Object
    demand: Demand
    judgement: Judgement
    publishing: set[str]
    placed: Callable[[], Iterable[Object]]

    def on(self, node: NodeState, view: NodeView) -> tuple[_Nearness, Explanation]:
        lacking = missing_labels(self.pod["spec"].get("nodeSelector", {}), node.node)
        # Labels that the controller or virt-handler sets are never the user's to add.
        unlabelled = node.owner is not None and lacking.get(names.POOL_LABEL) == node.owner.name
        kubevirts = {key: value for key, value in lacking.items() if _is_kubevirts(key)}
        if theirs := {
            k: v for k, v in lacking.items() if k not in kubevirts and not (unlabelled and k == names.POOL_LABEL)
        }:
            fix = "change the nodeSelector" + ("" if theirs.keys() & set(names.NODE_LABELS) else ", or label the node")
            message = f"node {node.name} lacks {labels_text(theirs)}; {fix}"
            return _Nearness.NOT_SELECTED, Explanation("failed", "SelectorMismatch", message)
        if kubevirts and _SCHEDULABLE not in kubevirts:
            fix = "virt-handler sets that by what the node can do, so change the VM's CPU or machine settings"
            message = f"node {node.name} lacks {labels_text(kubevirts)}; {fix}"
            return _Nearness.NOT_SELECTED, Explanation("failed", "SelectorMismatch", message)
        if not scheduling.affinity_allows(node.node, self.pod):
            message = f"its node affinity rules out node {node.name}; change the affinity, or label the node"
            return _Nearness.NOT_SELECTED, Explanation("failed", "SelectorMismatch", message)
        if view.gpus and self.demand.gpus > len(view.gpus):
            message = f"it asks for {self.demand.gpus} GPUs, and node {node.name} has {len(view.gpus)}; ask for fewer"
            return _Nearness.TOO_SMALL, Explanation("failed", "RequestTooLarge", message)
        taints = scheduling.untolerated(node.node, self.pod)
        shortage = self._shortage(node, view)
        # A node that waits for its turn, or has one refused card, still offers GPUs.
        if shortage and node.intent == "Serve" and shortage[0] is not _Nearness.NOT_SERVING:
            return shortage
        ours = unlabelled or any(taint["key"] in (names.STARTUP_TAINT, names.DRAINING_TAINT) for taint in taints)
        if shortage or ours or not node.reachable:
            cause = explain_node(node.node, self.judgement)
            if cause.state != "ready":
                return _Nearness.NOT_SERVING, cause.after(f"node {node.name} takes no new work")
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
            return _Nearness.NOT_SERVING, Explanation("waiting", "VirtHandlerNotReady", message)
        has = f"{self.demand} free" if self.demand.names else self.demand
        message = f"node {node.name} has {has}, so the cause is not the GPUs; {_scheduler_says(self.pod)}"
        return _Nearness.FITS, Explanation("waiting", "Unschedulable", message)

    def _unopened(self, node: str) -> Explanation:
        """For a ready node that still has our taint, or lacks our label."""
        if not self.judgement.controller_runs:
            return Explanation("failed", "ControllerDown", CONTROLLER_DOWN).after(f"node {node} takes no new work")
        message = f"node {node} is ready, and the controller has yet to open it to pods; {UNDER_WAY}"
        return Explanation("progressing", "AwaitingController", message)

    def _shortage(self, node: NodeState, view: NodeView) -> tuple[_Nearness, Explanation] | None:
        demand, allocatable = self.demand, node.node["status"]["allocatable"]
        users = self._users.get(node.name, {})
        used = sum(users.values(), Counter[str]())
        short = [
            name
            for name, n in demand.resources.items()
            if n > scheduling.count(allocatable.get(name, "0")) - used[name]
        ]
        if not demand.names or (demand.resources and not short):
            return None
        free, holders = view.free_gpus, listing(sorted({*view.workloads, *users}))
        needed = max(demand.gpus, len(view.gpus)) if demand.whole_node else demand.gpus
        # Stopping a pod helps only where the node would then have enough.
        freeable = all(scheduling.count(allocatable.get(name, "0")) >= demand.resources[name] for name in short)
        crowded = (view.gpus and len(free) < needed) or (short and freeable and not demand.partition)
        if holders and crowded:
            message = f"node {node.name} has too little left for {demand}, beside {holders}; stop one, or add a node"
            return _Nearness.FULL, Explanation("waiting", "GpusTaken", message)
        fitting = [each for each in view.partitions if len(each.addresses) == demand.gpus]
        no_partition = demand.partition and fitting and not any(free >= set(each.addresses) for each in fitting)
        offers = any(node.status.get("offered", {}).values())
        serving = node.reachable and view.state != "failed" and (offers or node.name in self.publishing)
        if holders and serving and (no_partition or (demand.partition and short and offers)):
            message = (
                f"node {node.name} has {len(free)} free GPUs, but no partition of {demand.gpus} is on offer beside "
                f"{holders}; stop one, ask for another size, or add a node"
            )
            return _Nearness.FRAGMENTED, Explanation("waiting", "NoFreePartition", message)
        if short or node.name not in self.publishing or len(free) < demand.gpus:
            has = (
                ", ".join(f"{name}: {allocatable.get(name, 0)}" for name in short)
                or "no ResourceSlice with enough devices"
            )
            message = f"node {node.name} has {has}; ask for less, or read its publisher's log"
            return _Nearness.NOT_SERVING, Explanation("waiting", "NotEnoughOffered", message)
        return None

    @functools.cached_property
    def _users(self) -> dict[str, dict[str, Counter[str]]]:
        """By node, what each pod has of the resources in demand. The scheduler counts these, granted yet or not."""
        users: dict[str, dict[str, Counter[str]]] = defaultdict(dict)
        for pod in self.placed() if self.demand.resources else ():
            requests = scheduling.extended_requests(pod)
            if not self.demand.resources.keys().isdisjoint(requests):
                users[pod["spec"]["nodeName"]][f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"] = requests
        return users


def _is_kubevirts(label: str) -> bool:
    return label == _SCHEDULABLE or label.partition("/")[0].endswith(".node.kubevirt.io")


def _selects(pod: Object, node: Object) -> bool:
    return not missing_labels(pod["spec"].get("nodeSelector", {}), node) and scheduling.affinity_allows(node, pod)


def _allocatable(node: Object, demand: Demand) -> bool:
    return all(scheduling.count(node["status"]["allocatable"].get(name, "0")) for name in demand.resources)


def _tainted(node: str, taint: Object) -> Explanation:
    if taint["key"] == _CORDON:
        return Explanation("waiting", "Cordoned", f"node {node} is cordoned; run `kubectl uncordon {node}`")
    written = taint["key"] + (f"={taint['value']}" if taint.get("value") else "") + f":{taint['effect']}"
    return Explanation("waiting", "Tainted", f"node {node} has the taint {written}; tolerate it, or remove it")


def _scheduler_says(pod: Object) -> str:
    conditions = listed(pod, "status", "conditions")
    said = next((each.get("message") for each in conditions if each["type"] == "PodScheduled"), None)
    return f"the scheduler says: {said}" if said else "no scheduler has tried it yet; check its schedulerName"

"""The one reason why a pod or a KubeVirt VM is not running."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from gpu_fabric.controller.node_state import ready_condition
from gpu_fabric.controller.snapshot import is_deleting
from gpu_fabric.insight.demand import claim_names, demand_of
from gpu_fabric.insight.explanation import Explanation, explain_node
from gpu_fabric.insight.fields import listed
from gpu_fabric.insight.judgement import Judgement
from gpu_fabric.insight.overview import Cluster, overview
from gpu_fabric.insight.placement import why_unplaced
from gpu_fabric.kube.api import Object
from gpu_fabric.text import listing

_MERELY_STARTING = ("ContainerCreating", "PodInitializing")
_DISK_STATUSES = ("Provisioning", "WaitingForVolumeBinding", "DataVolumeError", "ErrorPvcNotFound")


@dataclass(frozen=True)
class Workload:
    """A pod, or a VM with as much of it as exists. `warnings` are the Warning events about those."""

    pod: Object | None = None
    machine: Object | None = None
    instance: Object | None = None
    warnings: list[Object] = field(default_factory=list)
    placed_pods: Callable[[], Iterable[Object]] = list


def explain_workload(workload: Workload, cluster: Cluster, judgement: Judgement) -> Explanation:
    subject = workload.machine or workload.instance or workload.pod
    assert subject is not None
    pod, instance = workload.pod, workload.instance
    node = pod["spec"].get("nodeName") if pod else _status(instance).get("nodeName")
    if is_deleting(subject):
        message = "it is being deleted, and its GPUs are free once it has gone"
        return _unreachable(node, cluster) or Explanation("progressing", "Terminating", message, node)
    if _status(instance).get("phase") in ("Succeeded", "Failed"):
        return _ended(workload, node)
    if any(is_deleting(each) for each in (instance, pod) if each) or (
        instance and _status(pod).get("phase") == "Succeeded"
    ):
        message = "its guest is being shut down, and its GPUs are free once its pod has gone"
        return _unreachable(node, cluster) or Explanation("progressing", "Stopping", message, node)
    if pod is None:
        return _without_pod(workload, cluster)
    found = _explain_pod(pod, workload, cluster, judgement)
    if found.reason == "Running" and instance and _status(instance).get("phase") != "Running":
        cause = _kubevirt_says(workload) or "this ends by itself"
        return Explanation("progressing", "GuestStarting", f"its pod runs, but not yet the guest: {cause}", found.node)
    return found


def _status(obj: Object | None) -> Object:
    return (obj or {}).get("status") or {}


def _unreachable(node: str | None, cluster: Cluster) -> Explanation | None:
    """For any node, in a pool or not. Only its kubelet can start a pod, or confirm that one has gone."""
    if node is None or node not in cluster.snapshot.nodes:
        return None
    if ready_condition(cluster.snapshot.nodes[node]).get("status") == "True":
        return None
    message = f"it is on node {node}, which is not Ready; mend that, or delete it from the cluster"
    return Explanation("waiting", "Unreachable", message, node)


def _ended(workload: Workload, node: str | None) -> Explanation:
    """The instance's phase counts, since its pod may run on, or end well, after the guest has failed."""
    if _status(workload.instance)["phase"] == "Succeeded":
        return Explanation("waiting", "VmStopped", "its guest has ended; start it again", node)
    if workload.pod and (failure := _pod_failure(workload.pod)):
        return failure
    cause = _kubevirt_says(workload) or _status(workload.instance).get("reason") or "KubeVirt gives no cause"
    message = f"its guest has failed ({cause}); see its events and its launcher pod's log, and start it again"
    return _crash_loop(workload.machine) or Explanation("failed", "VmFailed", message, node)


def _crash_loop(machine: Object | None) -> Explanation | None:
    """Only for a VM with no live instance: `startFailure` lingers while the next one starts."""
    status = _status(machine)
    if status.get("printableStatus") != "CrashLoopBackOff" and not status.get("startFailure"):
        return None
    count = (status.get("startFailure") or {}).get("consecutiveFailCount")
    message = (
        f"its starts keep failing{f' ({count} in a row)' if count else ''}, and KubeVirt waits longer after each; "
        "see its events, and its launcher pod's log at the next try"
    )
    return Explanation("failed", "VmCrashLooping", message)


def _pod_failure(pod: Object) -> Explanation | None:
    status, node = _status(pod), pod["spec"].get("nodeName")
    if status.get("reason") == "UnexpectedAdmissionError":
        message = (
            f"the kubelet refused it ({status.get('message')}); a refused pod is never tried again, so re-create it"
        )
        return Explanation("failed", "AdmissionRefused", message, node)
    if status.get("phase") == "Failed":
        cause = status.get("message") or status.get("reason") or "a container ended with an error"
        return Explanation("failed", "PodFailed", f"{cause}; see its log, and re-create it", node)
    return None


def _explain_pod(pod: Object, workload: Workload, cluster: Cluster, judgement: Judgement) -> Explanation:
    status, node = _status(pod), pod["spec"].get("nodeName")
    if status.get("phase") == "Succeeded":
        return Explanation("ready", "Completed", "it has ended, and holds no GPUs", node)
    if failure := _pod_failure(pod):
        return failure
    if node:
        return _unreachable(node, cluster) or _on_its_node(pod, node, workload, cluster, judgement)
    if gates := [gate["name"] for gate in listed(pod, "spec", "schedulingGates")]:
        message = f"it waits at the scheduling gate {listing(gates)}; ask whatever set that, such as a queue"
        return Explanation("waiting", "SchedulingGated", message)
    namespace, claims = pod["metadata"]["namespace"], []
    for declared, name in claim_names(pod):
        if (claim := cluster.claims.get(f"{namespace}/{name}") if name else None) is None:
            return Explanation("waiting", "ClaimMissing", f"it has no claim yet; create {declared} in {namespace}")
        claims.append(claim)
    return why_unplaced(pod, demand_of(pod, claims, cluster, judgement), cluster, judgement, workload.placed_pods)


def _on_its_node(pod: Object, node: str, workload: Workload, cluster: Cluster, judgement: Judgement) -> Explanation:
    status, member = _status(pod), judgement.members.get(node)
    containers = (*listed(status, "initContainerStatuses"), *listed(status, "containerStatuses"))
    waits = {each["name"]: each["state"]["waiting"] for each in containers if "waiting" in each.get("state", {})}
    stuck = next((name for name, wait in waits.items() if wait.get("reason") not in _MERELY_STARTING), None)
    if stuck:
        wait, where = waits[stuck], f"-n {pod['metadata']['namespace']} describe pod {pod['metadata']['name']}"
        message = f"container {stuck} is in {wait.get('reason')} ({wait.get('message', '')}); see `kubectl {where}`"
        return Explanation("failed", "ContainerCannotStart", message, node)
    if status.get("phase") == "Running":
        title = f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
        devices = (
            device for each in overview(cluster, judgement).nodes if each.name == node for device in each.devices
        )
        held = [device.address for device in devices if title in (device.holder or "").split(", ")]
        return Explanation(
            "ready", "Running", f"it runs on {node}" + (f" with {listing(held, 16)}" if held else ""), node
        )
    if member and member[1].state == "failed":
        return explain_node(member[0].node, judgement).after(f"it is on node {node}, which has failed")
    if warning := _latest_warning(workload, pod, ignoring="FailedScheduling"):
        return Explanation("waiting", "StartFailing", f"the kubelet on {node} keeps trying; mend this: {warning}", node)
    return Explanation("progressing", "PodStarting", f"the kubelet on {node} is starting it; this ends by itself", node)


def _without_pod(workload: Workload, cluster: Cluster) -> Explanation:
    machine, instance = workload.machine or {}, workload.instance
    shown = _status(machine).get("printableStatus")
    said = _kubevirt_says(workload)
    wanted = machine.get("spec", {})
    off = wanted.get("running") is False or wanted.get("runStrategy") in ("Halted", "Manual")
    if instance is None and off:
        return Explanation("waiting", "VmStopped", f"it is stopped; run `virtctl start {machine['metadata']['name']}`")
    spec = instance["spec"] if instance else wanted.get("template", {}).get("spec", {})
    if forbidden := _not_permitted(spec, cluster.snapshot.kubevirts.values()):
        message = (
            f"KubeVirt's permittedHostDevices lacks {listing(forbidden)}; use a name that a pool offers, "
            "or with kubevirt.manage off add the entries of the pool's `kubevirt` output"
        )
        return Explanation("failed", "DeviceNotPermitted", message)
    if instance is None and (looping := _crash_loop(machine)):
        return looping
    if shown in _DISK_STATUSES:
        return Explanation("waiting", "DiskNotReady", f"it is in {shown}; see its DataVolume and PersistentVolumeClaim")
    if said:
        return Explanation("failed", "KubeVirtRefused", f"KubeVirt has made no pod for it; mend this: {said}")
    if shown == "Stopped":
        return Explanation("waiting", "VmStopped", "its guest has ended; start it again")
    return Explanation(
        "progressing", "AwaitingKubeVirt", "KubeVirt has made no pod yet; if this lasts, check virt-controller"
    )


def _not_permitted(spec: Object, kubevirts: Iterable[Object]) -> list[str]:
    """Without permittedHostDevices, KubeVirt forbids nothing."""
    devices = spec.get("domain", {}).get("devices", {})
    asked = dict.fromkeys(each.get("deviceName") for key in ("gpus", "hostDevices") for each in listed(devices, key))
    for live in kubevirts:
        lists = live.get("spec", {}).get("configuration", {}).get("permittedHostDevices")
        if lists is not None:
            permitted = {entry.get("resourceName") for entries in lists.values() for entry in entries or ()}
            return [name for name in asked if name and name not in permitted]
    return []


def _kubevirt_says(workload: Workload) -> str:
    for obj in filter(None, (workload.instance, workload.machine)):
        for each in listed(obj, "status", "conditions"):
            if (each["type"], each["status"]) in (("Synchronized", "False"), ("Failure", "True")):
                return str(each.get("message") or each.get("reason", ""))
    return _latest_warning(workload, workload.instance) if workload.instance else ""


def _latest_warning(workload: Workload, about: Object, ignoring: str = "") -> str:
    events = [
        event
        for event in workload.warnings
        if event["involvedObject"].get("uid") == about["metadata"]["uid"] and event.get("reason") != ignoring
    ]
    latest = max(events, key=lambda each: each.get("lastTimestamp") or each.get("eventTime") or "", default=None)
    return f"{latest.get('reason')}: {latest.get('message')}" if latest else ""

"""The one reason why a pod or a KubeVirt VM is not running."""

import re
from collections.abc import Iterable
from dataclasses import replace

from gpu_fabric.api import scheduling
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.kubevirt import InstanceView, KubeVirtView, MachineView
from gpu_fabric.api.views.tenant_pod import TenantPodView
from gpu_fabric.controller.evaluation import Evaluation
from gpu_fabric.insight.cluster import Cluster, Workload
from gpu_fabric.insight.demand import demand_of
from gpu_fabric.insight.explanation import Explanation, explain_node, is_offering, states_text
from gpu_fabric.insight.overview import OUT_OF_SERVICE, NodeOverview, node_overview
from gpu_fabric.insight.placement import why_unplaced
from gpu_fabric.spec import names
from gpu_fabric.text import listing

_MERELY_STARTING = ("ContainerCreating", "PodInitializing")
_DISK_STATUSES = ("Provisioning", "WaitingForVolumeBinding", "DataVolumeError", "ErrorPvcNotFound")


def explain_workload(workload: Workload, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    subject = workload.machine or workload.instance or workload.pod
    assert subject is not None
    pod, instance = workload.pod, workload.instance
    node = pod.node if pod else instance.node if instance else None
    if subject.deleting:
        message = "it is being deleted, and its GPUs are free once it has gone"
        return _unreachable(node, cluster) or Explanation("progressing", Reason.TERMINATING, message, node)
    if instance and instance.phase in ("Succeeded", "Failed"):
        return _ended(workload, instance, node)
    if any(each.deleting for each in (instance, pod) if each) or (instance and pod and pod.phase == "Succeeded"):
        message = "its guest is being shut down, and its GPUs are free once its pod has gone"
        return _unreachable(node, cluster) or Explanation("progressing", Reason.STOPPING, message, node)
    if pod is None:
        return _without_pod(workload, cluster)
    found = _explain_pod(pod, workload, cluster, evaluation)
    if found.reason == Reason.RUNNING and instance and instance.phase != "Running":
        cause = _kubevirt_says(workload) or "this ends by itself"
        return Explanation(
            "progressing", Reason.GUEST_STARTING, f"its pod runs, but not yet the guest: {cause}", found.node
        )
    return found


def _unreachable(node: str | None, cluster: Cluster) -> Explanation | None:
    """The explanation for a pod on any node that is not Ready: only its kubelet can start it, or confirm its end."""
    view = cluster.snapshot.nodes.get(node or "")
    if view is None or view.ready:
        return None
    message = f"it is on node {node}, which is not Ready; mend that, or delete it from the cluster"
    return Explanation("waiting", Reason.UNREACHABLE, message, node)


def _ended(workload: Workload, instance: InstanceView, node: str | None) -> Explanation:
    """Why a guest has ended. The instance's phase counts: its pod may run on, or end well, after it has failed."""
    if instance.phase == "Succeeded":
        return Explanation("waiting", Reason.VM_STOPPED, "its guest has ended; start it again", node)
    if workload.pod and (failure := _pod_failure(workload.pod)):
        return failure
    cause = _kubevirt_says(workload) or instance.reason or "KubeVirt gives no cause"
    message = f"its guest has failed ({cause}); see its events and its launcher pod's log, and start it again"
    return _crash_loop(workload.machine) or Explanation("failed", Reason.VM_FAILED, message, node)


def _crash_loop(machine: MachineView | None) -> Explanation | None:
    """Whether a VM's starts keep failing. Ask only without a live instance: `startFailure` lingers into the next."""
    if machine is None or not (machine.printable_status == "CrashLoopBackOff" or machine.start_failing):
        return None
    count = machine.failed_starts
    message = (
        f"its starts keep failing{f' ({count} in a row)' if count else ''}, and KubeVirt waits longer after each; "
        "see its events, and its launcher pod's log at the next try"
    )
    return Explanation("failed", Reason.VM_CRASH_LOOPING, message)


def _pod_failure(pod: TenantPodView) -> Explanation | None:
    node = pod.node
    if pod.reason == "UnexpectedAdmissionError":
        message = f"the kubelet refused it ({pod.message}); a refused pod is never tried again, so re-create it"
        return Explanation("failed", Reason.ADMISSION_REFUSED, message, node)
    if pod.phase == "Failed":
        cause = pod.message or pod.reason or "a container ended with an error"
        return Explanation("failed", Reason.POD_FAILED, f"{cause}; see its log, and re-create it", node)
    return None


def _explain_pod(pod: TenantPodView, workload: Workload, cluster: Cluster, evaluation: Evaluation) -> Explanation:
    node = pod.node
    if pod.phase == "Succeeded":
        return Explanation("ready", Reason.COMPLETED, "it has ended, and holds no GPUs", node)
    if failure := _pod_failure(pod):
        return failure
    if node:
        return _unreachable(node, cluster) or _on_its_node(pod, node, workload, cluster, evaluation)
    if gates := pod.scheduling_gates:
        message = f"it waits at the scheduling gate {listing(gates)}; ask whatever set that, such as a queue"
        return Explanation("waiting", Reason.SCHEDULING_GATED, message)
    namespace, claims = pod.namespace, []
    for declared, name in pod.claims:
        if name and cluster.one_namespace and not cluster.claims:
            continue  # the reader may not list claims
        if (claim := cluster.claims.get(f"{namespace}/{name}") if name else None) is None:
            # A quota or an admission policy refuses the claim that is made from a template, and the pod only waits.
            refusal = _latest_warning(workload, pod, ignoring="FailedScheduling")
            if names.QUOTA in refusal:
                return _over_quota(refusal)
            fix = f"mend this: {refusal}" if "forbidden" in refusal else f"create {declared} in {namespace}"
            return Explanation("waiting", Reason.CLAIM_MISSING, f"it has no claim yet; {fix}")
        claims.append(claim)
    if cluster.one_namespace:
        return _as_its_tenant_sees_it(pod)
    return why_unplaced(pod, demand_of(pod, claims, cluster, evaluation), cluster, evaluation, workload.placed_pods)


def _over_quota(refusal: str) -> Explanation:
    """The API server's answer has the cause, after the names of the policy and the object."""
    cause = re.split("denied request: |is forbidden: ", refusal)[-1]
    fix = ". Stop another VM of the namespace, or ask for fewer" if cause.startswith("exceeded quota") else ""
    return Explanation("waiting", Reason.QUOTA_EXCEEDED, f"its namespace's quota refuses it: {cause}{fix}")


def _as_its_tenant_sees_it(pod: TenantPodView) -> Explanation:
    """Why a pod has no node, from the scheduler's words alone. They name no other pod."""
    said = pod.scheduler_message
    short = [name for name in scheduling.extended_requests(pod) if f"Insufficient {name}" in said]
    if not said:
        return Explanation("progressing", Reason.UNSCHEDULABLE, "no scheduler has tried it yet")
    if short or "cannot allocate all claims" in said:
        message = (
            f"no node has {listing(short) or 'the GPUs of its claim'} free for it; it starts once one has, so wait, "
            f"stop a VM of yours, or ask the cluster's administrators. The scheduler says: {said}"
        )
        return Explanation("waiting", Reason.GPUS_TAKEN, message)
    return Explanation("waiting", Reason.UNSCHEDULABLE, f"the scheduler says: {said}")


def _on_its_node(
    pod: TenantPodView, node: str, workload: Workload, cluster: Cluster, evaluation: Evaluation
) -> Explanation:
    if stuck := next((each for each in pod.waiting if each.reason not in _MERELY_STARTING), None):
        fix = f"see `kubectl -n {pod.namespace} describe pod {pod.name}`"
        message = f"container {stuck.name} is in {stuck.reason} ({stuck.message}); {fix}"
        return Explanation("failed", Reason.CONTAINER_CANNOT_START, message, node)
    member = evaluation.nodes.get(node)
    if pod.phase == "Running":
        running = Explanation("ready", Reason.RUNNING, f"it runs on {node}", node)
        return _with_its_gpus(running, pod.qualified_name, node_overview(cluster, member)) if member else running
    if member and member.status.state == "failed" and not is_offering(member):
        return explain_node(member.view, cluster, evaluation).after(f"it is on node {node}, which has failed")
    if warning := _latest_warning(workload, pod, ignoring="FailedScheduling"):
        return Explanation(
            "waiting", Reason.START_FAILING, f"the kubelet on {node} keeps trying; mend this: {warning}", node
        )
    return Explanation(
        "progressing", Reason.POD_STARTING, f"the kubelet on {node} is starting it; this ends by itself", node
    )


def _with_its_gpus(running: Explanation, pod: str, node: NodeOverview) -> Explanation:
    """What the node's report adds about a pod that runs: its GPUs, their health and their NVLink."""
    held = node.held_by(pod)
    if held:
        running = replace(running, message=f"{running.message} with {listing((each.address for each in held), 16)}")
    names_it = re.compile(rf"(?<![-\w/]){re.escape(pod)}(?![-\w]|\.\w)")
    warnings = list(filter(names_it.search, node.warnings))
    out = [each for each in held if each.state in OUT_OF_SERVICE]
    found = replace(running, warnings=warnings, devices=out)
    if node.stale and held:
        warnings.append(f"its node's report is not current ({node.reason}), so its GPUs' health is as last seen")
    if faulty := [each for each in out if each.state == "faulty"]:
        message = f"{running.message}, but {states_text(faulty)}; it is never evicted, so restart it to get other GPUs"
        return replace(found, state="failed", reason=faulty[0].reason or Reason.NOT_USABLE, message=message)
    prefix = f"{Reason.NVLINK_LOST}: "
    if lost := next((each for each in warnings if each.startswith(prefix)), None):
        warnings.remove(lost)
        message = f"{running.message}, but {lost.removeprefix(prefix)}"
        return replace(found, state="failed", reason=Reason.NVLINK_LOST, message=message)
    return found


def _without_pod(workload: Workload, cluster: Cluster) -> Explanation:
    machine, instance = workload.machine, workload.instance
    shown = machine.printable_status if machine else ""
    said = _kubevirt_says(workload)
    if instance is None and machine and machine.switched_off:
        start = f"virtctl start {machine.name} -n {machine.namespace}"
        return Explanation("waiting", Reason.VM_STOPPED, f"it is stopped; run `{start}`")
    asked = instance.device_names if instance else machine.device_names if machine else ()
    if forbidden := _not_permitted(asked, cluster.snapshot.kubevirts.values()):
        message = (
            f"KubeVirt's permittedHostDevices lacks {listing(forbidden)}; use a name that a pool offers, "
            "or with kubevirt.manage off add the entries of the pool's `kubevirt` output"
        )
        return Explanation("failed", Reason.DEVICE_NOT_PERMITTED, message)
    if instance is None and (looping := _crash_loop(machine)):
        return looping
    if shown in _DISK_STATUSES:
        return Explanation(
            "waiting", Reason.DISK_NOT_READY, f"it is in {shown}; see its DataVolume and PersistentVolumeClaim"
        )
    if names.QUOTA in said:
        return _over_quota(said)
    if said:
        return Explanation("failed", Reason.KUBE_VIRT_REFUSED, f"KubeVirt has made no pod for it; mend this: {said}")
    if shown == "Stopped":
        return Explanation("waiting", Reason.VM_STOPPED, "its guest has ended; start it again")
    return Explanation(
        "progressing", Reason.AWAITING_KUBE_VIRT, "KubeVirt has made no pod yet; if this lasts, check virt-controller"
    )


def _not_permitted(devices: Iterable[str], kubevirts: Iterable[KubeVirtView]) -> list[str]:
    for live in kubevirts:
        if live.permitted_resources is not None:
            return [name for name in devices if name not in live.permitted_resources]
    return []


def _kubevirt_says(workload: Workload) -> str:
    for each in (workload.instance, workload.machine):
        if each and each.failure is not None:
            return each.failure
    return _latest_warning(workload, workload.instance) if workload.instance else ""


def _latest_warning(workload: Workload, about: View, ignoring: str | None = None) -> str:
    events = [event for event in workload.warnings if event.about_uid == about.uid and event.reason != ignoring]
    latest = max(events, key=lambda each: each.time, default=None)
    return f"{latest.reason}: {latest.message}" if latest else ""

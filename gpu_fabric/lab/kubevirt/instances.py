"""An instance gets one launcher pod, follows it, and outlasts it. Its guest boots and shuts down at once."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.lab.kubevirt import domain, objects
from gpu_fabric.lab.kubevirt.launcher import LaunchError, launcher_pod
from gpu_fabric.lab.kubevirt.objects import has_ended, is_deleting, phase


def reconcile(api: Api, instance: Object, pod: Object | None, configuration: Object, *, owned: bool) -> bool:
    """Takes one step. Returns whether to try again later, even if nothing changes."""
    if not is_deleting(instance) and not has_ended(instance):
        held = objects.with_finalizer(instance, objects.INSTANCE_FINALIZER, True)
        instance = instance if held is instance else api.replace(held)
    failure = None
    if is_deleting(instance):
        if pod and not is_deleting(pod):
            api.delete(kinds.POD, pod["metadata"]["name"], pod["metadata"]["namespace"])
    elif pod is None and phase(instance) in ("", "Pending"):
        try:
            pod = api.create(launcher_pod(instance, configuration))
        except LaunchError as error:
            failure = f"failed to render launch manifest: {error}"
        except ApiError as error:
            failure = f"failed to create virtual machine pod: {error}"
    wanted = instance | {"status": _status(instance, pod, failure, configuration)}
    if has_ended(instance) and pod is None:
        wanted = objects.with_finalizer(wanted, objects.INSTANCE_FINALIZER, False)
    if has_ended(instance) and not owned:
        wanted = objects.with_finalizer(wanted, objects.MACHINE_FINALIZER, False)
    if wanted != instance:
        api.replace(wanted)
    return failure is not None


def has_run(instance: Object) -> bool:
    return "nodeName" in instance.get("status", {})


def _status(instance: Object, pod: Object | None, failure: str | None, configuration: Object) -> Object:
    status: Object = instance.get("status", {}) | {"phase": _next_phase(instance, pod)}
    reason = "FailedCreate"
    starting = status["phase"] == "Running" and phase(instance) != "Running"
    if starting and (failure := domain.start_failure(instance["spec"], configuration)):
        status["phase"], reason = "Scheduled", "Synchronizing with the Domain failed."
    if pod and status["phase"] == "Running":
        status["nodeName"] = pod["spec"]["nodeName"]
    ready = status["phase"] == "Running" and pod is not None and not is_deleting(pod)
    status["conditions"] = [{"type": "Ready", "status": str(ready)}]
    if (scheduled := objects.conditions(pod).get("PodScheduled", {})).get("status") == "False":
        status["conditions"].append({key: scheduled.get(key, "") for key in ("type", "status", "reason", "message")})
    if failure:
        status["conditions"].append({"type": "Synchronized", "status": "False", "reason": reason, "message": failure})
    return status


def _next_phase(instance: Object, pod: Object | None) -> str:
    match phase(instance):
        case "" | "Pending":
            return "Scheduling" if pod else "Failed" if is_deleting(instance) else "Pending"
        case "Scheduling" | "Scheduled" if pod is None or is_deleting(pod) or has_ended(pod):
            return "Failed"
        case "Scheduling" | "Scheduled" if phase(pod) == "Running" and not is_deleting(instance):
            return "Running"
        case "Running" if pod is None:  # the guest was asked to shut down, and did
            return "Succeeded"
        case "Running" if has_ended(pod):
            return phase(pod)
        case unchanged:
            return unchanged

"""A VM has an instance when its run strategy says so, and outlasts it."""

import time

from gpu_fabric.kube import kinds, timestamps
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.lab.kubevirt import objects
from gpu_fabric.lab.kubevirt.instances import has_run
from gpu_fabric.lab.kubevirt.objects import has_ended, is_deleting, phase

_START = {"action": "Start"}
_FIRST_BACK_OFF_SECONDS = 10
_LAST_BACK_OFF_SECONDS = 300


def reconcile(api: Api, machine: Object, instance: Object | None) -> bool:
    """Takes one step. Returns whether to try again later, even if nothing changes."""
    if not is_deleting(machine) or instance is None or "orphan" in machine["metadata"].get("finalizers", ()):
        held = objects.with_finalizer(machine, objects.MACHINE_FINALIZER, not is_deleting(machine))
        machine = machine if held is machine else api.replace(held)
        if is_deleting(machine):
            return False
    strategy, status = _run_strategy(machine), dict(machine.get("status", {}))
    failure, waiting = None, False
    if instance is None and _should_start(strategy, status):
        retry_after = status.get("startFailure", {}).get("retryAfterTimestamp")
        waiting = bool(retry_after) and time.time() < timestamps.seconds_of(retry_after)
        try:
            instance = None if waiting else api.create(_new_instance(machine))
        except ApiError as error:
            failure = f"Failure while starting VMI: {error}"
    elif instance and not is_deleting(instance) and strategy == "RerunOnFailure" and phase(instance) == "Failed":
        status["stateChangeRequests"] = [_START]
    status = _status(machine, status, instance, failure)
    if status != machine.get("status"):
        api.replace(machine | {"status": status}, "status")
    # Only now, so that no instance goes before its end is on record.
    if instance and not is_deleting(instance) and (is_deleting(machine) or _should_stop(strategy, instance)):
        api.delete(kinds.VIRTUAL_MACHINE_INSTANCE, instance["metadata"]["name"], instance["metadata"]["namespace"])
    elif instance and has_ended(instance):
        released = objects.with_finalizer(instance, objects.MACHINE_FINALIZER, False)
        if released is not instance:
            api.replace(released)
    return waiting or failure is not None


def _run_strategy(machine: Object) -> str:
    return str(machine["spec"].get("runStrategy") or ("Always" if machine["spec"].get("running") else "Halted"))


def _should_start(strategy: str, status: Object) -> bool:
    asked = _START in status.get("stateChangeRequests", ())
    if strategy == "RerunOnFailure":
        return asked or status.get("runStrategy") != strategy
    return strategy in ("Always", "Once") or (strategy == "Manual" and asked)


def _should_stop(strategy: str, instance: Object) -> bool:
    return strategy == "Halted" or (strategy in ("Always", "RerunOnFailure") and has_ended(instance))


def _new_instance(machine: Object) -> Object:
    kind, template = kinds.VIRTUAL_MACHINE_INSTANCE, machine["spec"]["template"]
    metadata = {
        **{key: template.get("metadata", {}).get(key, {}) for key in ("labels", "annotations")},
        **{key: machine["metadata"][key] for key in ("name", "namespace")},
        "finalizers": [objects.MACHINE_FINALIZER, objects.INSTANCE_FINALIZER],
        "ownerReferences": [objects.owner_reference(kinds.VIRTUAL_MACHINE, machine)],
    }
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata, "spec": template["spec"]}


def _status(machine: Object, before: Object, instance: Object | None, failure: str | None) -> Object:
    strategy = _run_strategy(machine)
    conditions = {"Ready": {"type": "Ready", "status": "False"}} | objects.conditions(instance)
    if failure:
        conditions["Failure"] = {"type": "Failure", "status": "True", "reason": "FailedCreate", "message": failure}
    if instance and not has_ended(instance) and instance["spec"] != machine["spec"]["template"]["spec"]:
        conditions["RestartRequired"] = {"type": "RestartRequired", "status": "True"}
    status: Object = before | {
        "created": instance is not None,
        "ready": conditions["Ready"]["status"] == "True",
        "conditions": list(conditions.values()),
    }
    if instance or "runStrategy" in status:
        status["runStrategy"] = strategy
    if instance and not is_deleting(instance) and not has_ended(instance):
        status.pop("stateChangeRequests", None)
    if strategy in ("Halted", "Manual") or (instance and has_run(instance)):
        status.pop("startFailure", None)
    elif instance and has_ended(instance):
        status["startFailure"] = _start_failure(status.get("startFailure", {}), instance["metadata"]["uid"])
    return status | {"printableStatus": _printable(machine, instance, "startFailure" in status)}


def _start_failure(last: Object, uid: str) -> Object:
    if last.get("lastFailedVMIUID") == uid:
        return last
    count = last.get("consecutiveFailCount", 0) + 1
    retry_after = timestamps.stamp(time.time() + min(_FIRST_BACK_OFF_SECONDS * count**2, _LAST_BACK_OFF_SECONDS))
    return {"consecutiveFailCount": count, "lastFailedVMIUID": uid, "retryAfterTimestamp": retry_after}


def _printable(machine: Object, instance: Object | None, failing: bool) -> str:
    if is_deleting(machine):
        return "Terminating"
    if instance is None or has_ended(instance):
        return "CrashLoopBackOff" if failing else "Stopped"
    if is_deleting(instance):
        return "Stopping"
    if phase(instance) == "Running":
        return "Running"
    return "ErrorUnschedulable" if "PodScheduled" in objects.conditions(instance) else "Starting"

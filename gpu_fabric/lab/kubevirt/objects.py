"""What the controllers of VMs and of instances both read and write."""

from gpu_fabric.kube.api import Object
from gpu_fabric.kube.kinds import Kind

MACHINE_FINALIZER = "kubevirt.io/virtualMachineControllerFinalize"
INSTANCE_FINALIZER = "kubevirt.io/foregroundDeleteVirtualMachine"


def owner_reference(kind: Kind, owner: Object) -> Object:
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "controller": True,
        "blockOwnerDeletion": True,
    } | identity


def controller_uid(obj: Object) -> str | None:
    return next((each["uid"] for each in obj["metadata"].get("ownerReferences", ()) if each.get("controller")), None)


def is_deleting(obj: Object) -> bool:
    return "deletionTimestamp" in obj["metadata"]


def phase(obj: Object | None) -> str:
    return str((obj or {}).get("status", {}).get("phase", ""))


def has_ended(obj: Object | None) -> bool:
    return phase(obj) in ("Succeeded", "Failed")


def conditions(obj: Object | None) -> dict[str, Object]:
    return {each["type"]: each for each in (obj or {}).get("status", {}).get("conditions", ())}


def with_finalizer(obj: Object, finalizer: str, wanted: bool) -> Object:
    present = obj["metadata"].get("finalizers", [])
    if (finalizer in present) == wanted:
        return obj
    finalizers = [*present, finalizer] if wanted else [each for each in present if each != finalizer]
    return obj | {"metadata": obj["metadata"] | {"finalizers": finalizers}}

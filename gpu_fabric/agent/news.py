"""What is worth an event in the change from one status to the next."""

from collections.abc import Iterator
from typing import NamedTuple

from gpu_fabric.agent.gpus.states import OUT_OF_SERVICE, describe
from gpu_fabric.api.reasons import Reason
from gpu_fabric.kube.api import Object

# Their warnings may not outlast the GpuNode, or the VM that they are about.
_REMEMBERED = (Reason.BEGAN_ON_VFIO, Reason.JOURNAL_LOST, Reason.NVLINK_LOST)
_IDENTITY = (("uuid", "UUID"), ("serial", "serial number"))


class News(NamedTuple):
    reason: str
    message: str
    warning: bool


def news(before: Object, after: Object) -> Iterator[News]:
    """Both statuses are as stored, and `before` may be empty."""
    phase = after["phase"]
    # A node that comes up as it should is no news, and in a large cluster the events would be a sixth of our writes.
    expected = phase == "Converging" or (phase == "Ready" and before.get("phase", "Converging") == "Converging")
    if not expected and any(after[key] != before.get(key) for key in ("phase", "reason", "message")):
        yield News(after["reason"], after["message"] or phase, warning=phase in ("Failed", "Blocked"))
    earlier = {device["address"]: device for device in before.get("devices", ())}
    for device in after.get("devices", ()):
        yield from _of_device(earlier.get(device["address"], {}), device)
    for warning in after.get("warnings", ()):
        reason, _, message = warning.partition(": ")
        if reason in _REMEMBERED and warning not in before.get("warnings", ()):
            yield News(reason, message, warning=True)


def _of_device(before: Object, after: Object) -> Iterator[News]:
    address, state = after["address"], after.get("state")
    if state is None or (state, after.get("reason")) == (before.get("state"), before.get("reason")):
        return
    if state in OUT_OF_SERVICE:
        identity = "".join(f" Its {name} is {after[key]}." for key, name in _IDENTITY if after.get(key))
        message = describe(address, state, after.get("message"), after.get("holder")) + identity
        yield News(after["reason"], message, warning=state == "faulty")
    elif before.get("state") in OUT_OF_SERVICE:
        yield News(Reason.GPU_RECOVERED.value, f"{address} is no longer {before['state']}.", warning=False)

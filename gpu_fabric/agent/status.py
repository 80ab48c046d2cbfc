"""An observation as a GpuNode's status."""

from collections.abc import Mapping
from typing import Any, Literal

from gpu_fabric import pci
from gpu_fabric.agent.node import Observation
from gpu_fabric.api.gpu_node import MOST_DEVICES, MOST_LISTED, ContainerShare, DeviceStatus, GpuNodeStatus
from gpu_fabric.api.status import Condition, clip
from gpu_fabric.pci.address import address_key
from gpu_fabric.pci.gpu_record import KnownGpu

_CONDITION_STATUS: dict[str, Literal["True", "False", "Unknown"]] = {"done": "True", "failed": "False"}
_LONGEST_NAME = 320
_LONGEST_WORD = 128


def status_of(
    seen: Observation, *, generation: int, boot_id: str, revision: str, since: Mapping[tuple[str, str], str], now: str
) -> GpuNodeStatus:
    """The status. `since` has the last transition time of each condition that was reported before, by type and status.

    Nothing is validated: a value that is out of bounds is clipped, so that the node can always report.
    """
    conditions, share = [], seen.share
    for kind, outcome in seen.steps.items():
        status = _CONDITION_STATUS.get(outcome.state, "Unknown")
        conditions.append(
            Condition.model_construct(
                type=kind,
                status=status,
                reason=str(outcome.reason),
                message=clip(outcome.message),
                last_transition_time=since.get((kind, status), now),
                observed_generation=generation,
            )
        )
    # A ready node's last step says who publishes it, or that nobody does.
    headline = seen.obstacle or list(seen.steps.values())[-1]
    warnings = dict.fromkeys([*seen.warnings, *(warning for step in seen.steps.values() for warning in step.warnings)])
    return GpuNodeStatus.model_construct(
        observed_generation=generation,
        boot_id=boot_id,
        agent_revision=revision,
        phase=seen.phase,
        reason=str(headline.reason),
        message=clip(headline.message),
        conditions=tuple(conditions),
        warnings=tuple(map(clip, warnings))[:MOST_LISTED],
        gpus=min(len(seen.selected.gpus), MOST_DEVICES) if seen.selected else 0,
        devices=_devices(seen)[:MOST_DEVICES],
        offered=dict(seen.offered),
        free=None if seen.free is None else {str(size): count for size, count in sorted(seen.free.items())},
        workloads=tuple(clip(name, _LONGEST_NAME) for name in seen.workloads[:MOST_LISTED]),
        fabric=seen.fabric,
        containers=share and ContainerShare.model_construct(gpus=tuple(sorted(share.gpus)), offered=share.offered),
    )


def _devices(seen: Observation) -> tuple[DeviceStatus, ...]:
    selected = seen.selected.addresses if seen.selected else ()
    functions = [function for card in (seen.inventory.cards if seen.inventory else ()) for function in card.functions]
    functions += (
        pci.Function(address, known.id, "", known.kind, driver=None, group=None, numa=None)
        for address, known in seen.gpus.items()
        if known.state and not known.on_bus
    )
    return tuple(
        DeviceStatus.model_construct(
            address=function.address,
            id=function.id,
            kind=str(function.kind),
            driver=function.driver,
            iommu_group=function.group,
            numa_node=function.numa,
            selected=function.address in selected or bool(known and known.state),
            holder=seen.holders.get(function.address),
            **(_state(known) if known else {}),
        )
        for function in sorted(functions, key=lambda function: address_key(function.address))
        for known in [seen.gpus.get(function.address)]
    )


def _state(known: KnownGpu) -> dict[str, Any]:
    words = {name: getattr(known, name) for name in ("state", "reason", "since", "uuid", "serial")}
    clipped = {name: word and clip(word, _LONGEST_WORD) for name, word in words.items()}
    return clipped | {"message": known.message and clip(known.message)}

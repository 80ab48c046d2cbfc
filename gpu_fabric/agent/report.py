"""An observation as a GpuNode's status."""

from gpu_fabric.agent.node import Observation
from gpu_fabric.api.gpu_node import MOST_DEVICES, MOST_LISTED
from gpu_fabric.api.status import clip, condition
from gpu_fabric.kube.api import Object

_CONDITION_STATUS = {"done": "True", "failed": "False"}
_LONGEST_NAME = 320


def status_of(seen: Observation, gpu_node: Object, *, boot_id: str, revision: str, now: str) -> Object:
    generation = gpu_node["metadata"]["generation"]
    before = gpu_node.get("status", {}).get("conditions", ())
    # A ready node's last step says who publishes it, or that nobody does.
    headline = seen.obstacle or list(seen.steps.values())[-1]
    warnings = dict.fromkeys(warning for outcome in seen.steps.values() for warning in outcome.warnings)
    status = {
        "observedGeneration": generation,
        "bootId": boot_id,
        "agentRevision": revision,
        "phase": seen.phase,
        "reason": str(headline.reason),
        "message": clip(headline.message),
        "conditions": [
            condition(
                before, step, _CONDITION_STATUS.get(o.state, "Unknown"), str(o.reason), o.message, generation, now
            )
            for step, o in seen.steps.items()
        ],
        "warnings": [clip(warning) for warning in warnings][:MOST_LISTED],
        "gpus": min(len(seen.selected.gpus), MOST_DEVICES) if seen.selected else 0,
        "devices": _devices(seen)[:MOST_DEVICES],
        "offered": seen.offered,
        "workloads": [clip(name, _LONGEST_NAME) for name in seen.workloads[:MOST_LISTED]],
    }
    return status | ({"fabric": seen.fabric.to_data()} if seen.fabric else {})


def _devices(seen: Observation) -> list[Object]:
    if seen.inventory is None:
        return []
    selected = seen.selected.addresses if seen.selected else ()
    described = (
        {
            "address": function.address,
            "id": function.id,
            "kind": str(function.kind),
            "driver": function.driver,
            "iommuGroup": function.group,
            "numaNode": function.numa,
            "selected": function.address in selected,
            "holder": seen.holders.get(function.address),
        }
        for card in seen.inventory.cards
        for function in card.functions
    )
    return [{key: value for key, value in device.items() if value is not None} for device in described]

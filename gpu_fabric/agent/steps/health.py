"""The step that reads each GPU's health, and rules out those that are faulty."""

import math
from dataclasses import replace

from gpu_fabric import pci
from gpu_fabric.agent.gpus import symptoms
from gpu_fabric.agent.gpus.holders import Holders
from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import NodeFacts, Step, StepResult, failure
from gpu_fabric.api.reasons import Reason
from gpu_fabric.outcome import Fault, Outcome
from gpu_fabric.pci import health
from gpu_fabric.plan.node_plan import GpuGroup, NodePlan
from gpu_fabric.text import sentences

_WAKE_SECONDS = 45  # a GPU whose power is cut can be read only by powering it up


class CheckHealth(Step):
    condition = "HealthChecked"

    def __init__(self, roster: Roster, holders: Holders) -> None:
        self._roster, self._holders = roster, holders
        self._woken_at = -math.inf
        self._left_asleep: set[str] = set()

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        warnings = self._examine(node)
        known = {address: self._roster.gpus[address] for address in node.taken}
        faults = {address: fault for address, gpu in known.items() if (fault := symptoms.fault_of(gpu.symptoms))}
        doubts = {a: not_answering(a) for a in known.keys() - faults if self._is_in_doubt(a, plan.primary, node)}
        # Bad hardware is no less bad under another binder, so any service excuses it.
        new = {address for address, gpu in known.items() if not gpu.served_by and address not in node.cordons}

        if too_few := self._too_few(plan.primary, node):
            outcome = too_few
        elif failures := {address: fault for address, fault in faults.items() if address in new}:
            outcome = failure(failures)
        elif doubts.keys() & new or (doubts and doubts.keys() >= {gpu.address for gpu in node.selected.gpus}):
            outcome = Reason.GPU_NOT_ANSWERING.outcome(sentences(doubts[a].message for a in sorted(doubts)))
        else:
            outcome = Reason.HEALTH_CHECKED.outcome()
            warnings += (f"{doubts[a].reason}: {doubts[a].message}" for a in sorted(doubts))
        return StepResult(replace(outcome, warnings=tuple(warnings)), doubts | faults, goes_on=True)

    def _examine(self, node: NodeFacts) -> list[str]:
        """Add one reading to each GPU's symptoms. Returns warnings."""
        host, held, warnings = node.host, self._holders.of(node.inventory, node.selected), []
        now = host.clock.monotonic()
        may_wake = now - self._woken_at >= _WAKE_SECONDS
        self._woken_at = now if may_wake else self._woken_at
        were_asleep, self._left_asleep = self._left_asleep, set()
        for address in (*node.taken, *node.given_up.intersection(self._roster.gpus)):
            before, in_use = self._roster.gpus[address].symptoms, address in held
            trusted = before.answered and before.reason is None and before.silent_since is None
            reading = health.read_health(host, address, wake=not trusted or (may_wake and not in_use))
            if not self._roster.gpus[address].on_bus:  # something else may have its address now
                reading = reading._replace(present=False)
            if reading.reachable is None and reading.asleep:
                self._left_asleep.add(address)
            elif reading.reachable is False and address in were_asleep and not in_use:
                # It failed to wake, and no VM is resetting it.
                before = before._replace(silent_since=now - _WAKE_SECONDS)
            after = symptoms.after_reading(before, address, reading, now, in_use=in_use)
            self._roster.update(address, symptoms=after)
            if in_use and reading.link and reading.link.narrowed and reading.link.width == after.widest:
                warnings.append(
                    f"{Reason.LINK_NARROWED}: {address} has had {reading.link.width} of {reading.link.most} PCIe lanes "
                    "since the node booted. It stays in service; reseat it unless its slot is wired so."
                )
        return warnings

    def _is_in_doubt(self, address: str, group: GpuGroup, node: NodeFacts) -> bool:
        """Whether a silent GPU is kept from VMs before its fault is confirmed. One that is in service stays so."""
        seen = self._roster.gpus[address].symptoms
        if seen.silent_since is None:
            return False
        return not seen.answered or (group.binder == "agent" and not node.inventory.functions[address].on_vfio)

    def _too_few(self, group: GpuGroup, node: NodeFacts) -> Outcome | None:
        known = self._roster.gpus
        shown = sum(a not in known or known[a].kind is pci.Kind.GPU for a in (*node.taken, *node.given_up))
        if group.count is None or shown >= group.count or node.selected.refusals:
            return None
        return Reason.TOO_FEW_GPUS.outcome(
            f"devices.count is {group.count}, and this node has only ever shown {shown}. Look for the rest with "
            "`lspci -d 10de:`, lower the count, or accept the loss of one with `gpu-fabric retire`."
        )


def not_answering(address: str) -> Fault:
    message = f"{address} reads as all ones, as it may during a reset. After a minute it counts as faulty."
    return Fault(Reason.GPU_NOT_ANSWERING, message)

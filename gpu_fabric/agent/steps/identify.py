"""The step that records which GPU is which, while NVIDIA's driver can still be asked."""

from collections import Counter

from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import identity
from gpu_fabric.plan.node_plan import NodePlan

_MOST_TRIES = 3
_RETRY_SECONDS = 120


class Identify(Step):
    """It never holds up a pass for long, or fails one: a GPU serves as well without a name."""

    condition = None

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._tries = Counter[str]()
        self._next_try = 0.0

    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        on_nvidia = identity.uuids(node.host)
        for address in node.absent:
            del self._tries[address]
        gpus = [gpu.address for gpu in node.selected.gpus if gpu.address in on_nvidia]
        for address in gpus:
            if on_nvidia[address] not in (None, self._roster.gpus[address].uuid):
                self._roster.update(address, uuid=on_nvidia[address], serial=None)
                del self._tries[address]
        unnamed = (a for a in gpus if not self._roster.gpus[a].serial and self._tries[a] < _MOST_TRIES)
        asked = [address for address in unnamed if address not in node.ruled_out]
        now = node.host.clock.monotonic()
        if asked and (now >= self._next_try or not all(self._tries[address] for address in asked)):
            self._tries.update(asked)
            self._next_try = now + _RETRY_SECONDS
            for address, answer in identity.ask(node.host, asked if len(asked) < len(on_nvidia) else ()).items():
                if address in asked:
                    self._roster.update(address, uuid=answer.uuid or on_nvidia[address], serial=answer.serial)
                    self._tries[address] = _MOST_TRIES
        return StepResult(Reason.READY.outcome())

"""Bringing one host to what its GpuNode asks for. Every pass starts from what the host shows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpu_fabric import pci
from gpu_fabric.agent.runner import Pass, Runner
from gpu_fabric.agent.step import NodeFacts
from gpu_fabric.agent.steps.bind import Bind
from gpu_fabric.agent.steps.fabric import PrepareFabric
from gpu_fabric.agent.steps.host import CheckHost
from gpu_fabric.agent.steps.publish import Publish
from gpu_fabric.agent.steps.rivals import CheckRivals
from gpu_fabric.agent.steps.validate import Validate
from gpu_fabric.agent.steps.workloads import Drain, ListWorkloads
from gpu_fabric.api.gpu_node import GpuNodeSpec, Intent, Phase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.plan.selection import selection_of
from gpu_fabric.publish.node import Publishing
from gpu_fabric.publish.publisher import PatchStatus
from gpu_fabric.spec.fabric import FabricStatus

_PHASE_BY_STATE: dict[str, Phase] = {"working": "Converging", "blocked": "Blocked", "failed": "Failed"}
_PHASE_BY_INTENT: dict[Intent, Phase] = {"Serve": "Ready", "Observe": "Idle", "Drain": "Idle", "Release": "Released"}


@dataclass(frozen=True)
class Observation:
    """What a pass came to. `steps` are in the order in which they ran, by condition type."""

    intent: Intent
    steps: Mapping[str, Outcome]
    inventory: pci.Inventory | None = None
    selected: pci.Selected | None = None
    workloads: Sequence[str] = ()
    holders: Mapping[str, str] = field(default_factory=dict)
    offered: Mapping[str, int] = field(default_factory=dict)
    fabric: FabricStatus | None = None

    @property
    def obstacle(self) -> Outcome | None:
        return next((outcome for outcome in self.steps.values() if not outcome.done), None)

    @property
    def phase(self) -> Phase:
        return _PHASE_BY_STATE[self.obstacle.state] if self.obstacle else _PHASE_BY_INTENT[self.intent]


class Node:
    """One host and its steps. `pod` is the agent's own, as namespace/name, and `patch_status` patches its Node."""

    def __init__(
        self, host: Host, state_dir: Path, *, pod: str, patch_status: PatchStatus, wake: Callable[[], None]
    ) -> None:
        self._host = host
        self._binder = pci.Binder(host, state_dir)
        self.publishing = Publishing(host, state_dir, pod=pod, patch_node_status=patch_status, wake=wake)
        self.fabric = NodeFabric(host, state_dir, self._binder, self.publishing)
        self._prepare_fabric = PrepareFabric(self.fabric)
        self._steps = (
            CheckHost(),
            CheckRivals(self.publishing),
            self._prepare_fabric,
            Bind(self._binder),
            Validate(self.fabric),
            Publish(self.publishing, self.fabric),
            ListWorkloads(self.publishing),
        )
        self._drain = Drain(self.publishing, self.fabric)
        self._runner = Runner(host.clock, self._read)
        self._withdrawn = False

    def close(self) -> None:
        """Stop serving. It changes nothing on the host."""
        self.publishing.close()

    def converge(self, spec: GpuNodeSpec) -> Observation:
        self._withdrawn &= spec.intent == "Release"
        try:
            run = self._runner.begin(resolve(spec.pool))
            if spec.intent == "Serve":
                self._runner.apply(run, self._steps)
            else:
                self._wind_down(run, spec.intent)
        except HostError as error:
            return self._observe(spec.intent, {"HostReady": Reason.HOST_UNUSABLE.outcome(str(error))})
        return self._observe(spec.intent, run.outcomes, run.facts, run.workloads)

    def _wind_down(self, run: Pass, intent: Intent) -> None:
        if intent != "Observe" and not self._withdrawn:
            self._runner.pause(run, self._steps)
        if self._runner.apply(run, [self._drain]):
            if intent == "Release":
                self._runner.undo(run, self._steps)
                self._withdrawn = "Withdrawn" in run.outcomes and run.outcomes["Withdrawn"].done
        elif run.workloads and intent != "Observe":
            # Their partitions must still outlive a restart of Fabric Manager.
            self._runner.apply(run, [self._prepare_fabric], report=False)

    def _read(self, plan: NodePlan) -> NodeFacts:
        inventory = self._binder.scan()
        return NodeFacts(self._host, inventory, pci.select(inventory, selection_of(plan.primary, inventory)))

    def _observe(
        self, intent: Intent, steps: dict[str, Outcome], facts: NodeFacts | None = None, workloads: Sequence[str] = ()
    ) -> Observation:
        holders = {address: each.pod for each in self.publishing.grants() if each.pod for address in each.addresses}
        return Observation(
            intent=intent,
            steps=steps,
            inventory=facts.inventory if facts else None,
            selected=facts.selected if facts else None,
            workloads=sorted({*workloads, *holders.values()}) if intent == "Serve" else workloads,
            holders=holders,
            offered=self.publishing.offered(),
            fabric=self.fabric.status(),
        )

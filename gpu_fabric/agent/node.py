"""Bringing one host to what its GpuNode asks for. Every pass starts from what the host shows."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu_fabric import pci
from gpu_fabric.agent.facts import facts_of
from gpu_fabric.agent.gpus import states
from gpu_fabric.agent.gpus.holders import Holders
from gpu_fabric.agent.gpus.roster import Roster
from gpu_fabric.agent.runner import Pass, Runner
from gpu_fabric.agent.step import NodeFacts, Step
from gpu_fabric.agent.steps.bind import Bind, Recover
from gpu_fabric.agent.steps.containers import ServeContainers
from gpu_fabric.agent.steps.fabric import PrepareFabric
from gpu_fabric.agent.steps.health import CheckHealth
from gpu_fabric.agent.steps.host import CheckHost
from gpu_fabric.agent.steps.identify import Identify
from gpu_fabric.agent.steps.publish import Publish
from gpu_fabric.agent.steps.rivals import CheckRivals
from gpu_fabric.agent.steps.split import ChangeSides, ChooseShare
from gpu_fabric.agent.steps.support import CheckSupport
from gpu_fabric.agent.steps.validate import CheckFabric, Validate
from gpu_fabric.agent.steps.workloads import Drain, ListWorkloads
from gpu_fabric.api.gpu_node import GpuNodeSpec, Intent, Phase
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import AgentReport
from gpu_fabric.fabric.node import NodeFabric
from gpu_fabric.host import Host, HostError
from gpu_fabric.kube import timestamps
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci.gpu_record import KnownGpu
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.publish.containers.share import ShareStatus
from gpu_fabric.publish.dra.cluster import Cluster
from gpu_fabric.publish.node import Publishing
from gpu_fabric.publish.publisher import PatchStatus, ReadStatus
from gpu_fabric.spec.fabric import FabricStatus

_PHASE_BY_STATE: dict[str, Phase] = {"working": "Converging", "blocked": "Blocked", "failed": "Failed"}
_PHASE_BY_INTENT: dict[Intent, Phase] = {"Serve": "Ready", "Observe": "Idle", "Drain": "Idle", "Release": "Released"}


@dataclass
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
    gpus: Mapping[str, KnownGpu] = field(default_factory=dict)
    warnings: Sequence[str] = ()  # about single GPUs and VMs, whichever steps ran
    lost_nvlink: Collection[str] = ()  # pods
    share: ShareStatus | None = None
    free: Free | None = None  # where our own publisher counts

    @property
    def obstacle(self) -> Outcome | None:
        return next((outcome for outcome in self.steps.values() if not outcome.done), None)

    @property
    def phase(self) -> Phase:
        return _PHASE_BY_STATE[self.obstacle.state] if self.obstacle else _PHASE_BY_INTENT[self.intent]


class Node:
    """One host and its steps. `pod` is the agent's own, as namespace/name.

    `patch_status` patches its Node's status, and `read_status` gives that status, or None while it is not known.
    """

    def __init__(
        self,
        host: Host,
        state_dir: Path,
        *,
        pod: str,
        patch_status: PatchStatus,
        wake: Callable[[], None],
        read_status: ReadStatus = lambda: None,
        kubelet_version: Callable[[], str] = lambda: "",
        cluster: Cluster | None = None,
    ) -> None:
        self._host = host
        self._binder = pci.Binder(host, state_dir)
        self.publishing = Publishing(
            host,
            state_dir,
            pod=pod,
            patch_node_status=patch_status,
            read_node_status=read_status,
            wake=wake,
            cluster=cluster,
        )
        self.fabric = NodeFabric(host, state_dir, self._binder, self.publishing)
        self._prepare_fabric = PrepareFabric(self.fabric)
        self._roster = Roster(host, state_dir)
        self._holders = Holders(host, self.publishing)
        self._check_health = CheckHealth(self._roster, self._holders)
        check_support = CheckSupport(self.publishing, kubelet_version)
        self._has_share = False
        self._every_step = (
            self._check_health,
            CheckHost(),
            check_support,
            CheckRivals(self.publishing),
            self._prepare_fabric,
            Identify(self._roster),
            ChooseShare(self.publishing, self.fabric),
            ChangeSides(self.publishing, self._roster),
            Bind(self._binder),
            check_support,  # again, since cdevs show only now. The first explains a step that never gets here
            CheckFabric(self.fabric),
            Validate(self.fabric, self.publishing),
            ServeContainers(self.publishing, self.fabric),
            Publish(self.publishing, self.fabric, self._roster),
            ListWorkloads(self.publishing),
        )
        self._recover = Recover(self._binder)
        self._drain = Drain(self.publishing, self.fabric)
        self._runner = Runner(host.clock)
        self._withdrawn = False

    @property
    def _steps(self) -> list[Step]:
        return [step for step in self._every_step if self._has_share or not step.needs_share]

    def close(self) -> None:
        """Stop serving. It changes nothing on the host."""
        self.publishing.close()

    def recall(self, report: AgentReport) -> None:
        """Take note of the status that an earlier run of the agent left. Call it before the first pass."""
        self._roster.last_report = report

    def converge(self, spec: GpuNodeSpec) -> Observation:
        self._withdrawn &= spec.intent == "Release"
        plan = resolve(spec.pool)
        try:
            self._has_share = self.publishing.begin_pass(plan)
            run = self._runner.begin(plan, lambda: self._read(plan, spec))
            if spec.intent == "Serve":
                self._runner.apply(run, self._steps)
                if self._prepare_fabric.condition not in run.outcomes and (self.publishing.held() or self._has_share):
                    # Whatever stopped the pass, running VMs still depend on Fabric Manager.
                    self._runner.apply(run, [self._prepare_fabric], report=False)
            else:
                self._wind_down(run, spec.intent)
            if spec.intent != "Observe" and run.outcomes.keys().isdisjoint((Bind.condition, Bind.undo_condition)):
                self._runner.apply(run, [self._recover])
            return self._with_gpus(self._observe(spec.intent, run.outcomes, run.workloads), run)
        except HostError as error:
            return self._observe(spec.intent, {"HostReady": Reason.HOST_UNUSABLE.outcome(str(error))})

    def _wind_down(self, run: Pass, intent: Intent) -> None:
        self._runner.apply(run, [self._check_health], report=False)
        if intent != "Observe" and not self._withdrawn:
            self._runner.pause(run, self._steps)
        if self._runner.apply(run, [self._drain]):
            if intent == "Release":
                self._runner.undo(run, self._steps)
                self._withdrawn = "Withdrawn" in run.outcomes and run.outcomes["Withdrawn"].done
        elif run.workloads and intent != "Observe":
            # Their partitions must still outlive a restart of Fabric Manager.
            self._runner.apply(run, [self._prepare_fabric], report=False)

    def _read(self, plan: NodePlan, spec: GpuNodeSpec) -> NodeFacts:
        inventory = self._binder.scan()
        self._roster.take_stock(inventory)
        self.publishing.use_inventory(inventory)
        facts = facts_of(self._host, inventory, self._roster, plan.primary, spec, self.publishing.held())
        return replace(facts, for_containers=self.publishing.share.gpus)

    def _observe(self, intent: Intent, steps: dict[str, Outcome], workloads: Sequence[str] = ()) -> Observation:
        holders = {address: each.pod for each in self.publishing.grants() if each.pod for address in each.addresses}
        return Observation(
            intent=intent,
            steps=steps,
            workloads=sorted({*workloads, *holders.values()}) if intent == "Serve" else workloads,
            holders=holders,
            offered=self.publishing.offered(),
            fabric=self.fabric.status(),
            warnings=self.publishing.warnings(),
            lost_nvlink=self.publishing.lost_nvlink(),
            share=self.publishing.share.status() if self._has_share else None,
        )

    def _with_gpus(self, seen: Observation, run: Pass) -> Observation:
        group, node, published = run.plan.primary, run.facts, run.outcomes.get("Published")
        holders = self._holders.of(node.inventory, node.selected)
        now = timestamps.stamp(self._host.clock.time())
        states.record_states(self._roster, group, node, holders, now, checked=published is not None)
        if published and published.done:
            states.record_service(self._roster, group, node)
        if seen.intent != "Observe":
            self._roster.save()
        gpus = dict(self._roster.gpus)
        warnings = (*states.warnings(gpus, group, node, holders), *seen.warnings)
        free = self.publishing.free(group, len(node.selected.gpus) - len(node.for_containers))
        return replace(
            seen,
            inventory=node.inventory,
            selected=node.selected,
            holders=holders,
            gpus=gpus,
            warnings=warnings,
            free=free if published and published.done else free and {},
        )

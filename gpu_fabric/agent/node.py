"""Bringing one host to what its GpuNode asks for. Every pass starts from what the host shows."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from gpu_fabric import pci
from gpu_fabric.agent import binding
from gpu_fabric.agent.fabric import FabricSteps
from gpu_fabric.api.gpu_node import GpuNodeSpec, Phase
from gpu_fabric.host import Host, HostError
from gpu_fabric.kube.api import Object
from gpu_fabric.outcome import Outcome
from gpu_fabric.publish.node import Publishing
from gpu_fabric.spec import PoolSpec, roles
from gpu_fabric.spec.fabric import FabricStatus
from gpu_fabric.text import listing

_KUBELET_SECONDS = 120
_STEPS_WITH_KUBELET = ("Published", "Drained", "Withdrawn")  # Fabric Manager's steps have waits of their own
_FOREIGN_WORKLOAD_SECONDS = 60
_PHASE_BY_STATE: dict[str, Phase] = {"working": "Converging", "blocked": "Blocked", "failed": "Failed"}
_PHASE_BY_INTENT: dict[str, Phase] = {"Serve": "Ready", "Observe": "Idle", "Drain": "Idle", "Release": "Released"}


@dataclass
class Observation:
    """What a pass came to. `steps` are in the order in which they ran, by condition type."""

    intent: str
    steps: dict[str, Outcome] = field(default_factory=dict)
    inventory: pci.Inventory | None = None
    selected: pci.Selected | None = None
    workloads: list[str] = field(default_factory=list)
    holders: dict[str, str] = field(default_factory=dict)
    offered: dict[str, int] = field(default_factory=dict)
    fabric: FabricStatus | None = None

    def record(self, step: str, outcome: Outcome) -> bool:
        self.steps[step] = outcome
        return outcome.done

    @property
    def obstacle(self) -> Outcome | None:
        return next((outcome for outcome in self.steps.values() if not outcome.done), None)

    @property
    def phase(self) -> Phase:
        return _PHASE_BY_STATE[self.obstacle.state] if self.obstacle else _PHASE_BY_INTENT[self.intent]


class Node:
    def __init__(
        self, host: Host, state_dir: Path, *, pod: str, patch_status: Callable[[Object], None], wake: Callable[[], None]
    ) -> None:
        """`pod` is the agent's own, as namespace/name. `patch_status` merges into the status of the Node."""
        self._host = host
        self._binder = pci.Binder(host, state_dir)
        self._binding = binding.Binding(self._binder)
        self._publishing = Publishing(host, state_dir, pod=pod, patch_node_status=patch_status, wake=wake)
        self._fabric = FabricSteps(host, state_dir, self._binder, self._publishing.held)
        self._withdrawn = False
        self._working_since: dict[tuple[str, str], float] = {}
        self._foreign_workloads: tuple[float, list[str]] = (0.0, [])

    def close(self) -> None:
        """Changes nothing on the host."""
        self._publishing.close()

    def converge(self, spec: GpuNodeSpec) -> Observation:
        seen = Observation(spec.intent)
        self._withdrawn &= spec.intent == "Release"
        try:
            inventory = self._look(spec.pool, seen)
            if spec.intent == "Serve":
                self._serve(spec.pool, inventory, seen)
            elif self._drain(spec, inventory, seen) and spec.intent == "Release":
                self._release(spec.pool, seen)
        except HostError as error:
            seen.record("HostReady", Outcome("failed", pci.Reason.HOST_UNUSABLE, str(error)))
        self._end_long_waits(seen)
        seen.holders = {
            address: grant.pod for grant in self._publishing.grants() if grant.pod for address in grant.addresses
        }
        seen.offered = self._publishing.offered()
        seen.fabric = self._fabric.status()
        if spec.intent == "Serve":
            seen.workloads = sorted({*seen.workloads, *seen.holders.values()})
        return seen

    def _end_long_waits(self, seen: Observation) -> None:
        now = time.monotonic()
        working = [
            (step, o.reason) for step, o in seen.steps.items() if o.state == "working" and step in _STEPS_WITH_KUBELET
        ]
        self._working_since = {key: self._working_since.get(key, now) for key in working}
        for (step, _), since in self._working_since.items():
            if now - since > _KUBELET_SECONDS:
                advice = f"Still so after {_KUBELET_SECONDS} s: check the kubelet, and its sockets in /var/lib/kubelet."
                seen.steps[step] = replace(
                    seen.steps[step], state="failed", message=f"{seen.steps[step].message} {advice}"
                )

    def _look(self, pool: PoolSpec, seen: Observation) -> pci.Inventory:
        inventory = seen.inventory = self._binder.scan()
        seen.selected = pci.select(inventory, binding.selection_of(pool, inventory))
        return inventory

    def _usable_groups(self, pool: PoolSpec, seen: Observation) -> list[pci.UsableGroup]:
        if roles.binder(pool) != "agent" or seen.inventory is None or seen.selected is None:
            return []
        return pci.usable_groups(self._host, seen.inventory, seen.selected.addresses)

    def _offer(self, pool: PoolSpec, seen: Observation, *, draining: bool) -> Outcome:
        assert seen.inventory is not None
        groups = self._usable_groups(pool, seen)
        return self._publishing.serve(pool, seen.inventory, groups, self._fabric.board(), draining=draining)

    def _serve(self, pool: PoolSpec, inventory: pci.Inventory, seen: Observation) -> None:
        assert seen.selected is not None
        prepared = (
            seen.record("HostReady", binding.check_host(self._host, pool, inventory, seen.selected))
            and seen.record("SolePublisher", self._publishing.rivals(pool))
            and seen.record("FabricReady", self._fabric.prepare(pool))
        )
        if not prepared:
            self._offer(pool, seen, draining=True)  # running pods still need their plugin
            return
        bound = self._bind(pool, inventory, seen)
        validated = self._fabric.validate(pool)
        if validated.done and bound and roles.binder(pool) == "agent":
            validated = _with_warnings(binding.read_back(seen.selected, self._usable_groups(pool, seen)), validated)
        seen.record("Validated", validated)
        # One refused card does not keep the others from being offered.
        needs_fabric = roles.fabric_mode(pool) == "shared-nvswitch"
        seen.record("Published", self._offer(pool, seen, draining=needs_fabric and not validated.done))
        if roles.publisher(pool) != "device-plugin":
            seen.workloads = self._recent_foreign_workloads(pool, inventory)

    def _bind(self, pool: PoolSpec, inventory: pci.Inventory, seen: Observation) -> bool:
        assert seen.selected is not None
        ours = roles.binder(pool) == "agent"
        looks_right = not ours or all(function.on_vfio for function in seen.selected.functions)
        selection = binding.selection_of(pool, inventory) if ours else None
        if not (looks_right and self._binding.has_converged(selection)):
            self._binding.converge(selection)
            self._look(pool, seen)
        return seen.record("Bound", self._binding.outcome)

    def _recent_foreign_workloads(self, pool: PoolSpec, inventory: pci.Inventory) -> list[str]:
        """Only the order of a rollout depends on these, and finding them means reading every process."""
        if time.monotonic() >= self._foreign_workloads[0]:
            found = self._publishing.workloads(pool, inventory) or []
            self._foreign_workloads = (time.monotonic() + _FOREIGN_WORKLOAD_SECONDS, found)
        return self._foreign_workloads[1]

    def _drain(self, spec: GpuNodeSpec, inventory: pci.Inventory, seen: Observation) -> bool:
        pool = spec.pool
        if spec.intent != "Observe" and not self._withdrawn:
            self._offer(pool, seen, draining=True)
        workloads = self._publishing.workloads(pool, inventory)
        if workloads is None:
            message = "waiting for the kubelet to say which pods have GPUs"
            return seen.record("Drained", Outcome("working", "AskingKubelet", message))
        workloads = seen.workloads = [*workloads, *self._fabric.workloads(pool)]
        if not workloads:
            return seen.record("Drained", Outcome("done", "Idle"))
        if spec.intent != "Observe":
            self._fabric.prepare(pool)  # their partitions must still outlive a restart of Fabric Manager
        message = f"waiting for {listing(workloads)} to end; nothing is evicted, so stop them when it suits"
        return seen.record("Drained", Outcome("blocked", "WorkloadsRunning", message))

    def _release(self, pool: PoolSpec, seen: Observation) -> None:
        self._withdrawn = seen.record("Withdrawn", self._publishing.withdraw(self._fabric.board()))
        if self._withdrawn and seen.record("Restored", self._binding.converge(None)):
            seen.record("FabricReleased", self._fabric.release())
        self._look(pool, seen)


def _with_warnings(outcome: Outcome, other: Outcome) -> Outcome:
    return Outcome(outcome.state, outcome.reason, outcome.message, outcome.warnings + other.warnings)

"""What a step of the agent is, what it is told, and what it answers."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason
from gpu_fabric.host import Host
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan


@dataclass(frozen=True)
class NodeFacts:
    """One reading of the host. `ruled_out` has the functions that earlier steps of this pass found unfit, with why."""

    host: Host
    inventory: pci.Inventory
    selected: pci.Selected
    ruled_out: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def usable(self) -> list[pci.UsableGroup]:
        """The selected IOMMU groups that a VM could open, without those that are ruled out."""
        groups = pci.usable_groups(self.host, self.inventory, self.selected.addresses)
        return [group for group in groups if self.ruled_out.keys().isdisjoint(f.address for f in group.functions)]


@dataclass(frozen=True)
class Deadline:
    """How long a step may be `working` until it has failed. Results that share a `name` share the time."""

    name: str
    seconds: float
    advice: str  # added to the message of the failure
    reason: Reason | None = None  # of the failure, if it has its own


@dataclass(frozen=True)
class BackOff:
    """How long a result stands before its step is run again. The delay doubles each time, up to `longest`."""

    first: float
    longest: float


@dataclass(frozen=True)
class StepResult:
    """A step's outcome, and what the runner is to make of it.

    An outcome that is not done stops the pass, unless `ruled_out` is given: then it costs only those functions.
    """

    outcome: Outcome
    ruled_out: Mapping[str, str] | None = None
    deadline: Deadline | None = None
    back_off: BackOff | None = None
    moved: bool = False  # functions may have changed drivers, so the host is read again
    workloads: tuple[str, ...] = ()  # who uses the GPUs


class Step(abc.ABC):
    """One part of bringing a node to its plan. Every method may be repeated, and starts from what the host shows."""

    condition: ClassVar[str | None]
    """The GpuNode condition that `apply` reports."""
    undo_condition: ClassVar[str | None] = None
    """The one that `undo` reports. A step without one leaves nothing to undo."""

    @abc.abstractmethod
    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult: ...

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        raise NotImplementedError

    def pause(self, plan: NodePlan, node: NodeFacts) -> None:  # noqa: B027
        """Called in place of `apply` when the pass has stopped before this step."""

    def while_busy(self, plan: NodePlan) -> StepResult | None:
        """What to report while this step is still under way. A step that has an answer is run on another thread."""
        return None

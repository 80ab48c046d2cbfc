"""What a step of the agent is, what it is told, and what it answers."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason
from gpu_fabric.host import Host
from gpu_fabric.outcome import Fault, Outcome
from gpu_fabric.pci import checks
from gpu_fabric.plan.node_plan import NodePlan
from gpu_fabric.text import sentences

# What is wrong with the host or the declaration is not one GPU's trouble, whichever GPU it is said of.
NOT_ITS_OWN = frozenset[str](
    {
        Reason.BOOT_DISPLAY,
        Reason.DRIVER_MISSING,
        Reason.NO_INTERRUPT_REMAPPING,
        Reason.NO_IOMMU,
        Reason.SPLIT_GROUP,
    }
)
# A GPU that is ruled out for one of these is not faulty.
PASSING = (
    Reason.ANOTHER_RUN,
    Reason.CHANGING_SIDES,
    Reason.FABRIC_MANAGER_ACTIVE,
    Reason.GPU_NOT_ANSWERING,
    Reason.IN_USE,
)


@dataclass(frozen=True)
class NodeFacts:
    """One reading of the host. GPUs are given by address, and include the selected NVSwitches."""

    host: Host
    inventory: pci.Inventory
    selected: pci.Selected
    ruled_out: Mapping[str, Fault] = field(default_factory=dict)
    """The functions that earlier steps of this pass found unfit for a VM."""
    whole_board: bool = False
    """Whether the NVSwitches are selected."""
    absent: tuple[str, ...] = ()
    """The selected GPUs that have left the bus."""
    given_up: frozenset[str] = frozenset()
    """Those, not in `absent`, that the node need not have."""
    cordons: Mapping[str, str] = field(default_factory=dict)
    excused: frozenset[str] = frozenset()
    """The GPUs whose own trouble does not fail the node: they have been in service, or are cordoned."""
    for_containers: frozenset[str] = frozenset()
    """The GPUs of the containers' share, on whichever driver they are now."""
    leaving: frozenset[str] = frozenset()
    """The GPUs that are to leave NVIDIA's driver now, sound or not, since its device plugin would offer them."""

    @property
    def taken(self) -> tuple[str, ...]:
        """The GPUs that the pool takes, on the bus or not."""
        return (*(card.address for card in self.selected.cards), *self.absent)

    @property
    def withheld(self) -> set[str]:
        """The functions that no new VM may get: those that are ruled out or cordoned."""
        return {*self.ruled_out, *self.cordons.keys() & set(self.taken)}

    def excuses(self, address: str, reason: str) -> bool:
        """Whether this trouble of a function costs only its card."""
        card = self.inventory.card_of(address)
        return (card.address if card else address) in self.excused and reason not in NOT_ITS_OWN

    @functools.cached_property
    def for_vms(self) -> list[str]:
        """The selected functions, without those that go with the containers' GPUs."""
        units = checks.units(self.inventory, self.selected.addresses) if self.for_containers else []
        theirs = {f.address for unit in units if any(f.address in self.for_containers for f in unit) for f in unit}
        return [address for address in self.selected.addresses if address not in theirs]

    @functools.cached_property
    def usable(self) -> list[pci.UsableGroup]:
        """The selected IOMMU groups that a VM could open, without those that are withheld or for containers."""
        groups = pci.usable_groups(self.host, self.inventory, self.selected.addresses, exclusive=True)
        closed = self.withheld | self.for_containers
        return [group for group in groups if closed.isdisjoint(f.address for f in group.functions)]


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
    """A step's outcome, and what the runner is to make of it."""

    outcome: Outcome
    ruled_out: Mapping[str, Fault] = field(default_factory=dict)  # functions that no VM may get
    goes_on: bool = False  # later steps run even if the outcome is not done
    deadline: Deadline | None = None
    back_off: BackOff | None = None
    moved: bool = False  # functions may have changed drivers, so the host is read again
    workloads: tuple[str, ...] = ()  # who uses the GPUs
    leaving: frozenset[str] = frozenset()  # as in `NodeFacts`


def failure(faults: Mapping[str, Fault]) -> Outcome:
    """The outcome of a step that these faults have failed, by address."""
    messages = (each.message if a in each.message else f"{a}: {each.message}" for a, each in faults.items())
    return Outcome("failed", next(iter(faults.values())).reason, sentences(messages))


class Step(abc.ABC):
    """One part of bringing a node to its plan. Every method may be repeated, and starts from what the host shows."""

    condition: ClassVar[str | None]
    """The GpuNode condition that `apply` reports."""
    undo_condition: ClassVar[str | None] = None
    """The one that `undo` reports. A step without one leaves nothing to undo."""
    needs_share: ClassVar[bool] = False
    """Whether it is run only on a node that has, or is to have, a share for containers."""

    @abc.abstractmethod
    def apply(self, plan: NodePlan, node: NodeFacts) -> StepResult: ...

    def undo(self, plan: NodePlan, node: NodeFacts) -> StepResult:
        raise NotImplementedError

    def pause(self, plan: NodePlan, node: NodeFacts) -> None:  # noqa: B027
        """Called in place of `apply` when the pass has stopped before this step."""

    def depends_on(self, node: NodeFacts) -> object:
        """A value whose change ends this step's back-off."""
        return None

    def while_busy(self, plan: NodePlan) -> StepResult | None:
        """What to report while this step is still under way. A step that has an answer is run on another thread."""
        return None

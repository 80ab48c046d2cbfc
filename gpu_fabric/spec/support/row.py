"""What a row of the support table is."""

import functools
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal, NamedTuple

from gpu_fabric.spec.fabric import DriverSource, FabricMode
from gpu_fabric.spec.publishing import Publisher
from gpu_fabric.spec.roles import Binder
from gpu_fabric.spec.support.setup import Setup, Trait

_AXES = ("system", "workload", "publisher", "binder", "mode", "source", "board")

Verdict = Literal["works", "needs", "cannot"]


class Source(NamedTuple):
    """Where upstream says so."""

    project: str
    version: str
    file: str


class Check(Enum):
    """How the agent tells that a row's need is not met on its node. The value is how the manual says it."""

    SHOWN = "if preview could not know"
    FUSER = "without `fuser`"
    VFIO_MODULE = "without the module"
    GRACE_MODULE = "without Grace's module"
    CDEVS = "if a function on vfio has no cdev"
    POD_RESOURCES_GET = "if the kubelet refuses the call"
    DRA_KUBELET = "if its kubelet is older"
    GPUS_ON_NVIDIA = "if a GPU is on vfio with no claim"
    ENTITLEMENT = "with no certificate in `/etc/pki/entitlement`, until the driver is loaded"
    SELINUX = "while SELinux is enforcing"


@dataclass(frozen=True, kw_only=True)
class When:
    """The set-ups of a row. An axis that is left empty may have any value."""

    system: tuple[str, ...] = ()
    workload: tuple[str, ...] = ()
    publisher: tuple[Publisher, ...] = ()
    binder: tuple[Binder, ...] = ()
    mode: tuple[FabricMode, ...] = ()
    source: tuple[DriverSource, ...] = ()
    board: tuple[str, ...] = ()
    before: tuple[int, ...] = ()
    """A release of the system."""
    having: tuple[Trait, ...] = ()
    without: tuple[Trait, ...] = ()

    @functools.cached_property
    def axes(self) -> dict[str, tuple[str, ...]]:
        """Those that are not left empty."""
        return {axis: values for axis in _AXES if (values := getattr(self, axis))}

    def matches(self, setup: Setup) -> bool:
        if not (setup.traits.issuperset(self.having) and setup.traits.isdisjoint(self.without)):
            return False
        for axis, allowed in self.axes.items():
            if setup.axes[axis].isdisjoint(allowed):
                return False
        return not self.before or (setup.image is not None and not setup.image.is_at_least(*self.before))


@dataclass(frozen=True, eq=False)
class Row:
    """One verdict. `text` gives the cause and the fix, and follows `key` in a message."""

    name: str
    verdict: Verdict
    when: When
    key: str
    text: str
    sources: tuple[Source, ...]
    need: str = field(default="", kw_only=True)
    """What a `needs` row needs, in a few words."""
    accepted_as: str = field(default="", kw_only=True)
    """The name of its warning, where another row gives the same one."""
    previewed: bool = field(default=True, kw_only=True)
    """False where no declaration could tell, or settle it."""
    met_by: Trait | None = field(default=None, kw_only=True)
    """What in a declaration satisfies preview. The node checks all the same."""
    check: Check | None = field(default=None, kw_only=True)
    reported_as: str = field(default="", kw_only=True)
    """The reason that another step or the controller gives when it is not met, in place of a `check`."""
    once_accepted: bool = field(default=False, kw_only=True)
    """Whether a release took what this row refuses, so that a cluster may have it stored."""


def works(name: str, when: When, text: str, *sources: Source) -> Row:
    return Row(name, "works", when, "", text, sources, previewed=False)

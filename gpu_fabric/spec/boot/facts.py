"""What a setting does to a node at boot, whichever system it is for and however it is written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from gpu_fabric.problems import KeyPath

ANY_DEVICE = "ffffffff"

_PINNING_DRIVERS = {"vfio_pci": "vfio-pci", "pci_stub": "pci-stub"}
_PCI_ID = re.compile(r"(?:0x)?([0-9a-f]{1,8})[: ]+(?:0x)?([0-9a-f]{1,8})\b")


@dataclass(frozen=True)
class Argument:
    """A kernel argument or a module's option, such as nvidia_drm.modeset. `value` is None for a bare name."""

    name: str
    value: str | None
    before_ours: bool = False
    """Whether ours follow it on the command line, so that one of the same name wins."""


@dataclass(frozen=True)
class ArgumentRemoved:
    name: str


@dataclass(frozen=True)
class ArgumentsReplaced:
    """The command line is set anew, after ours were added to it."""

    by: tuple[str, ...]


@dataclass(frozen=True)
class ModuleLoaded:
    module: str


@dataclass(frozen=True)
class ModuleBlocked:
    """`by` is who refuses: the kernel, the host's modprobe, only what loads modules unasked, or only the initramfs."""

    module: str
    by: Literal["kernel", "modprobe", "autoload", "initramfs"]

    @property
    def loads_by_name(self) -> bool:
        return self.by in ("autoload", "initramfs")


@dataclass(frozen=True)
class IdsPinned:
    """A driver takes every free function with one of these IDs."""

    driver: str
    ids: frozenset[str]
    as_option: bool = True
    """Whether this is the driver's `ids` option, of which only the last counts."""


@dataclass(frozen=True)
class FunctionBound:
    """`binder` gives the function at `address`, or an unknown one, to a driver."""

    binder: str
    driver: str
    address: str | None


@dataclass(frozen=True)
class DriverInstalled:
    """NVIDIA's driver, or a part that must match it. None is unknown or beside the point."""

    branch: str | None = None
    module_type: str | None = None


@dataclass(frozen=True)
class ServiceMasked:
    unit: str


@dataclass(frozen=True)
class WorkloadIsolation:
    """Whether pods are kept from the host's processes, even with hostPID."""

    on: bool


@dataclass(frozen=True)
class Label:
    key: str
    value: str


@dataclass(frozen=True)
class Taints:
    """Taints that the kubelet registers with, each as key=value:Effect."""

    texts: tuple[str, ...]
    replace_ours: bool


@dataclass(frozen=True)
class KubeletGate:
    name: str
    on: bool


@dataclass(frozen=True)
class Unread:
    """Something that may change the boot, and that only the node can read."""

    why: str


Fact = (
    Argument
    | ArgumentRemoved
    | ArgumentsReplaced
    | ModuleLoaded
    | ModuleBlocked
    | IdsPinned
    | FunctionBound
    | DriverInstalled
    | ServiceMasked
    | WorkloadIsolation
    | Label
    | Taints
    | KubeletGate
    | Unread
)


class Form(Enum):
    """How a fact is written, which says how surely it comes true."""

    KEY = "key"  # where our own setting of that kind stands
    FILE = "file"  # elsewhere, in a file or setting that the system always applies
    MAYBE = "maybe"  # a command, which may never run, or a file that something else may override


class Statement(NamedTuple):
    """A fact, and where it stands. `given` is only the words that say it: the rest of a line may be a secret."""

    fact: Fact
    path: KeyPath
    given: object
    form: Form


def kernel_name(name: str) -> str:
    """A module's or argument's name as the kernel compares it, with - and _ alike."""
    return name.replace("-", "_")


def pci_id(text: str) -> str | None:
    """vendor:device from any spelling that the kernel takes for a new ID."""
    found = _PCI_ID.match(text.strip().lower())
    return f"{int(found[1], 16):04x}:{int(found[2], 16):04x}" if found else None


def of_argument(text: str, *, before_ours: bool = False) -> Iterator[Fact]:
    """What one kernel argument does. A module's option is written module.option=value."""
    written, equals, value = text.replace('"', "").partition("=")
    name, items = kernel_name(written), value.split(",")
    module, _, option = name.partition(".")
    if name == "modprobe.blacklist":
        yield from (ModuleBlocked(kernel_name(item), "autoload") for item in items)
    elif name in ("rd.driver.blacklist", "rdblacklist"):
        yield from (ModuleBlocked(kernel_name(item), "initramfs") for item in items)
    elif name == "module_blacklist":
        # Most kernels compare this one letter by letter, and so miss a name with a hyphen.
        yield from (ModuleBlocked(kernel_name(item), "autoload" if "-" in item else "kernel") for item in items)
    elif name in ("modules_load", "rd.modules_load", "rd.driver.pre", "rd.driver.post"):
        yield from (ModuleLoaded(kernel_name(item)) for item in items)
    elif option == "ids" and module in _PINNING_DRIVERS:
        yield IdsPinned(_PINNING_DRIVERS[module], frozenset(pci_id(item) or item for item in items))
    else:
        yield Argument(name, value if equals else None, before_ours)

"""What the usual administration commands do to the boot, given their arguments."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterable

from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.pci.address import normalize_address
from gpu_fabric.spec.boot import facts

_DRIVER_PACKAGE = re.compile(
    r"(nvidia-(driver|headless|dkms|open)|cuda-drivers|a?kmod-nvidia|linux-modules-nvidia)(?!-assistant)([-:=/].*)?"
    r"|cuda(-\d+-\d+)?"
)
_DRIVER_INSTALLER = re.compile(r"NVIDIA-Linux-.*\.run")
_ARGUMENT = re.compile(r"(?<![\w.-])[\w.-]++=[\w,:.-]++")


def read(notes: Notes, program: str, arguments: list[str]) -> None:
    if reader := _READERS.get(program):
        reader(notes, arguments)
    elif _DRIVER_INSTALLER.fullmatch(program) and "--uninstall" not in arguments:
        notes.add(facts.DriverInstalled(), program)


def read_packages(notes: Notes, names: Iterable[str]) -> None:
    for name in filter(_DRIVER_PACKAGE.fullmatch, names):
        notes.add(facts.DriverInstalled(), name)


def read_binding(notes: Notes, binder: str, driver: str, place: str) -> None:
    """A function that `binder` gives to a driver. `place` is its address, or whatever stands for one."""
    address = None
    with contextlib.suppress(ValueError):
        address = normalize_address(place)
    notes.add(facts.FunctionBound(binder, driver.strip(), address), place or driver)


def _operands(arguments: list[str]) -> list[str]:
    return [word for word in arguments if not word.startswith("-")]


def _values(arguments: list[str], *options: str) -> list[str]:
    """The values of these options, whether they follow an = or a space."""
    pairs = zip(arguments, [*arguments[1:], ""], strict=False)
    split = ((word.partition("="), following) for word, following in pairs)
    return [value if equals else following for (name, equals, value), following in split if name in options]


def _remove(notes: Notes, texts: list[str]) -> None:
    for text in " ".join(texts).split():
        notes.add(facts.ArgumentRemoved(facts.kernel_name(text.partition("=")[0])), text)


def _grubby(notes: Notes, arguments: list[str]) -> None:
    notes.arguments(_values(arguments, "--args"))
    _remove(notes, _values(arguments, "--remove-args"))


def _rpm_ostree(notes: Notes, arguments: list[str]) -> None:
    notes.arguments(_values(arguments, "--append", "--append-if-missing", "--replace"))
    _remove(notes, _values(arguments, "--delete", "--delete-if-present"))
    _package_manager(notes, arguments)


def _sed(notes: Notes, arguments: list[str]) -> None:
    if any("/etc/default/grub" in word for word in arguments):
        for word in _operands(arguments):
            # Only what a substitution puts in, and not what it takes out.
            parts = word.split(word[1]) if word.startswith("s") and len(word) > 1 else word.split("/")
            notes.arguments(_ARGUMENT.findall(parts[-2] if len(parts) > 2 else ""))


def _modprobe(notes: Notes, arguments: list[str]) -> None:
    if not {"-r", "--remove", "-n", "--dry-run"}.isdisjoint(arguments) or not (operands := _operands(arguments)):
        return
    every = "-a" in arguments or "--all" in arguments
    for module in operands if every else operands[:1]:
        notes.add(facts.ModuleLoaded(facts.kernel_name(module)), module)
    notes.options(operands[0], [] if every else operands[1:])


def _driverctl(notes: Notes, arguments: list[str]) -> None:
    if "set-override" in arguments and len(rest := _operands(arguments[arguments.index("set-override") + 1 :])) > 1:
        read_binding(notes, "driverctl", rest[1], rest[0])


def _systemctl(notes: Notes, arguments: list[str]) -> None:
    verb, *units = _operands(arguments) or [""]
    for unit in units if verb == "mask" else ():
        notes.add(facts.ServiceMasked(unit), unit)


def _package_manager(notes: Notes, arguments: list[str]) -> None:
    if "install" in arguments:
        read_packages(notes, map(posixpath.basename, _operands(arguments)))


def _ubuntu_drivers(notes: Notes, arguments: list[str]) -> None:
    if "install" in arguments or "autoinstall" in arguments:
        notes.add(facts.DriverInstalled(), "ubuntu-drivers")


_READERS: dict[str, Callable[[Notes, list[str]], None]] = {
    **dict.fromkeys(("apt", "apt-get", "dnf", "yum"), _package_manager),
    "driverctl": _driverctl,
    "grubby": _grubby,
    "modprobe": _modprobe,
    "rpm-ostree": _rpm_ostree,
    "sed": _sed,
    "systemctl": _systemctl,
    "ubuntu-drivers": _ubuntu_drivers,
}

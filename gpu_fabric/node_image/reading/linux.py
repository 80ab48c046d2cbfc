"""The files of a Linux host that decide its boot, and the scripts that write such files or do the same by command."""

import fnmatch
import posixpath
import re
from collections.abc import Callable

from gpu_fabric.formats import yaml_text
from gpu_fabric.node_image.reading import kubelet, programs, shell
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.problems import SpecError
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Form

GRUB_DROP_IN = "/etc/default/grub.d/99-gpu-fabric.cfg"
RANCHER_DROP_IN = "50-gpu-fabric.yaml"

_CLOUD_IMAGES_DROP_IN = "/etc/default/grub.d/50-cloudimg-settings.cfg"  # it overwrites GRUB_CMDLINE_LINUX_DEFAULT
_MOST_NESTED = 8
_SHELLS = ("sh", "bash", "dash", "ash", "zsh")
_WRAPPERS = {"sudo": 0, "env": 0, "exec": 0, "nohup": 0, "command": 0, "chroot": 1, "timeout": 1, "cloud-init-per": 2}
_FILTERS = {"gunzip": "gzip", "zcat": "gzip", "gzip": "gzip", "base64": "base64"}
_UDEV_BINDING = re.compile(r"driver_override\}?\"?\s*=\s*\"([\w-]+)\"|(vfio-pci|pci-stub)/bind")
_UDEV_ADDRESS = re.compile(r"KERNELS?==\"([^\"]*)\"")
_UDEV_ID = re.compile(r"\{(vendor|device)\}==\"(\w+)\"")


def decides_boot(path: str) -> bool:
    return _reader_for(path) is not None


def is_shell_script(text: str) -> bool:
    first = text.lstrip().partition("\n")[0]
    return first.startswith("#!") and any(posixpath.basename(word) in _SHELLS for word in first[2:].split())


def read_file(notes: Notes, path: str, content: bytes, *, reads_grub: bool = False, depth: int = 0) -> None:
    """One file of the node. `reads_grub` is whether our set-up rebuilds GRUB's menu from /etc/default."""
    text = content.decode(errors="replace")
    reader = _reader_for(path)
    if reader is _grub and not reads_grub:
        notes = notes.at(form=Form.MAYBE)
    if reader is _unit:
        _unit_commands(notes, text, depth)
    if reader:
        reader(notes, _normal(path), text)
    elif is_shell_script(text):
        read_script(notes, text, depth + 1)
    elif re.search(r"^kind: *['\"]?(Join|Kubelet)Configuration", text, re.MULTILINE):
        _kubernetes_documents(notes, path, text)


def read_script(notes: Notes, text: str, depth: int = 0) -> None:
    notes = notes.at(form=Form.MAYBE)
    if depth > _MOST_NESTED:
        notes.unread(f"nests scripts more than {_MOST_NESTED} deep")
        return
    if depth and not notes.spend(len(text)):
        return
    script, output = shell.parse(text), None
    if script.unended:
        notes.unread("has a here-document whose end word is missing or not alone on its line")
    for command in script.commands:
        given = command.here.encode() if command.here is not None else output if command.piped else None
        output = read_command(notes, command.words, given, depth)
        if command.target:
            _written(notes, command.target, output, depth)
    for value in script.variables.values():
        kubelet.read_flags(notes, value)


def read_command(notes: Notes, words: list[str], given: bytes | None = None, depth: int = 0) -> bytes | None:
    """One command, with its input. Returns its output, where that can be told."""
    notes = notes.at(form=Form.MAYBE)
    program, arguments = _unwrapped(words)
    operands = [word for word in arguments if not word.startswith("-")]
    if program in ("echo", "printf"):
        return _printed(program, arguments).encode()
    if program == "cat":
        return None if operands else given
    if program == "tee":
        for path in operands:
            _written(notes, path, given, depth)
        return given
    if program in _FILTERS:
        unpacks = program in ("gunzip", "zcat") or any(re.match("-[a-z]*d|--dec", word) for word in arguments)
        return notes.decode(given, [_FILTERS[program]]) if unpacks and given is not None else None
    if program in _SHELLS and operands and any(re.fullmatch("-[a-z]*c", word) for word in arguments):
        read_script(notes, next((word for word in operands if word != "pipefail"), ""), depth + 1)
    elif program in _SHELLS and operands:
        programs.read(notes, posixpath.basename(operands[0]), arguments)
    elif program in _SHELLS and given is not None:
        read_script(notes, given.decode(errors="replace"), depth + 1)
    else:
        programs.read(notes, program, arguments)
    if program in (*_SHELLS, "kubelet", "k3s", "rke2") and "-c" not in arguments:
        kubelet.read_flags(notes, " ".join(arguments))
    return None


def _unwrapped(words: list[str]) -> tuple[str, list[str]]:
    """The program that a command runs, past sudo and its like, and its arguments."""
    at = 0
    while at < len(words) and (name := posixpath.basename(words[at])) in _WRAPPERS:
        at += 1
        while at < len(words) and re.match(r"-|\w+=", words[at]):
            at += 1
        at += _WRAPPERS[name]
    return (posixpath.basename(words[at]), words[at + 1 :]) if at < len(words) else ("", [])


def _printed(program: str, arguments: list[str]) -> str:
    words = arguments[1:] if arguments and re.fullmatch("-[neE]+|--", arguments[0]) else arguments
    if program == "printf" and words and words[0].count("%s") == 1 and len(words[0]) < 256:
        return "".join(words[0].replace("%s", word) for word in words[1:]).replace("\\n", "\n")
    return " ".join(words).replace("\\n", "\n")


def _written(notes: Notes, path: str, content: bytes | None, depth: int) -> None:
    if content is None and decides_boot(path):
        notes.at(path).unread("is written by a command")
    elif content is not None and not path.startswith("/dev/") and notes.spend(len(content)):
        read_file(notes.at(path), path, content, depth=depth)


def _lines(text: str) -> list[str]:
    lines = map(str.strip, text.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith(("#", ";"))]


def _modprobe_d(notes: Notes, path: str, text: str) -> None:
    for line in _lines(text):
        verb, written, *rest = *line.split(), ""
        module, given = facts.kernel_name(written), f"{verb} {written}"
        if verb == "options":
            notes.options(written, rest)
        elif verb == "blacklist":
            notes.add(facts.ModuleBlocked(module, "autoload"), given)
        elif verb == "install" and rest and posixpath.basename(rest[0]) in ("true", "false", ":"):
            notes.add(facts.ModuleBlocked(module, "modprobe"), f"{given} {rest[0]}")
        elif verb == "alias" and rest[:1] == ["off"]:
            notes.add(facts.ModuleBlocked(module, "modprobe"), f"{given} off")
        elif verb == "softdep":
            for other in rest:
                notes.add(facts.ModuleLoaded(facts.kernel_name(other)), other)
        elif verb == "install" and (module.startswith(("vfio", "nvidia")) or "vfio" in line):
            notes.unread(f"loads {written} through a command")


def _modules_load_d(notes: Notes, path: str, text: str) -> None:
    for line in _lines(text):
        notes.add(facts.ModuleLoaded(facts.kernel_name(line.split()[0])), line.split()[0])


def _grub(notes: Notes, path: str, text: str) -> None:
    script = shell.parse(text)
    if script.commands:  # a condition, perhaps
        notes = notes.at(form=Form.MAYBE)
    if (line := script.variables.get("GRUB_CMDLINE_LINUX")) is not None:
        notes.arguments([line], before_ours=path < GRUB_DROP_IN)
        if path > GRUB_DROP_IN and not re.search(r"\$\{?GRUB_CMDLINE_LINUX\b", line):
            notes.add(facts.ArgumentsReplaced(tuple(line.split())), "GRUB_CMDLINE_LINUX")
    kept = notes.at(form=Form.MAYBE) if path < _CLOUD_IMAGES_DROP_IN else notes
    kept.arguments([script.variables.get("GRUB_CMDLINE_LINUX_DEFAULT", "")])


def _command_line(notes: Notes, path: str, text: str) -> None:
    notes.at(form=Form.MAYBE).arguments(_lines(text))


def _dracut(notes: Notes, path: str, text: str) -> None:
    variables = shell.parse(text).variables
    notes.at(form=Form.MAYBE).arguments([variables.get("kernel_cmdline", "")])
    for module in variables.get("force_drivers", "").split():
        notes.add(facts.ModuleLoaded(facts.kernel_name(module)), module)


def _driverctl(notes: Notes, path: str, text: str) -> None:
    # It takes effect only where driverctl is installed.
    programs.read_binding(notes.at(form=Form.MAYBE), "driverctl", text, posixpath.basename(path).removeprefix("pci-"))


def _driver_override(notes: Notes, path: str, text: str) -> None:
    if text.strip():
        programs.read_binding(notes, "this setting", text, path.split("/")[-2])


def _driver_attribute(notes: Notes, path: str, text: str) -> None:
    *_, driver, attribute = path.split("/")
    if attribute == "bind":
        programs.read_binding(notes, "this setting", driver, text.strip())
    elif pci_id := facts.pci_id(text):
        notes.add(facts.IdsPinned(driver, frozenset([pci_id]), as_option=False), text.strip())


def _udev(notes: Notes, path: str, text: str) -> None:
    notes = notes.at(form=Form.MAYBE)
    for line in _lines(text):
        if binding := _UDEV_BINDING.search(line):
            ids, address, driver = dict(_UDEV_ID.findall(line)), _UDEV_ADDRESS.search(line), binding[1] or binding[2]
            pci_id = facts.pci_id(f"{ids.get('vendor')}:{ids.get('device', facts.ANY_DEVICE)}")
            if pci_id and not address and driver != "nvidia":
                notes.add(facts.IdsPinned(driver, frozenset([pci_id]), as_option=False), pci_id)
            else:
                programs.read_binding(notes, "udev", driver, address[1] if address else "")


def _unit_commands(notes: Notes, text: str, depth: int) -> None:
    for line in _lines(text):
        if found := re.match(r"ExecStart(?:Pre|Post)? *= *[-@+!:]*(.*)", line):
            read_script(notes, found[1], depth + 1)


def _unit(notes: Notes, path: str, text: str) -> None:
    if "kubelet" in path:
        _kubelet_environment(notes, path, text)


def _kubelet_environment(notes: Notes, path: str, text: str) -> None:
    # Whether these reach the kubelet depends on its unit, and on what sets the same variable later.
    kubelet.read_flags(notes.at(form=Form.MAYBE), text)


def _kubernetes_documents(notes: Notes, path: str, text: str) -> None:
    notes = notes.at(form=Form.MAYBE)
    try:
        documents = yaml_text.load(text, "")
    except SpecError:
        notes.unread("is not YAML that can be read")
        return
    for document in documents:
        if path.startswith("/etc/rancher/"):
            after_ours = ".d/" in path and posixpath.basename(path) > RANCHER_DROP_IN
            kubelet.read_rancher(notes, document, after_ours=after_ours)
        else:
            kubelet.read_document(notes, document)


_Reader = Callable[[Notes, str, str], None]
_READERS: dict[_Reader, tuple[str, ...]] = {
    _modprobe_d: ("/etc/modprobe.d/*.conf", "/run/modprobe.d/*.conf", "*/lib/modprobe.d/*.conf"),
    _modules_load_d: ("*/modules-load.d/*.conf", "/etc/modules", "/etc/initramfs-tools/modules"),
    _grub: ("/etc/default/grub", "/etc/default/grub.d/*.cfg"),
    _command_line: ("/etc/kernel/cmdline", "/etc/cmdline.d/*.conf"),
    _dracut: ("/etc/dracut.conf", "/etc/dracut.conf.d/*.conf"),
    _driverctl: ("/etc/driverctl.d/pci-*",),
    _driver_override: ("/sys/*/driver_override",),
    _driver_attribute: tuple(
        f"/sys/bus/pci/drivers/{driver}/{name}" for driver in ("vfio-pci", "pci-stub") for name in ("bind", "new_id")
    ),
    _udev: ("*/udev/rules.d/*.rules",),
    _unit: ("*/systemd/system/*.service", "*/systemd/system/*.service.d/*.conf"),
    _kubelet_environment: ("/etc/default/kubelet", "/etc/sysconfig/kubelet"),
    _kubernetes_documents: (
        *(f"/etc/rancher/{name}/config.yaml{drop_in}" for name in ("k3s", "rke2") for drop_in in ("", ".d/*")),
        "/etc/eks/nodeadm.d/*",
    ),
}


def _normal(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}")


def _reader_for(path: str) -> _Reader | None:
    path = _normal(path)
    matches = (reader for reader, patterns in _READERS.items() for each in patterns if fnmatch.fnmatchcase(path, each))
    return next(matches, None)

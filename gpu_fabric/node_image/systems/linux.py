"""The files and the first-boot script shared by the general-purpose distributions."""

import hashlib
import shlex
from collections.abc import Sequence

from gpu_fabric.spec.needs import Needs

REBOOT_MARKER = "/run/gpu-fabric-reboot-needed"

_STAMP = "/etc/gpu-fabric/boot-settings"
_RIVAL_DRIVERS = ("i2c_nvidia_gpu", "nvidia", "snd_hda_intel", "xhci_pci")
_PREAMBLE = """\
#!/bin/sh
# Prepares this node for gpu-fabric. Running it again changes nothing.
# GPU_FABRIC_ROOT names a mounted image to prepare instead of /.
set -eu
root=${GPU_FABRIC_ROOT:-}

run() {
  if [ -n "$root" ]; then chroot "$root" "$@"; else "$@"; fi
}

put() {
  mkdir -p "$root${1%/*}"
  cat >"$root$1"
}
"""


def module_files(needs: Needs) -> dict[str, str]:
    """The text of each file that configures kernel modules, by path."""
    files = {}
    if needs.modules:
        files["/etc/modules-load.d/gpu-fabric.conf"] = "".join(f"{module}\n" for module in needs.modules)
    if needs.image.vfio_ids:
        # `ids=` takes only functions without a driver, so vfio-pci has to load first.
        files["/etc/modprobe.d/gpu-fabric.conf"] = "".join(f"softdep {name} pre: vfio-pci\n" for name in _RIVAL_DRIVERS)
    return files


def kubelet_flags(labels: dict[str, str], taints: list[str]) -> list[str]:
    values = {"--node-labels": [f"{k}={v}" for k, v in sorted(labels.items())], "--register-with-taints": taints}
    return [f"{flag}={','.join(items)}" for flag, items in values.items() if items]


def script(needs: Needs, *, files: dict[str, str], reboot: list[str], packages: Sequence[str] = ()) -> str:
    """The shell script that prepares a node.

    It writes `files`, updates the boot loader, installs `packages` with dnf, and runs the lines `reboot` if the running
    kernel lacks an argument.
    """
    steps = [f"put {path} <<'END'\n{text}END" for path, text in files.items()] + _boot_loader_commands(needs)
    steps += [f"run dnf install -y {shlex.join(packages)}"] if packages else []
    digest = hashlib.sha256(repr((steps, needs.kernel_arguments, needs.modules)).encode()).hexdigest()[:16]
    load = [f"run modprobe -a {' '.join(needs.modules)}"] if needs.modules else []
    lines = [
        _PREAMBLE,
        f'if grep -qsx {digest} "$root{_STAMP}"; then exit 0; fi',
        "",
        *steps,
        f"echo {digest} | put {_STAMP}",
        "",
        f"set -- {shlex.join(needs.kernel_arguments)}",
        'for argument in "$@"; do',
        "  if ! tr ' ' '\\n' <\"$root/proc/cmdline\" | grep -qxF \"$argument\"; then",
        *(f"    {line}" for line in reboot),
        "    exit 0",
        "  fi",
        "done",
        *load,
    ]
    return "\n".join(lines) + "\n"


def _boot_loader_commands(needs: Needs) -> list[str]:
    if needs.image.os == "ubuntu":
        boot_loader, initramfs = "update-grub", "update-initramfs -u -k all"
    else:
        boot_loader = f"grubby --update-kernel=ALL --args={shlex.quote(' '.join(needs.kernel_arguments))}"
        initramfs = "dracut --force --regenerate-all"
    # The initramfs loads drivers too, and has to know the load order.
    return [f"run {boot_loader}", *([f"run {initramfs}"] if needs.image.vfio_ids else [])]

"""The first-boot scripts, run against a scratch root with `chroot` replaced by a recorder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_fabric.node_image import render
from tests.node_image.helpers import VFIO, every_shape, files, parts, pool

SCRIPT = "/usr/local/sbin/gpu-fabric-prepare-node"
ARGUMENTS = "intel_iommu=on iommu=pt modprobe.blacklist=nouveau"
SYSTEMS = ["ubuntu", "rhel", "al2023"]


def files_of(declared):
    image = render(declared)
    return {SCRIPT: parts(image.text)[-1][1]} if image.os == "al2023" else files(image.data)


class Node:
    def __init__(self, folder):
        self.root, self.log, self.tools = folder / "scratch root", folder / "log", folder / "tools"
        self.tools.mkdir()
        (self.tools / "chroot").write_text(f'#!/bin/sh\nshift\necho "$*" >>"{self.log}"\n[ "$1" != "${{FAIL:-}}" ]\n')
        (self.tools / "chroot").chmod(0o755)

    def install(self, declared, cmdline="quiet"):
        for path, text in (files_of(declared) | {"/proc/cmdline": f"{cmdline}\n"}).items():
            self.path(path).parent.mkdir(parents=True, exist_ok=True)
            self.path(path).write_text(text)

    def path(self, path):
        return self.root / path.lstrip("/")

    def run(self, fail=""):
        self.log.write_text("")
        environment = {"PATH": f"{self.tools}:{os.defpath}", "GPU_FABRIC_ROOT": str(self.root), "FAIL": fail}
        assert subprocess.run(["sh", self.path(SCRIPT)], env=environment).returncode == (1 if fail else 0)
        return self.log.read_text().splitlines()

    def state(self):
        return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in self.root.rglob("*")}

    def reboots(self, commands):
        return self.path("/run/gpu-fabric-reboot-needed").exists() or any("reboot" in line for line in commands)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("ids", [[], ["10de:1aef"]])
def test_the_second_run_changes_nothing(node, system, ids):
    node.install(pool(system, {"vfioIds": ids}))
    commands = node.run()
    pinned = "".join(f" vfio-pci.ids={each}" for each in ids)
    assert commands[0] == (
        "update-grub" if system == "ubuntu" else f"grubby --update-kernel=ALL --args={ARGUMENTS}{pinned}"
    )
    assert any(line.startswith(("dracut", "update-initramfs")) for line in commands) == bool(ids)
    assert node.path("/etc/modules-load.d/gpu-fabric.conf").read_text().split() == VFIO
    assert node.reboots(commands)
    before = node.state()
    assert node.run() == []
    assert node.state() == before


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_kernel_that_has_the_arguments_is_not_rebooted(node, system):
    node.install(pool(system), f"quiet {ARGUMENTS}")
    commands = node.run()
    assert commands[-1] == f"modprobe -a {' '.join(VFIO)}"
    assert not node.reboots(commands)


def test_a_failed_run_does_not_reboot_and_is_repeated(node):
    node.install(pool("rhel"))
    assert not node.reboots(node.run(fail="grubby"))
    assert node.reboots(node.run())


def test_changed_arguments_are_applied(node):
    node.install(pool("ubuntu"))
    node.run()
    node.install(pool("ubuntu", {"kernelArguments": ["nosmt"]}))
    assert node.run() == ["update-grub"]


def test_grub_keeps_the_images_own_arguments():
    grub = files_of(pool("ubuntu"))["/etc/default/grub.d/99-gpu-fabric.cfg"]
    program = f'GRUB_CMDLINE_LINUX=console=ttyS0\n{grub}echo "$GRUB_CMDLINE_LINUX"'
    assert subprocess.check_output(["sh", "-c", program], text=True) == f"console=ttyS0 {ARGUMENTS}\n"


@pytest.mark.slow
def test_shellcheck(tmp_path):
    scripts = {files_of(declared)[SCRIPT] for system in SYSTEMS for declared in every_shape(system)}
    for number, script in enumerate(scripts):
        (tmp_path / f"{number}.sh").write_text(script)
    done = subprocess.run([Path(sys.executable).with_name("shellcheck"), *tmp_path.iterdir()], capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")

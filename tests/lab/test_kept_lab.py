"""`gpu-fabric lab up` from several shells and projects, and `lab down` during the start."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_fabric.host import Host
from gpu_fabric.lab import programs, pulumi_cli
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.pci import scan

pytestmark = pytest.mark.lab

STACK_FILE = Path(__file__).parents[2] / "stacks/Pulumi.lab.yaml"


@pytest.fixture
def cache(tmp_path):
    """Its own, so that a lab which the developer has up is left alone."""
    pulumi_cli.install()
    (tmp_path / "cache").mkdir()
    for folder in filter(Path.is_dir, programs.cache_dir().iterdir()):
        (tmp_path / "cache" / folder.name).symlink_to(folder)
    yield tmp_path / "cache"
    lab(tmp_path / "cache", "down").communicate()


def lab(cache, *arguments, project=None):
    environment = os.environ | {"GPU_FABRIC_CACHE": str(cache), "PATH": f"{project or cache}/bin:{os.environ['PATH']}"}
    command = [Path(sys.executable).with_name("gpu-fabric"), "lab", *arguments]
    return subprocess.Popen(command, cwd=project, env=environment, stdout=subprocess.PIPE, text=True)


def exported(up):
    output = up.communicate()[0]
    assert up.returncode == 0
    return dict(shlex.split(line)[1].split("=", 1) for line in output.splitlines())


def new_project(folder):
    folder.mkdir()
    (folder / "Pulumi.yaml").write_text(f"name: {folder.name}\nruntime: python\n")
    (folder / STACK_FILE.name).write_text(STACK_FILE.read_text())
    (folder / "secrets.py").write_text("raise SystemExit('the project was imported')")
    return folder


def test_each_project_gets_its_own_path_and_stack(cache, tmp_path):
    def stack(*arguments):
        command = ["pulumi", "stack", *arguments]
        return subprocess.check_output(command, cwd=project, env=os.environ | environment, text=True).strip()

    kubeconfigs = set()
    for project in map(new_project, (tmp_path / "first", tmp_path / "second")):
        environment = exported(lab(cache, "up", "--node=desk-1=workstation", project=project))
        assert [each for each in environment["PATH"].split(":") if str(tmp_path) in each] == [f"{project}/bin"]
        assert stack("--show-name") == "lab"
        assert (project / STACK_FILE.name).read_text() == STACK_FILE.read_text()
        kubeconfigs.add(Path(environment["KUBECONFIG"]))
    stack("init", "mine")
    exported(lab(cache, "up", project=project))
    assert stack("--show-name") == "mine"
    (kubeconfig,) = kubeconfigs
    phase = ["kubectl", "get", "kubevirt", "--all-namespaces", "--output=jsonpath={..phase}"]
    assert subprocess.check_output(phase, env=os.environ | environment, text=True) == "Deployed"
    assert [lab(cache, "fault", node, "off-bus", "-d", "3d:00.0").wait() for node in ("desk-2", "desk-1")] == [1, 0]
    (tree,) = (folder / "n/desk-1" for folder in kubeconfig.parents if (folder / "n").is_dir())
    assert [gpu.address for gpu in scan(Host(tree)).gpus] == ["0000:3f:00.0"]
    assert lab(cache, "down").wait() == 0
    assert not kubeconfig.exists()


def test_down_during_the_start_leaves_no_lab(cache):
    up = lab(cache, "up", "--node=desk-1=workstation")
    wait_for((cache / "lab.held").exists, "the keeper")
    assert lab(cache, "down").wait() == 0
    assert not Path(exported(up)["KUBECONFIG"]).exists()

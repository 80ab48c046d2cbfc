"""The command line that the lab builds for a pod. None is ever run."""

import sys
from pathlib import Path

import pytest

from gpu_fabric.cli import daemons
from gpu_fabric.lab import containers

ADDRESS = "127.3.4.5"


def command_of(words, root=Path("/simulated"), labels=None):
    container = {
        "image": "x",
        "command": words[:1],
        "args": words[1:],
        "env": [{"name": "VERB", "value": "bind"}],
        "volumeMounts": [{"name": "host", "mountPath": "/host"}],
    }
    spec = {"containers": [container], "volumes": [{"name": "host", "hostPath": {"path": "/"}}]}
    launch = containers.launch({"metadata": {"labels": labels or {}}, "spec": spec}, ADDRESS, root)
    return launch and launch[0]


@pytest.mark.parametrize(
    "line", ["", "bind --all", "unbind --all", "restore --all", "$(VERB) --all", "lab down", "-- agent", "fabric list"]
)
def test_no_other_command_of_ours_is_started(line):
    assert command_of(["gpu-fabric", *line.split()]) is None


@pytest.mark.parametrize(
    ("given", "port"),
    [("--listen=0.0.0.0:9400", 9400), ("--listen [::]:9400", 9400), ("--listen=a:1 --listen=b:2", 2), ("", 9465)],
)
def test_the_controller_listens_on_the_pods_loopback_address(given, port):
    assert command_of(["gpu-fabric", "controller", *given.split(), "--no-manage-kubevirt"]) == [
        *(sys.executable, "-P", "-m", "gpu_fabric.cli.lab_main", "controller"),
        *(f"--listen={ADDRESS}:{port}", "--no-manage-kubevirt"),
    ]


@pytest.mark.parametrize(
    "given",
    [
        "--host-root=/host",
        "--host-root /host --listen 0.0.0.0:9465",
        "--host-root=/ --host-root=/host --state-dir=/var/lib/gpu-fabric",
        "--host-root=/host --",
    ],
)
def test_an_agent_gets_the_simulated_tree(tmp_path, given):
    arguments = command_of(["gpu-fabric", "agent", "--node=a", *given.split()], tmp_path)[5:]
    parsed = daemons.agent.make_context("agent", arguments).params
    assert (parsed["host_root"], parsed["state_dir"], parsed["listen"]) == (tmp_path, None, (ADDRESS, 9465))


def test_an_option_without_its_value_cannot_swallow_the_tree():
    assert command_of(["gpu-fabric", "agent", "--host-root=/host", "--node"])[-2:] == [
        "--host-root=/simulated",
        "--node",
    ]


@pytest.mark.parametrize(
    ("given", "root"), [([], Path("/s")), (["--host-root=/"], Path("/s")), (["--host-root=/host"], None)]
)
def test_an_agent_without_a_simulated_tree_fails(given, root):
    assert command_of(["gpu-fabric", "agent", *given], root)[2:] == [
        "-c",
        "raise SystemExit('this pod mounts no simulated host')",
    ]


def test_a_simulated_image_imports_nothing_from_the_current_folder():
    labels = {"app.kubernetes.io/part-of": "gpu-fabric", "app.kubernetes.io/component": "driver"}
    assert command_of(["sh"], labels=labels)[1:] == ["-P", "-m", "gpu_fabric.lab.nvidia.driver_pod"]

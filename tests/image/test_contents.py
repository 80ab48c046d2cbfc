"""What the built image holds, and what its commands do there."""

import functools
import http.server
import json
import shutil
import sys
import threading
import tomllib
import zipfile

import pytest

from gpu_fabric import __version__
from gpu_fabric.lab.hardware import SimulatedHost
from tests.image.builder import BASE, IMAGE, REPOSITORY, run, run_in

pytestmark = pytest.mark.slow

LOCKED = {each["name"]: each["version"] for each in tomllib.loads((REPOSITORY / "uv.lock").read_text())["package"]}

_IMPORT_ALL_BUT_THE_LAB = """
import importlib, pkgutil, gpu_fabric
for module in pkgutil.walk_packages(gpu_fabric.__path__, "gpu_fabric."):
    if not module.name.startswith(("gpu_fabric.lab.", "gpu_fabric.node_image.aws.")):
        importlib.import_module(module.name)
"""
_HELP_OF_EVERY_COMMAND = """
import click
from gpu_fabric.cli.commands import root
def show(command, parent, name):
    context = click.Context(command, parent, name)
    print(command.get_help(context))
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        show(command.get_command(context, child), context, child)
show(root, None, "gpu-fabric")
"""


@pytest.fixture(scope="module")
def root(builder):
    return builder.root_of(IMAGE)


def test_it_adds_under_80_mb_to_its_base(builder):
    assert 0 < builder.layer_bytes(IMAGE) - builder.layer_bytes(BASE) < 80e6


def test_it_starts_as_the_controllers_user(builder):
    config = builder.describe(IMAGE)["OCIv1"]["config"]
    assert (config["User"], config["Entrypoint"], config["Cmd"]) == ("65532:65532", ["gpu-fabric"], ["--help"])
    assert "PYTHONPATH=/opt/gpu-fabric" in config["Env"]


def test_it_has_the_locked_versions_and_nothing_of_pulumi_or_the_lab(root):
    folders = (path.stem.rpartition("-") for path in root.glob("opt/gpu-fabric/*.dist-info"))
    installed = {name.replace("_", "-"): version for name, _, version in folders}
    assert {"grpcio", "lightkube", "pydantic"} <= installed.keys()
    assert installed.items() <= LOCKED.items()
    assert "kubernetes" not in installed
    assert not installed.keys() & {"boto3", "pip", "pulumi", "pulumi-kubernetes", "py-rattler", "rich", "trustme", "uv"}
    assert not (root / "opt/gpu-fabric/pulumi_gpu_fabric").exists()
    assert not (root / "source").exists()


def test_every_module_but_the_labs_imports_from_byte_code(root):
    loaded = [
        line
        for line in run_in(root, "python3", "-v", "-c", _IMPORT_ALL_BUT_THE_LAB).stderr.splitlines()
        if line.startswith("# code object from")
    ]
    assert any("gpu_fabric/agent/__pycache__/loop" in line for line in loaded)
    assert [line for line in loaded if not line.endswith(".pyc'")] == []


def test_every_command_has_its_help(root):
    assert run_in(root, "gpu-fabric", "--version").stdout.endswith(f" {__version__}\n")
    assert "controller" in run_in(root, "gpu-fabric", "--help").stdout
    assert "Usage: gpu-fabric lab up" in run_in(root, "python3", "-c", _HELP_OF_EVERY_COMMAND).stdout


@pytest.mark.parametrize("command", ["demo", "lab up", "lab up --node hgx-1=hgx-h100", "lab down"])
def test_the_labs_commands_say_what_they_lack(root, command):
    done = run_in(root, "gpu-fabric", *command.split(), check=False)
    assert done.returncode == 1
    assert done.stderr.startswith("Error: the lab needs")
    assert len(done.stderr.splitlines()) == 1


def test_the_host_commands_bind_and_restore_a_simulated_host(root):
    host = SimulatedHost.create(root / "tmp/host", "hgx-h100")
    run("chown", "-hR", "65532:65532", host.root)
    before = host.drivers()

    def command(*arguments):
        return run_in(root, "gpu-fabric", *arguments, "--host-root=/tmp/host").stdout

    assert host.layout.gpus[0].address in command("inventory")
    assert json.loads(command("doctor", "--json"))
    command("bind", "--all")
    assert {host.drivers()[gpu.address] for gpu in host.layout.gpus} == {"vfio-pci"}
    command("restore", "--all")
    assert host.drivers() == before


@pytest.mark.parametrize("command", [["render"], ["node-image", "--pool=containers"]])
def test_it_prints_what_the_whole_package_prints(root, command):
    stack = shutil.copy(REPOSITORY / "stacks/Pulumi.bottlerocket.yaml", root / "tmp")
    outside = run(sys.executable, "-m", "gpu_fabric", *command, stack).stdout
    assert run_in(root, "gpu-fabric", *command, "/tmp/Pulumi.bottlerocket.yaml").stdout == outside != ""


def test_a_mirror_whose_wheels_differ_from_the_lock_stops_the_build(builder, root, tmp_path):
    for info in root.glob("opt/gpu-fabric/*.dist-info"):
        wheel = tmp_path / info.stem.rpartition("-")[0].replace("_", "-") / f"{info.stem}-py3-none-any.whl"
        wheel.parent.mkdir()
        with zipfile.ZipFile(wheel, "w") as archive:
            for name in ("METADATA", "WHEEL", "RECORD"):
                archive.write(info / name, f"{info.name}/{name}")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        argument = f"--build-arg=INDEX_URL=http://127.0.0.1:{mirror.server_port}"
        done = builder.build(argument, tag="localhost/refused", check=False)
        mirror.shutdown()
    assert done.returncode != 0
    assert "Hash mismatch" in done.stderr

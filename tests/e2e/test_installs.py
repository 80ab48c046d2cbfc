"""The demo, from each way of installing, outside the checkout."""

import contextlib
import os
import pwd
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
import zipfile
from pathlib import Path

import pytest

from gpu_fabric.lab import programs, pulumi_cli
from gpu_fabric.lab.processes import wait_for
from tests.e2e import readme

pytestmark = pytest.mark.lab

UV = [sys.executable, "-m", "uv"]


@pytest.fixture(autouse=True)
def _programs():
    pulumi_cli.install()


@pytest.fixture
def marker():
    """An environment entry that every descendant of the command under test inherits."""
    return f"test-{uuid.uuid4()}"


def survivors(marker):
    found = []
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [environ.with_name("cmdline").read_text()] if marker.encode() in environ.read_bytes() else []
    return found


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def assert_whole_demo(done):
    up, destroyed = done.stdout.split("After pulumi up")[1].split("After pulumi destroy")
    assert up.count("vfio-pci") >= 8 + 4
    partition, gpus = re.search(r"trainer runs on hgx-1 with NVLink partition (\d+): (.*)", done.stdout).groups()
    rows = re.findall(r"(\S+) +gpu +vfio-pci +(\d+) \(active\) +default/virt-launcher-trainer-", up)
    assert rows == [(address, partition) for address in gpus.split(", ")]
    assert len(rows) == up.count("(active)") == 2
    assert "(active)" not in destroyed
    assert "vfio-pci" not in destroyed
    assert all(driver in destroyed for driver in ("nvidia-nvswitch", "snd_hda_intel", "xhci_hcd", "nvidia-gpu"))
    assert "Kubernetes 1." in done.stderr


def test_the_readmes_first_command_needs_no_root_and_no_set_up():
    first, second = readme.commands(readme.blocks("sh")[0])
    assert f"\n{second}\n" in (readme.ROOT / ".ci/run").read_text()  # which is how this test is being run
    with tempfile.TemporaryDirectory() as name:
        home, as_user = Path(name), {}
        environment = {
            key: value for key, value in os.environ.items() if not key.startswith(("MAKE", "XDG_", "VIRTUAL_ENV"))
        }
        checkout = readme.copy_checkout(home / "checkout")
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for folder in (
                "kubernetes",
                "pulumi",
                *(p.name for p in programs.cache_dir().glob("p[ru]*-*") if p.is_dir()),
            ):
                if (programs.cache_dir() / folder).exists():
                    shutil.copytree(programs.cache_dir() / folder, home / ".cache/gpu-fabric" / folder, symlinks=True)
            run("chown", "-hR", f"{nobody.pw_uid}:{nobody.pw_gid}", name)
            environment |= {"HOME": name, "PATH": "/usr/bin:/bin", "GPU_FABRIC_CACHE": ""}
        assert_whole_demo(run(*first.split(), cwd=checkout, env=environment, **as_user))


def test_the_wheel_runs_the_demo_and_leaves_no_process(tmp_path, marker):
    run(*UV, "build", "--wheel", "--out-dir", tmp_path, readme.ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"gpu_fabric/py.typed", "pulumi_gpu_fabric/py.typed", "gpu_fabric/lab/provider_source/go.mod"} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
    run(*UV, "venv", "--python", sys.executable, tmp_path / "env")
    run(*UV, "pip", "install", "--python", tmp_path / "env/bin/python", wheel)
    assert_whole_demo(run(tmp_path / "env/bin/gpu-fabric", "demo", cwd=tmp_path, env=os.environ | {"LANG": marker}))
    assert survivors(marker) == []


def test_pip_install_from_git_runs_the_demo(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "env/bin/python"]
    run(*pip, "install", "--no-compile", f"git+{readme.ROOT.as_uri()}")
    assert_whole_demo(run(tmp_path / "env/bin/gpu-fabric", "demo", cwd=tmp_path))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_demo_leaves_no_process(marker, number):
    demo = subprocess.Popen(
        [sys.executable, "-m", "gpu_fabric", "demo"],
        env=os.environ | {"LANG": marker},  # pods inherit little else
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    busy = "lab_main\0controller" if number == signal.SIGINT else "kube-scheduler"
    wait_for(lambda: any(busy in command for command in survivors(marker)), "the demo to be under way", 240)
    os.killpg(demo.pid, number)
    assert b"Traceback" not in demo.communicate()[1]
    assert demo.returncode != 0
    wait_for(lambda: not survivors(marker), "the last process to go", 30)

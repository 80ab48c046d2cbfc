from pathlib import Path

import pytest
from click.testing import CliRunner

from gpu_fabric.cli.lab import lab
from gpu_fabric.lab import faults
from gpu_fabric.pci import scan, vfio_rules
from gpu_fabric.pci.health import read_health
from tests.agent.rig import Rig, pool

GPU = "0000:1b:00.0"


def fault(host, *arguments):
    return CliRunner().invoke(lab, ["fault", "n-1", *arguments, "--host-root", str(host.root)], catch_exceptions=False)


def snapshot(host):
    return {path: path.read_bytes() for path in host.root.rglob("*") if path.is_file()}


def succeeds(host, *arguments):
    result = fault(host, *arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def test_each_fault_of_a_gpu_shows_and_is_mended(machine):
    def seen():
        health = read_health(host, GPU)
        refused = [notice.reason for notice in vfio_rules.refusals(host, scan(host), [GPU])]
        return health.present, health.reachable, health.link and health.link.width, refused

    host, _ = machine("hgx-h100")
    for name, expected in {
        "unreachable": (True, False, None, []),
        "OFF-BUS": (False, None, None, []),
        "narrow-link": (True, True, 4, []),
        "reserved-region": (True, True, 16, ["ReservedRegion"]),
        "framebuffer": (True, True, 16, ["Framebuffer"]),
    }.items():
        succeeds(host, name, "-d", "1B:00.0")
        assert seen() == expected
        assert succeeds(host, name, "-d", GPU, "--mend") == f"n-1 {GPU}: Mended.\n"
        assert seen() == (True, True, 16, [])
    port = host.layout.bridge_of(GPU)
    for name in ("fatal-error", "bridge-error", "bridge-error"):
        succeeds(host, name, "-d", GPU)
    assert read_health(host, GPU).fatal_errors == {GPU: 0, port: 3}
    assert host.read(f"sys/bus/pci/devices/{port}/aer_dev_fatal").endswith("TOTAL_ERR_FATAL 2")


def test_each_fault_of_fabric_manager():
    rig = Rig()
    try:
        host, nvidia, spec = rig.host, rig.nvidia, pool(driver={"source": "host"})
        rig.serve(spec)
        own, other = [number for number, members in nvidia.partitions().items() if len(members) == 1][:2]
        (gpu,) = nvidia.partitions()[own]
        with rig.start_vm(own), rig.start_vm(other, "tenant/other"):
            succeeds(host, "partition-lost", "-d", gpu)
            assert nvidia.active() == [other]
            succeeds(host, "partition-lost")
        assert "Start a VM" in fault(host, "partition-lost").stderr

        succeeds(host, "activation-fails", "-d", gpu)
        assert nvidia.failing() == [gpu]
        succeeds(host, "activation-fails", "-d", gpu, "--mend")
        assert nvidia.failing() == []

        succeeds(host, "fm-hang")
        assert nvidia._read().fabric_manager_hung
        succeeds(host, "fm-hang", "--mend")
        assert not nvidia._read().fabric_manager_hung

        for arguments, listed in (
            (["not-in-fabric", "-d", gpu], False),
            (["fm-crash"], False),
            (["not-in-fabric", "-d", gpu, "--mend"], True),
        ):
            succeeds(host, *arguments)
            assert nvidia.mode() is None
            assert host.run(["systemctl", "start", "nvidia-fabricmanager"]).returncode == 0
            assert (own in nvidia.listed()) == listed
    finally:
        rig.close()


@pytest.mark.parametrize(
    ("name", "arguments", "status", "words"),
    [
        ("gh200", ["melts"], 2, "'unreachable', 'off-bus'"),
        ("gh200", ["off-bus"], 2, "The GPUs of n-1 are 0009:01:00.0"),
        ("gh200", ["off-bus", "-d", "9:00:00.0"], 1, "Choose from 0009:01:00.0"),
        ("gh200", ["off-bus", "-d", "gpu0"], 2, "is not a PCI address"),
        ("gh200", ["off-bus", "-d", GPU, "-d", GPU], 2, "Give one --device-id"),
        ("gh200", ["fatal-error", "-d", "9:01:00.0", "--mend"], 2, "never lowers"),
        ("gh200", ["fm-hang", "-d", GPU], 2, "Leave out --device-id"),
        ("gh200", ["fm-crash"], 1, "Use an HGX node"),
        ("desktop", ["bridge-error", "-d", "06:00.0"], 1, "no root port"),
        ("hgx-h100", ["fm-crash"], 1, "Deploy a pool"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(machine, name, arguments, status, words):
    host, _ = machine(name)
    before = snapshot(host)
    result = fault(host, *arguments)
    assert (result.exit_code, words in result.stderr, snapshot(host)) == (status, True, before)


def test_only_a_simulated_host_is_broken(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_FABRIC_CACHE", str(tmp_path))
    for more, words in (([], "No lab is up"), (["--host-root", str(tmp_path)], "is not a simulated host")):
        result = CliRunner().invoke(lab, ["fault", "n-1", "fm-crash", *more], catch_exceptions=False)
        assert (result.exit_code, words in result.stderr) == (1, True)


def test_the_manual_lists_every_fault():
    manual = Path(__file__).parents[2].joinpath("docs/reference/commands.md").read_text()
    assert [name for name in faults.FAULTS if f"{name} " not in manual] == []

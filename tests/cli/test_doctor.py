"""What `doctor` says of each GPU, and of what the kernel will refuse a VM."""

import json

import pytest

from gpu_fabric.cli.inspection import doctor
from gpu_fabric.pci import Kind, Selection, gpu_record
from gpu_fabric.pci.gpu_record import KnownGpu
from tests.cli.test_host_commands import run
from tests.pci.rigs import DEVICES

GPU, OTHER = "0000:3d:00.0", "0000:3f:00.0"


@pytest.fixture
def host(machine):
    host, binder = machine("workstation")
    assert binder.bind(Selection()).ok
    return host


def examined(host, *arguments):
    result = run(doctor, host, "--json", *arguments)
    document = json.loads(result.stdout)
    assert result.exit_code == (0 if document["ready"] else 1)
    return document


def named(notices):
    return [(notice["address"], notice["reason"]) for notice in notices]


def states(document):
    return {device["address"]: (device["state"], device["reason"]) for device in document["devices"]}


def record(host, **fields):
    known = KnownGpu("10de:1e04", Kind.GPU, boot_id=host.boot_id(), since="2026-01-02T03:04:05Z", uuid="GPU-1")
    gpu_record.save(host.path("var/lib/gpu-fabric"), {GPU: known._replace(**fields)})


@pytest.mark.parametrize(
    ("fault", "reason", "fix"),
    [
        ("make_unreachable", "GpuUnreachable", "power-cycle"),
        ("remove_from_bus", "GpuMissing", "power-cycle"),
        ("reserve_region", "ReservedRegion", "Update the firmware"),
        ("claim_memory", "Framebuffer", "initcall_blacklist=sysfb_init"),
    ],
)
def test_a_bad_gpu_on_vfio_is_a_problem_and_its_sleeping_neighbour_is_not(host, fault, reason, fix):
    for address in (GPU, OTHER):
        host.cut_power(address)
    host.reserve_region(OTHER, "direct-relaxable")
    getattr(host, fault)(GPU)
    document = examined(host)
    assert (named(document["refusals"]), document["warnings"]) == ([(GPU, reason)], [])
    assert fix in document["refusals"][0]["message"]
    assert states(document) == {GPU: ("faulty", reason), OTHER: ("free", None)}
    assert [line for line in document["passed"] if line.endswith("on vfio.")] == [f"{OTHER} is on vfio."]
    assert named(examined(host, "-d", GPU)["refusals"]) == [(GPU, reason)]
    assert examined(host, "-d", OTHER)["ready"]


def test_what_bind_would_refuse_too_is_said_once(machine):
    host, _ = machine("workstation")
    host.reserve_region("0000:3d:00.1")
    host.set_interrupt_remapping(False)
    document = examined(host)
    assert named(document["refusals"]) == [(None, "NoInterruptRemapping"), (GPU, "ReservedRegion")]
    assert not any("can move" in line for line in document["passed"])


def test_one_reading_of_errors_or_lanes_is_only_a_warning(host):
    host.hold([GPU], pod="vms/a")
    host.count_fatal_error(host.layout.bridge_of(GPU))
    for address in (GPU, OTHER):
        host.narrow_link(address)
    document = examined(host)
    assert (document["ready"], named(document["warnings"])) == (True, [(GPU, "FatalPcieError"), (GPU, "LinkNarrowed")])
    assert f"device  {GPU}  held      link x4  in use by qemu-kvm (pid 1001, pod vms/a)\n" in run(doctor, host).stdout


def test_a_gpu_that_its_guest_has_powered_off_is_not_woken(host):
    host.cut_power(GPU)
    host.path(f"{DEVICES}/{GPU}/enable").write_text("1\n")
    assert (examined(host)["ready"], host.wakes()) == (True, [])


def test_the_agents_record_gives_what_the_host_cannot_show(host):
    record(host, state="cordoned", reason="GpuCordoned", message="ticket\x1b 7", serial="165")
    result = run(doctor, host)
    assert result.exit_code == 0
    assert (
        f"{GPU}  cordoned  GpuCordoned  since 2026-01-02T03:04:05Z  asleep  link x16  GPU-1  serial 165"
        in result.stdout
    )
    assert "cordoned: ticket  7" in result.stdout

    record(host, state="faulty", reason="ActivationFailed", message="Read the log.")
    assert named(examined(host)["refusals"]) == [(GPU, "ActivationFailed")]
    host.reboot()
    assert states(examined(host))[GPU] == ("free", None)


def test_a_gpu_that_did_not_come_back_from_a_reboot_is_missing_until_retired(host):
    record(host, state="free")
    host.remove_from_bus(GPU, lasting=True)
    host.reboot()
    assert [(each["state"], each["uuid"]) for each in examined(host)["devices"]] == [
        ("faulty", "GPU-1"),
        ("free", None),
    ]
    record(host, state=None)
    assert states(examined(host)) == {OTHER: ("free", None)}


def test_a_damaged_record_is_a_warning(host):
    host.path(f"var/lib/gpu-fabric/{gpu_record.FILE}").write_text("{")
    document = examined(host)
    assert (document["ready"], named(document["warnings"])) == (True, [(None, "RecordCorrupt")])

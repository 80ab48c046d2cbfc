"""The readings themselves. health_contract.py holds their attributes to a real kernel."""

import os
import threading

import pytest

from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware import Device, Machine
from gpu_fabric.pci import Selection, health, scan
from gpu_fabric.pci.health import Health, Link, read_health
from tests.clock import SkippingClock
from tests.pci.contract import succeeds
from tests.pci.rigs import DEVICES

GPU, PORT = "0009:01:00.0", "0009:00:00.0"


@pytest.fixture
def host(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    host.clock = SkippingClock()
    return host


def attribute(host, name, address=GPU):
    return host.path(f"{DEVICES}/{address}/{name}")


def test_a_gpu_without_power_is_sound_and_is_woken_only_on_request(host):
    host.cut_power(GPU)
    assert read_health(host, GPU, wake=False) == Health(GPU, True, None, True, {GPU: 0, PORT: 0}, None)
    assert host.wakes() == []
    assert read_health(host, GPU).reachable
    assert host.wakes() == [GPU]


def test_a_gpu_that_failed_to_wake_is_asked_though_its_power_is_cut(host):
    host.make_unreachable(GPU)
    host.cut_power(GPU)
    attribute(host, "power/runtime_status").write_text("active\n")
    assert read_health(host, GPU, wake=False).reachable is False


def test_absent_attributes_prove_nothing(host):
    attribute(host, "aer_dev_fatal").unlink()
    attribute(host, "max_link_width").unlink()
    assert read_health(host, GPU) == Health(GPU, True, True, True, {PORT: 0}, None)
    attribute(host, "config").write_bytes(b"")
    assert read_health(host, GPU).reachable is None
    attribute(host, "config").unlink()
    assert read_health(host, GPU).reachable is None
    assert not health.stays_unreachable(host, GPU)


def test_a_functions_own_count_of_fatal_errors_is_read_where_a_kernel_keeps_it(host):
    attribute(host, "aer_dev_fatal").write_text("DLP 2\nMalfTLP 2\nTOTAL_ERR_FATAL 3\n")
    assert read_health(host, GPU).fatal_errors == {GPU: 3, PORT: 0}


def test_every_bridge_on_the_way_is_read_and_the_nearest_bounds_the_link(machine):
    path = ["0000:00:01.0", "0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]
    bridges = [Device(a, "1000:c030", "060400", n, bridge=path[n - 1] if n else None) for n, a in enumerate(path[:3])]
    host, _ = machine(Machine("switched", (*bridges, Device(path[3], "10de:2330", "030200", 3, bridge=path[2]))))
    host.count_fatal_error(path[2])
    attribute(host, "max_link_width", path[2]).write_text("8\n")
    reading = read_health(host, path[3])
    assert ([reading.fatal_errors[address] for address in path], reading.link.most) == ([1, 0, 1, 0], 8)


def test_a_virtual_function_is_reachable_without_a_vendor_id(machine):
    host, _ = machine("sriov")
    assert attribute(host, "config", "0000:42:00.2").read_bytes()[:2] == b"\xff\xff"
    assert read_health(host, "0000:42:00.2").reachable


@pytest.mark.parametrize(
    ("width", "port", "link"),
    [(8, 8, Link(8, 8)), (8, 32, Link(8, 16)), (8, 63, Link(8, 16)), (0, 16, None), (63, 16, None)],
)
def test_a_link_is_held_to_the_lesser_of_its_ends(host, width, port, link):
    attribute(host, "current_link_width").write_text(f"{width}\n")
    attribute(host, "max_link_width", PORT).write_text(f"{port}\n")
    assert read_health(host, GPU).link == link


def test_a_read_that_the_kernel_holds_back_hangs_nothing(host, monkeypatch):
    def readers():
        return [thread for thread in threading.enumerate() if thread.name == "gpu-fabric-register"]

    config = attribute(host, "config")
    config.rename(sound := config.with_name("sound"))
    os.mkfifo(config)
    with monkeypatch.context() as patch:
        patch.setattr(health, "_ANSWER_SECONDS", 0.02)
        assert health.stays_unreachable(host, GPU)
    assert len(readers()) == 1
    os.close(os.open(config, os.O_WRONLY))
    sound.replace(config)
    assert read_health(host, GPU).reachable
    assert readers() == []


def test_one_bad_reading_is_not_believed(host):
    host.make_unreachable(GPU)
    host.clock.sleep = lambda seconds: host.mend(GPU)
    assert not health.stays_unreachable(host, GPU)


def test_a_reboot_ends_all_faults_but_the_lasting_ones(machine):
    host, _ = machine("hgx-h100")
    dead, gone, lost, narrow, reserved = (gpu.address for gpu in host.layout.gpus[:5])
    host.make_unreachable(dead)
    host.remove_from_bus(gone)
    host.remove_from_bus(lost, lasting=True)
    host.narrow_link(narrow)
    host.reserve_region(reserved)
    with pytest.raises(HostError, match="has left the bus"):
        host.narrow_link(gone)
    host.reboot()
    assert [address for address in (dead, gone, lost) if host.answers(address)] == [dead, gone]
    assert read_health(host, narrow).link == Link(16, 16)
    assert "direct" in host.read(f"{DEVICES}/{reserved}/iommu_group/reserved_regions")
    host.mend(lost)
    assert scan(host).functions[lost].driver == "nvidia"

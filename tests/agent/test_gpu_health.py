"""One GPU's trouble costs that GPU: what the agent reports and offers while GPUs break and mend."""

import pytest

from gpu_fabric.lab.hardware import Device, Machine
from tests.agent.reporting import GPU, OTHER, THIRD
from tests.agent.rig import BASE, DRA, pod, pool

READY = ("Ready", "Published")
CONTAINERS = {"workload": "container"}
FAULTS = {
    "GpuUnreachable": lambda host, address: host.make_unreachable(address),
    "GpuMissing": lambda host, address: host.remove_from_bus(address),
    "FatalPcieError": lambda host, address: host.count_fatal_error(host.layout.bridge_of(address)),
    "ReservedRegion": lambda host, address: host.reserve_region(address),
    "Framebuffer": lambda host, address: host.claim_memory(address),
}


@pytest.mark.parametrize(
    "reason", [pytest.param(each, marks=[pytest.mark.slow] * (each != "GpuUnreachable")) for each in FAULTS]
)
def test_a_gpu_that_goes_bad_costs_only_itself_and_comes_back(serving, reason):
    node = serving()
    node.one_pass()
    FAULTS[reason](node.host, GPU)
    assert node.seconds_until(lambda: node.offered() == 7) < 75  # and it may break 15 s before a pass
    assert (node.phase, node.out_of_service()) == (READY, {GPU: ("faulty", reason)})
    assert [(each.partition(":")[0], GPU in each) for each in node.warnings] == [(reason, True)]
    writes = node.writes
    assert (node.watch(60), node.writes) == ([READY], writes)

    node.host.mend(GPU)
    node.seconds_until(lambda: node.offered() == 8)
    assert (node.phase, node.out_of_service(), node.warnings) == (READY, {}, [])
    assert node.events_about(GPU) == [("Warning", reason), ("Normal", "GpuRecovered")]
    assert not any(event["reason"] != "Published" and GPU not in event["message"] for event in node.events)


@pytest.mark.slow
def test_three_gpus_leave_a_shared_board_under_a_vm(serving):
    node = serving(pool())
    held = node.admit("vm", {f"{BASE}-x2": 2}).addresses
    node.rig.kubelet.pre_start(pod("vm"))
    node.host.hold(held, pod="tenant/vm")
    active, (cordoned, dead, gone, *_) = (
        node.rig.nvidia.active(),
        [g.address for g in node.host.layout.gpus if g.address not in held],
    )
    writes = node.host.writes()
    node.host.make_unreachable(dead)
    node.host.remove_from_bus(gone)
    node.declare(cordons={cordoned: "fan"})
    assert node.watch(75) == [READY]
    assert node.out_of_service() == {
        cordoned: ("cordoned", "GpuCordoned"),
        dead: ("faulty", "GpuUnreachable"),
        gone: ("faulty", "GpuMissing"),
    }
    assert {(node.device(a)["state"], node.device(a)["holder"]) for a in held} == {("held", "tenant/vm")}
    assert node.offered("-x1") == 3
    assert (node.rig.nvidia.active(), node.rig.nvidia.disturbed(), node.host.writes()) == (active, [], writes)


@pytest.mark.slow
def test_a_held_gpu_keeps_its_holder_through_a_cordon_and_a_fault(serving):
    node = serving()
    (address,) = node.admit("vm", {BASE: 1}).addresses
    vm = node.host.hold([address], pod="tenant/vm")
    node.declare(cordons={address: "swap on Monday"})
    device = node.device(address)
    assert (device["state"], device["message"], device["holder"]) == ("cordoned", "swap on Monday", "tenant/vm")
    assert "waits for tenant/vm" in node.warnings[0]

    node.host.narrow_link(address)
    assert node.seconds_until(lambda: node.device(address)["state"] == "faulty") < 75
    assert (node.device(address)["reason"], node.device(address)["holder"]) == ("LinkNarrowed", "tenant/vm")
    assert ("held by tenant/vm" in node.warnings[0], node.host.unplug_requests()) == (True, [])

    vm.release()
    node.rig.kubelet.remove(pod("vm"))
    node.host.mend(address)
    node.seconds_until(lambda: node.device(address)["state"] == "cordoned" and "holder" not in node.device(address))
    assert node.offered() == 7
    node.declare(cordons={})
    assert (node.offered(), node.warnings) == (8, [])
    reasons = [reason for _, reason in node.events_about(address)]
    assert reasons == ["GpuCordoned", "LinkNarrowed", "GpuCordoned", "GpuRecovered"]


def test_a_cordon_waits_for_a_vm_outside_any_pod(serving):
    node = serving(None, "gh200")
    (gpu,) = node.host.layout.gpus
    with node.host.hold([gpu.address]):
        node.declare(cordons={gpu.address: ""})
        assert node.device(gpu.address)["holder"] == "a process outside any pod"
    node.one_pass()
    assert "holder" not in node.device(gpu.address)


def test_a_cordon_at_an_unknown_address_is_a_warning(serving):
    node = serving(pool(None, {"devices": {"ids": ["10de:2342"]}}), "gh200")
    assert node.declare(cordons={"0000:ee:00.0": "", "nonsense": ""}) == "Ready"
    assert [each.split()[1] for each in node.warnings] == ["0000:ee:00.0", "nonsense"]


@pytest.mark.slow
def test_a_gpu_is_out_of_service_with_another_of_its_iommu_group(serving):
    node = serving(None, "hgx-h100-shared-groups")
    node.declare(cordons={"0000:11:00.0": ""})
    assert (node.phase, node.offered()) == (READY, 6)
    assert node.out_of_service() == dict.fromkeys(["0000:11:00.0", "0000:12:00.0"], ("cordoned", "GpuCordoned"))
    assert "0000:11:00.0" in node.device("0000:12:00.0")["message"]


@pytest.mark.slow
def test_a_gpu_whose_power_is_cut_is_seldom_woken_and_found_in_time_if_it_does_not_wake(serving):
    node = serving()
    node.host.cut_power(GPU)
    assert (node.watch(300), node.out_of_service()) == ([READY], {})
    woken = len(node.host.wakes())
    node.seconds_until(lambda: len(node.host.wakes()) > woken)
    assert woken <= 3 * 300 / 45  # a reading takes its configuration space and its link
    node.host.make_unreachable(GPU)
    assert node.seconds_until(node.out_of_service) < 75


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "lost"),
    [
        pytest.param(pool(None), 8, id="all, with the switches left"),
        pytest.param(pool(None, {"devices": {"addresses": [GPU]}}), 1, id="the one that is named"),
        pytest.param(pool(None, {"devices": {"ids": ["10de:2330"]}}), 8, id="all of an ID"),
        pytest.param(pool(keys={"devicePlugin": {"partitions": [8]}}), 1, id="one of a layout's only partition"),
        pytest.param(pool(), 8, id="a whole shared board"),
        pytest.param(pool(None, CONTAINERS), 8, id="all of another publisher's"),
    ],
)
def test_a_node_that_could_start_no_vm_is_blocked_and_can_be_released(serving, spec, lost):
    node = serving(spec)
    gone = [gpu.address for gpu in node.host.layout.gpus[:lost]]
    for address in gone:
        node.host.remove_from_bus(address, lasting=True)
    for settle in (node.settle, node.restart, node.reboot):
        settle()
        assert node.phase == ("Blocked", "NoGpuInService"), node.status
        assert node.out_of_service() == dict.fromkeys(gone, ("faulty", "GpuMissing"))
    assert node.declare(intent="Release") == "Released", node.status


@pytest.mark.slow
def test_a_layout_serves_what_is_left_after_a_reboot_without_a_gpu(serving):
    node = serving(pool(keys={"devicePlugin": {"partitions": [4, 4]}}))
    node.host.remove_from_bus(GPU, lasting=True)
    assert (node.reboot(), node.offered("-x4")) == ("Ready", 4)


@pytest.mark.slow
def test_losing_an_unselected_gpu_does_not_take_the_switches(serving):
    others = ("1b", "43", "52", "61", "9d", "c3", "d1")
    node = serving(pool(None, {"devices": {"addresses": [f"{bus}:00.0" for bus in others]}}))
    (last,) = (gpu.address for gpu in node.host.layout.gpus if not node.device(gpu.address).get("selected"))
    writes = node.host.writes()
    node.host.remove_from_bus(last)
    assert (node.watch(30), node.warnings, node.host.writes()) == ([READY], [], writes)


@pytest.mark.slow
@pytest.mark.parametrize("reason", ["GpuUnreachable", "ReservedRegion"])
@pytest.mark.parametrize("options", [{}, {"vfio_ids": ["10de:2330"]}])
@pytest.mark.parametrize("mode", [None, "shared-nvswitch"])
def test_a_gpu_that_never_served_fails_the_node_until_it_is_cordoned(reporting, reason, options, mode):
    node = reporting(pool(mode), **options)
    FAULTS[reason](node.host, GPU)
    node.one_pass()
    assert node.phase == ("Converging", "GpuNotAnswering") or reason != "GpuUnreachable"
    node.clock.skip(58)
    node.settle()
    assert (node.phase, GPU in node.status["message"]) == (("Failed", reason), True)
    node.watch(10)
    assert (node.offered("-x1" if mode else ""), node.out_of_service()) == (7, {GPU: ("faulty", reason)})
    assert node.restart() == "Failed"
    assert (node.declare(cordons={GPU: ""}), node.out_of_service()) == ("Ready", {GPU: ("faulty", reason)})


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "shared-nvswitch"])
@pytest.mark.parametrize(
    ("reason", "fault"),
    [
        *((reason, FAULTS[reason]) for reason in ("GpuUnreachable", "GpuMissing", "ReservedRegion")),
        ("MoveFailed", lambda host, address: host.fail_probe(address, "vfio-pci")),
    ],
)
def test_a_gpu_that_is_bad_after_a_reboot_never_fails_the_node(serving, mode, reason, fault):
    node = serving(pool(mode))
    assert node.reboot(lambda: fault(node.host, GPU)) == "Ready"
    assert node.watch(70) == [READY]
    assert (node.offered("-x1" if mode else ""), node.out_of_service()) == (7, {GPU: ("faulty", reason)})
    assert node.declare(intent="Release") == "Released"


@pytest.mark.slow
def test_a_gpu_that_the_driver_cannot_place_is_left_out_of_a_new_map(serving):
    node = serving(pool())
    (node.rig.state_dir / "module-map.json").unlink()
    node.rig.nvidia.misreport_modules({GPU: 0})
    assert (node.reboot(), node.offered("-x1")) == ("Ready", 7)
    assert node.out_of_service() == {GPU: ("faulty", "NotInFabric")}


@pytest.mark.slow
def test_a_dead_gpu_that_the_pool_does_not_take_costs_nothing(reporting):
    node = reporting(pool(keys={"devices": {"addresses": [OTHER, THIRD]}}))
    node.host.make_unreachable(GPU)
    assert (node.settle(), node.offered("-x1"), node.warnings) == ("Ready", 2, [])
    assert "serial" in node.device(OTHER)


@pytest.mark.slow
def test_a_gpu_that_was_missing_at_boot_joins_the_map_under_a_vm(serving):
    node = serving(pool())
    node.host.remove_from_bus(GPU, lasting=True)
    node.reboot()
    node.host.hold(node.admit("vm", {f"{BASE}-x4": 4}).addresses, pod="tenant/vm")
    node.host.mend(GPU)
    node.rig.nvidia.mend_fabric(GPU)
    assert {phase for phase, _ in node.watch(120)} <= {"Ready", "Converging"}
    assert (node.phase, node.out_of_service(), node.offered("-x1")) == (READY, {}, 4)


@pytest.mark.slow
def test_one_card_that_backs_off_does_not_hold_up_another(serving):
    node = serving()
    node.reboot(lambda: node.host.fail_probe(GPU, "vfio-pci"))
    node.watch(700)
    node.host.write("sys/bus/pci/drivers/vfio-pci/unbind", OTHER)
    node.one_pass()
    assert (node.device(OTHER)["driver"], [*node.out_of_service()]) == ("vfio-pci", [GPU])


@pytest.mark.slow
def test_what_is_wrong_with_the_whole_host_still_fails_it(serving):
    node = serving()
    node.reboot(lambda: node.host.uninstall_module("vfio_pci"))
    assert node.phase == ("Failed", "DriverMissing")


@pytest.mark.slow
@pytest.mark.parametrize(("broken", "phase"), [([GPU], "Released"), (None, "Failed")])
def test_one_gpu_that_nvidia_will_not_take_back_does_not_block_a_release(serving, broken, phase):
    node = serving(pool(None, {"devices": {"addresses": [GPU, OTHER]}}))
    for address in broken or (GPU, OTHER):
        node.host.fail_probe(address, "nvidia")
    assert node.declare(intent="Release") == phase
    assert any(GPU in text for text in (*node.warnings, node.status.get("message", "")))


@pytest.mark.slow
def test_a_dead_gpu_does_not_block_a_release(serving):
    node = serving(pool())
    node.host.make_unreachable(GPU)
    assert node.declare(intent="Release") == "Released"
    assert (node.device(OTHER)["driver"], any(GPU in each for each in node.warnings)) == ("nvidia", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"), [("fail_activation", "ActivationFailed"), ("drop_from_fabric", "NotInFabric")]
)
def test_what_fabric_manager_finds_is_a_state_too(serving, fault, reason):
    node = serving(pool(keys={"devices": {"addresses": [GPU, THIRD]}}))
    node.declare(cordons={THIRD: ""})
    getattr(node.rig.nvidia, fault)(GPU)
    if fault == "fail_activation":
        node.admit("vm", {f"{BASE}-x1": 1})
        with pytest.raises(Exception, match="NVLINK_ERROR"):
            node.rig.kubelet.pre_start(pod("vm"))
        node.rig.kubelet.remove(pod("vm"))
    node.declare(cordons={})
    node.seconds_until(lambda: node.out_of_service() == {GPU: ("faulty", reason)}, at_most=75)
    assert (node.restart(), node.offered("-x1"), node.events_about(GPU)[-1]) == ("Ready", 1, ("Warning", reason))
    node.rig.nvidia.mend_fabric()
    node.seconds_until(lambda: node.offered("-x1") == 2)


def test_only_selected_gpus_are_offered(reporting):
    groups = {"27": 19, "28": 19, "44": 32}
    machine = Machine("three", tuple(Device(f"0000:{bus}:00.0", "10de:1db4", "030200", n) for bus, n in groups.items()))
    node = reporting(pool(None, {"devices": {"addresses": ["27:00.0", "44:00.0"]}}), machine, vfio_ids=["10de:1db4"])
    node.settle()
    assert (node.phase, node.offered()) == (("Failed", "SplitGroup"), 1)
    assert "state" not in node.device("0000:28:00.0")


@pytest.mark.slow
def test_under_another_publisher_states_are_reported_and_said_not_to_be_enforced(serving):
    node = serving(pool(None, DRA))
    for path, text in (("drivers/nvidia/unbind", OTHER), (f"devices/{OTHER}/driver_override", "vfio-pci")):
        node.host.write(f"sys/bus/pci/{path}", text)
    node.host.load_module("vfio_pci")
    node.host.hold([OTHER], pod="tenant/vm")
    node.host.make_unreachable(GPU)
    node.declare(cordons={THIRD: ""})
    assert node.watch(70) == [("Ready", "PublishedByOther")]
    assert node.out_of_service() == {GPU: ("faulty", "GpuUnreachable"), THIRD: ("cordoned", "GpuCordoned")}
    assert [each.split()[1] for each in node.warnings if "cannot withhold" in each] == [GPU, THIRD]
    assert (node.device(OTHER)["state"], node.device(OTHER)["holder"]) == ("held", "tenant/vm")

"""What a function's health and the kernel's refusals look like, on the simulated kernel and on a real one.

As in contract.py, each scenario takes a freshly reset rig, and the file does without pytest.
"""

import subprocess
from errno import EBUSY, EINVAL, ENODEV, EPERM

from gpu_fabric.pci import Selection, diagnose, scan, select, vfio_rules
from gpu_fabric.pci.health import Health, Link, read_health
from tests.pci import real_qemu
from tests.pci.contract import UNTOUCHED, no_writes, only, reasons, same, scenario, succeeds
from tests.pci.rigs import AUDIO, BRIDGED, DEVICES, GPU, GPU_PORT, VGA, RealRig, eventually

SHARED, POOR_FIRMWARE, REAL_ONLY = [], [], []
RESERVED = [AUDIO, GPU]  # in the poor firmware


def on_real_kernel(name):
    rig = RealRig()
    rig.reset()
    globals()[name](rig)


def attributes(rig, *names):
    return [rig.host.read(f"{DEVICES}/{GPU}/{name}") for name in names]


def verdicts(rig, address):
    """The kernel's, and ours."""
    inventory = scan(rig.host)
    refused = vfio_rules.refusals(rig.host, inventory, select(inventory, only(address)).addresses)
    return rig.vm_errno(address), [notice.reason for notice in refused]


@scenario(SHARED)
def a_sound_gpu_sleeps_on_vfio_and_is_not_woken(rig):
    def reading():
        health = read_health(rig.host, GPU, wake=False)
        same(set(health.fatal_errors), {GPU, GPU_PORT})
        return health.reachable, health.asleep, health.link, *attributes(rig, "power_state")

    same(reading()[:3], (True, False, Link(16, 16)))
    succeeds(rig.binder().bind(only(GPU)))
    eventually(lambda: attributes(rig, "power/runtime_status") == ["suspended"])
    same([reading(), reading()], [(True, True, Link(16, 16), "D3hot")] * 2)
    with rig.hold(GPU):
        same(reading(), (True, False, Link(16, 16), "D0"))
        rig.narrow_link(GPU)
        same(reading(), (True, False, Link(4, 16), "D0"))


@scenario(SHARED)
def a_dead_gpu_shows_only_in_what_asks_the_device(rig):
    succeeds(rig.binder().bind(only(GPU, BRIDGED)))
    rig.make_unreachable(GPU)
    same([read_health(rig.host, address).reachable for address in (GPU, BRIDGED)], [False, True])
    same(attributes(rig, "vendor", "current_link_width", "max_link_width"), ["0x10de", "63", "63"])
    same(reasons(diagnose(rig.host, rig.state_dir, only(GPU, BRIDGED)).refusals), [(GPU, "GpuUnreachable")])

    same(reasons(succeeds(rig.binder().release(Selection())).warnings), [(GPU, "GpuUnreachable")])
    same(rig.state(), UNTOUCHED | {GPU: ("vfio-pci", "vfio-pci")})
    rig.mend(GPU)
    succeeds(rig.binder().release(Selection()))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def a_gpus_fatal_error_is_counted_only_by_its_root_port(rig):
    def counts():
        own = int(rig.host.read(f"{DEVICES}/{GPU_PORT}/aer_dev_fatal").split()[-1])
        return read_health(rig.host, GPU).fatal_errors, own

    succeeds(rig.binder().bind(only(GPU)))
    for where, total, own in ((GPU, 1, 0), (GPU_PORT, 2, 1)):
        rig.count_fatal_error(where)
        eventually(lambda total=total: counts()[0][GPU_PORT] == total)
        rig.await_recovery()
        same(counts(), ({GPU: 0, GPU_PORT: total}, own))
    same(sum(read_health(rig.host, BRIDGED).fatal_errors.values()), 0)
    rig.remove_from_bus(GPU)  # the emulated link does not survive the kernel's recovery
    eventually(lambda: not read_health(rig.host, GPU).present)
    rig.mend(GPU)
    same(counts(), ({GPU: 0, GPU_PORT: 2}, 1))


@scenario(SHARED)
def a_gpu_leaves_the_bus_and_comes_back_afresh(rig):
    succeeds(rig.binder().bind(only(GPU, BRIDGED)))
    group = scan(rig.host).functions[GPU].group
    rig.remove_from_bus(GPU)
    eventually(lambda: read_health(rig.host, GPU) == Health(GPU, False, None, False, {}, None))
    eventually(lambda: not rig.host.exists(f"sys/kernel/iommu_groups/{group}"))
    assert not rig.host.exists(f"dev/vfio/{group}")
    same(reasons(succeeds(rig.binder().release(Selection())).warnings), [(GPU, "GpuMissing")])
    rig.mend(GPU)
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def a_held_gpu_that_leaves_lingers_until_its_holder_lets_go(rig):
    succeeds(rig.binder().bind(only(GPU)))
    with rig.hold(GPU, expect_unplug=True):
        rig.remove_from_bus(GPU)
        eventually(lambda: scan(rig.host).functions[GPU].driver is None)
        same(read_health(rig.host, GPU)[:3], (GPU, True, False))
        same(reasons(rig.binder(no_writes).bind(only(GPU)).refusals), [(GPU, "GpuUnreachable")])
    eventually(lambda: not read_health(rig.host, GPU).present)


@scenario(SHARED)
def kernel_and_rules_agree_on_claimed_memory(rig):
    succeeds(rig.binder().bind(only(GPU)))
    for name, reason in (("BOOTFB", "Framebuffer"), ("nvidia", "MemoryClaimed")):
        rig.claim_memory(GPU, name)
        same(verdicts(rig, GPU), (EBUSY, [reason]))
        rig.mend(GPU)
    same(verdicts(rig, GPU), (0, []))
    with rig.hold(GPU, mapping_only=True):  # vfio's own claim
        same(vfio_rules.refusals(rig.host, scan(rig.host), [GPU]), [])


@scenario(SHARED)
def kernel_and_rules_agree_on_a_group_that_is_not_viable(rig):
    succeeds(rig.binder().bind(only(VGA, BRIDGED)))
    rig.put(AUDIO, "snd_hda_intel")
    same([verdicts(rig, VGA), verdicts(rig, BRIDGED)], [(EPERM, ["GroupNotViable"]), (0, [])])


@scenario(POOR_FIRMWARE)
def kernel_and_rules_agree_on_interrupts_and_reserved_regions(rig):
    same(reasons(rig.binder(no_writes).bind(only(GPU)).refusals), [(GPU, "NoInterruptRemapping")])
    rig.modprobe("vfio_pci")
    for address in (VGA, AUDIO, GPU):
        rig.put(address, "vfio-pci")
    same(verdicts(rig, GPU), (EPERM, ["NoInterruptRemapping"]))
    rig.allow_unsafe_interrupts()
    assert "direct-relaxable" in rig.host.read(f"{DEVICES}/{GPU}/iommu_group/reserved_regions")
    same(verdicts(rig, GPU), (0, []))
    errno = EPERM if rig.host.kernel_release().startswith("6.1.") else EINVAL
    same(verdicts(rig, VGA), (errno, ["ReservedRegion"]))


@scenario(REAL_ONLY)
def kernel_and_rules_agree_on_what_only_a_real_kernel_shows(rig):
    succeeds(rig.binder().bind(only(GPU)))
    for how, reason in (("unassigned=1", "BarUnassigned"), ("power_error=5", "NotUsable")):
        rig.spoil(GPU, how)
        same(verdicts(rig, GPU), (EINVAL, [reason]))
        rig.mend(GPU)
    subprocess.run(["/busybox/rmmod", "vfio_iommu_type1"], check=True)
    try:
        same(verdicts(rig, GPU), (ENODEV, ["DriverMissing"]))
    finally:
        rig.modprobe("vfio_iommu_type1")


@scenario(REAL_ONLY)
def health_checks_do_not_reset_what_qemu_holds(rig):
    succeeds(rig.binder().bind(only(GPU)))
    with real_qemu.holding(GPU) as qemu:
        for _ in range(20):
            assert read_health(rig.host, GPU).reachable
            same(vfio_rules.refusals(rig.host, scan(rig.host), [GPU]), [])
        same(diagnose(rig.host, rig.state_dir, only(GPU)).refusals, ())
        assert not qemu.was_reset()
        rig.host.write(f"{DEVICES}/{GPU}/reset", "1")
        assert qemu.was_reset()

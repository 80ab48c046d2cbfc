"""The cases of the kernel's refusals that health_contract.py cannot put to a real kernel."""

import pytest

from gpu_fabric.pci import Selection, scan, select, usable_groups, vfio_rules
from tests.pci.contract import only, reasons, succeeds
from tests.pci.rigs import DEVICES, UNSAFE_INTERRUPTS
from tests.pci.test_binder import CARD, put

GPU, OTHER = CARD[0], "0000:3f:00.0"


def refused(host, selection=None):
    inventory = scan(host)
    return reasons(vfio_rules.refusals(host, inventory, select(inventory, selection or Selection()).addresses))


def test_a_region_of_any_function_keeps_its_card_with_the_host(machine):
    host, binder = machine("workstation")
    host.reserve_region(CARD[1])
    host.reserve_region(OTHER, "direct-relaxable")
    report = binder.bind(Selection())
    assert reasons(report.refusals) == refused(host) == [(GPU, "ReservedRegion")]
    assert {move.address[:-2] for move in report.moves} == {OTHER[:-2]}


def test_only_a_vga_function_loses_its_framebuffer_and_only_as_it_moves(machine):
    host, binder = machine("workstation")
    host.claim_memory(GPU, "efifb")
    host.claim_memory(OTHER, "nvidia")
    assert refused(host) == []
    succeeds(binder.bind(Selection()))
    assert refused(host) == [(GPU, "Framebuffer"), (OTHER, "MemoryClaimed")]


def test_claims_that_are_in_no_vms_way(machine):
    host, binder = machine("workstation")
    succeeds(binder.bind(Selection()))
    names = ["Video ROM", "vfio-pci", "nvgrace_gpu_vfio_pci", "0000:3d:00.4"]
    # As a user other than root sees it. The framebuffer is the BMC's.
    lines = ["0-0 : PCI Bus 0000:3d", *(f"  0-0 : {GPU}\n    0-0 : {name}" for name in names)]
    put(host, "proc/iomem", "\n".join([*lines, "0-0 : 0000:04:00.0", "  0-0 : BOOTFB"]))
    assert refused(host) == []


def test_a_bar_without_an_address_counts_and_a_rom_without_one_does_not(machine):
    host, _ = machine("workstation")
    assigned, unassigned = "0x90000000 0x90ffffff 0x0000000000040200\n", "0x0 0xffffff 0x000000002014220c\n"
    put(host, f"{DEVICES}/{GPU}/resource", assigned + unassigned)
    put(host, f"{DEVICES}/{OTHER}/resource", assigned * 6 + unassigned)
    assert refused(host) == [(GPU, "BarUnassigned")]


@pytest.mark.parametrize(
    ("path", "text", "allowed"),
    [
        ("etc/modprobe.d/a.conf", "options vfio_iommu_type1 allow_unsafe_interrupts=1\r\n", True),
        ("etc/modprobe.d/a.conf", "# options vfio_iommu_type1 allow_unsafe_interrupts=1\n", False),
        ("etc/modprobe.d/a.conf", "options vfio_iommu_type1 allow_unsafe_interrupts=0\n", False),
        ("etc/modprobe.d/a.conf.off", "options vfio_iommu_type1 allow_unsafe_interrupts=1\n", False),
        ("proc/cmdline", "ro vfio_iommu_type1.allow_unsafe_interrupts=Y quiet", True),
    ],
)
def test_unsafe_interrupts_count_before_their_module_is_loaded(machine, path, text, allowed):
    host, _ = machine("workstation")
    host.set_interrupt_remapping(False)
    put(host, path, text)
    both = [(GPU, "NoInterruptRemapping"), (OTHER, "NoInterruptRemapping")]
    assert refused(host) == ([] if allowed else both)
    put(host, UNSAFE_INTERRUPTS, "N\n")
    assert refused(host) == both


def test_a_no_iommu_group_is_refused(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    put(host, "sys/kernel/iommu_groups/19/name", "vfio-noiommu\n")
    (notice,) = vfio_rules.refusals(host, scan(host), ["0009:01:00.0"])
    assert (notice.reason, "no-IOMMU mode" in notice.message) == ("NoIommu", True)


def test_vfs_that_are_enabled_after_the_move(machine):
    host, binder = machine("sriov")
    succeeds(binder.bind(only("82:00.0")))
    host.path(f"{DEVICES}/0000:82:00.0/virtfn0").symlink_to("../0000:82:00.2")
    assert refused(host, only("82:00.0")) == [("0000:82:00.0", "VfsEnabled")]


def test_every_gpu_of_a_group_is_named(machine):
    host, _ = machine("hgx-h100-shared-groups")
    host.claim_memory("0000:12:00.0")
    assert refused(host) == [("0000:11:00.0", "Framebuffer"), ("0000:12:00.0", "Framebuffer")]


def test_a_group_with_a_gpu_that_is_not_selected_is_not_for_a_vm(machine):
    host, _ = machine("hgx-h100-shared-groups", vfio_ids=["10de:2330"])
    half, whole = "0000:11:00.0", "0000:41:00.0"
    assert refused(host, only(half, whole)) == [(half, "SplitGroup")]
    groups = usable_groups(host, scan(host), [half, whole], exclusive=True)
    assert [function.address for group in groups for function in group.functions] == [whole]

"""What the simulated kernel and a real one must both do, alone and under the binder.

Each scenario takes a freshly reset rig. The emulated host imports this file, so it does without pytest.
"""

import contextlib
import json
import subprocess
from errno import EBUSY, EINVAL, EIO, ENODEV, ENOENT, EPERM

from gpu_fabric.host import BlockedError
from gpu_fabric.pci import Selection, diagnose, holders, scan, usable_groups
from tests.pci.rigs import (
    AT_BOOT,
    AUDIO,
    BRIDGED,
    DEVICES,
    DRIVERS,
    GPU,
    GRACE,
    POD_UID,
    QUAD,
    ROOT_PORT,
    SWITCH,
    VGA,
    RealRig,
    eventually,
)

SHARED, WITHOUT_IOMMU, REAL_ONLY = [], [], []
UNTOUCHED = {address: (driver, "(null)") for address, driver in AT_BOOT.items()}
EVERYTHING = Selection(nvswitches=True)


def scenario(suite):
    return lambda function: suite.append(function.__name__) or function


def on_real_kernel(name):
    rig = RealRig()
    rig.reset()
    globals()[name](rig)


def same(found, expected):
    assert found == expected, f"\n   found {found!r}\nexpected {expected!r}"


def only(*addresses):
    return Selection(addresses=addresses)


def reasons(notices):
    return [(notice.address, notice.reason) for notice in notices]


def succeeds(report):
    same(report.refusals, ())
    return report


def no_writes(path, text, write):
    raise AssertionError(f"wrote {text!r} to {path}")


@scenario(SHARED)
def kernel_stores_and_clears_overrides(rig):
    path = f"{DEVICES}/{GPU}/driver_override"
    for text, shown in [("vfio-pci", "vfio-pci"), ("", "vfio-pci"), ("nonesuch\n", "nonesuch"), ("\n", "(null)")]:
        same((rig.write(path, text), rig.override(GPU), rig.driver(GPU)), (0, shown, "nvidia"))
    rig.put(GPU, None)
    rig.write(path, "(null)")
    same(rig.write(f"{DRIVERS}/nvidia/bind", GPU), ENODEV)
    rig.write(path, "\n")
    same(rig.write(f"{DRIVERS}/nvidia/bind", GPU), 0)


@scenario(SHARED)
def kernel_refuses_wrong_binds(rig):
    same(rig.write(f"{DRIVERS}/nvidia/bind", GPU), EBUSY)
    same(rig.write(f"{DRIVERS}/xhci_hcd/unbind", GPU), ENODEV)
    same(rig.write(f"{DRIVERS}/vfio-pci/bind", GPU), ENOENT)
    same(rig.write("sys/bus/pci/drivers_probe", "0000:77:00.0"), ENODEV)
    rig.modprobe("vfio_pci")
    rig.put(GPU, None)
    same(rig.write(f"{DRIVERS}/nvidia/unbind", GPU), ENODEV)
    same(rig.write(f"{DRIVERS}/nvidia/bind", GPU[5:]), ENODEV)
    same(rig.write(f"{DRIVERS}/vfio-pci/bind", GPU), ENODEV)
    rig.write(f"{DEVICES}/{GPU}/driver_override", "vfio_pci")
    same([rig.write(f"{DRIVERS}/{driver}/bind", GPU) for driver in ("vfio-pci", "nvidia")], [ENODEV, ENODEV])
    rig.put(SWITCH, "nvidia")  # an override forces any match
    same(rig.driver(SWITCH), "nvidia")


@scenario(SHARED)
def kernel_reports_a_failed_probe_only_through_bind(rig):
    rig.put(GPU, None)
    rig.fail_nvidia_probe(GPU)
    same(rig.write(f"{DRIVERS}/nvidia/bind", GPU), EIO)
    same((rig.write("sys/bus/pci/drivers_probe", GPU), rig.driver(GPU)), (0, None))


@scenario(SHARED)
def kernel_gives_waiting_functions_to_a_module_as_it_loads(rig):
    rig.put(GPU, None)
    for address in (GPU, BRIDGED):
        rig.write(f"{DEVICES}/{address}/driver_override", "vfio-pci")
    rig.modprobe("vfio_pci")
    same((rig.driver(GPU), rig.driver(BRIDGED)), ("vfio-pci", "nvidia"))


@scenario(SHARED)
def kernel_and_usable_groups_agree_on_viability(rig):
    def verdicts():
        return rig.vm_errno(VGA), len(usable_groups(rig.host, scan(rig.host), [VGA]))

    rig.modprobe("vfio_pci")
    rig.modprobe("pci_stub")
    rig.put(VGA, "vfio-pci")
    same(verdicts(), (EPERM, 0))
    for harmless in ("pci-stub", "vfio-pci", None):
        rig.put(AUDIO, harmless)
        same(verdicts(), (0, 1))
    with rig.hold(VGA):
        same(rig.write(f"{DRIVERS}/snd_hda_intel/bind", AUDIO), EBUSY)
        same(rig.vm_errno(VGA), EBUSY)
        same([rig.host.read(f"{DEVICES}/{VGA}/{name}") for name in ("enable", "power/runtime_status")], ["1", "active"])
    same(rig.host.read(f"{DEVICES}/{VGA}/enable"), "0")
    group = scan(rig.host).functions[VGA].group
    rig.put(VGA, None)
    assert not rig.host.exists(f"dev/vfio/{group}")


@scenario(SHARED)
def scan_tells_cards_and_groups(rig):
    inventory = scan(rig.host)
    same([card.address for card in inventory.cards], [QUAD[0], VGA, GPU, BRIDGED, SWITCH, GRACE])
    same([function.kind for function in inventory.card_of(QUAD[2]).functions], ["gpu", "audio", "usb", "ucsi"])
    same([function.address for function in inventory.group_of(QUAD[0])], QUAD)
    same([(f.address, f.driver) for f in inventory.group_of(BRIDGED)], [(ROOT_PORT, "pcieport"), (BRIDGED, "nvidia")])
    same([(f.address, f.id, f.class_code) for f in inventory.nvswitches], [(SWITCH, "10de:22a3", "068000")])


@scenario(SHARED)
def four_function_card_there_and_back(rig):
    report = succeeds(rig.binder().bind(only(QUAD[0])))
    same([(m.address, m.from_driver, m.to_driver) for m in report.moves], [(a, AT_BOOT[a], "vfio-pci") for a in QUAD])
    same(rig.drivers(), AT_BOOT | dict.fromkeys(QUAD, "vfio-pci"))
    same([rig.vm_errno(address) for address in QUAD], [0] * 4)
    succeeds(rig.binder().restore(only(QUAD[0])))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def whole_host_there_and_back(rig):
    rehearsal = rig.binder(no_writes).converge(EVERYTHING, dry_run=True)
    assert not rig.state_dir.exists()
    assert not rig.host.exists(f"{DRIVERS}/vfio-pci")
    same(succeeds(rig.binder().converge(EVERYTHING)), rehearsal)
    same(rig.drivers(), dict.fromkeys(AT_BOOT, "vfio-pci") | {GRACE: "nvgrace_gpu_vfio_pci"})
    same(rig.driver(ROOT_PORT), "pcieport")
    same({address: rig.vm_errno(address) for address in AT_BOOT}, dict.fromkeys(AT_BOOT, 0))
    groups = usable_groups(rig.host, scan(rig.host), AT_BOOT)
    same(sorted(function.address for group in groups for function in group.functions), sorted(AT_BOOT))
    same(succeeds(rig.binder(no_writes).converge(EVERYTHING)).moves, ())
    succeeds(rig.binder().converge(None))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def audio_pinned_by_ids_there_and_back_ten_times(rig):
    rig.boot_with_ids("10de:1aef")
    pinned = UNTOUCHED | {AUDIO: ("vfio-pci", "(null)")}
    same(rig.state(), pinned)

    def spare_the_audio(path, text, write):
        assert AUDIO not in path + text
        write()

    for _ in range(10):
        succeeds(rig.binder(spare_the_audio).bind(only(VGA)))
        same(rig.vm_errno(VGA), 0)
        same(reasons(succeeds(rig.binder(spare_the_audio).restore(only(VGA))).warnings), [(AUDIO, "AudioOnVfio")])
        same(rig.state(), pinned)


@scenario(SHARED)
def failing_probe_undoes_its_card_and_no_other(rig):
    succeeds(rig.binder().bind(only(QUAD[0], GPU)))
    bound = rig.state()
    rig.fail_nvidia_probe(QUAD[0])
    report = rig.binder().restore(only(QUAD[0], GPU))
    same(reasons(report.refusals), [(QUAD[0], "MoveFailed")])
    assert "EIO" in report.refusals[0].message
    same(rig.state(), bound | {GPU: UNTOUCHED[GPU]})
    same(rig.vm_errno(QUAD[0]), 0)
    rig.fail_nvidia_probe(None)
    succeeds(rig.binder().restore(only(QUAD[0])))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def gpu_held_on_nvidia_is_refused_while_the_others_move(rig):
    with rig.hold(GPU, "trainer", pod="ml/train-0") as pid, rig.hold(VGA, "Xorg", mapping_only=True):
        report = rig.binder().bind(EVERYTHING)
        same(reasons(report.waits), [(VGA, "InUse"), (GPU, "InUse")])
        assert "Xorg" in report.waits[0].message
        assert f"trainer (pid {pid}, pod ml/train-0)" in report.waits[1].message
        same({move.address for move in report.moves}, set(AT_BOOT) - {GPU, VGA, AUDIO})
        same([rig.state()[a] for a in (GPU, VGA, AUDIO)], [UNTOUCHED[a] for a in (GPU, VGA, AUDIO)])
        (holder,) = holders(rig.host, scan(rig.host), [GPU])
        same((holder.through, holder.pod_uid), ("nvidia", POD_UID))


@scenario(SHARED)
def gpu_held_on_vfio_is_refused_while_the_others_move(rig):
    succeeds(rig.binder().bind(EVERYTHING))
    with rig.hold(QUAD[2], pod="vms/virt-launcher-a") as pid, rig.hold(GPU, "mapper", mapping_only=True):
        report = rig.binder().restore(EVERYTHING)
        same(reasons(report.waits), [(QUAD[0], "InUse"), (GPU, "InUse")])
        assert f"vfio in qemu-kvm (pid {pid}, pod vms/virt-launcher-a)." in report.waits[0].message
        assert "vfio in mapper" in report.waits[1].message
        same(rig.drivers(), AT_BOOT | dict.fromkeys([*QUAD, GPU], "vfio-pci"))
        same(reasons(rig.binder(no_writes).unbind(only(QUAD[1])).refusals), [(QUAD[0], "InUse")])
    succeeds(rig.binder().restore(EVERYTHING))
    same(rig.state(), UNTOUCHED)


def _holder_appears_before(rig, stack, trigger, address, **options):
    def hook(path, text, write):
        if trigger(path, text) and not started:
            started.append(stack.enter_context(rig.hold(address, **options)))
        write()

    started = []
    return hook


def _stays_stuck_and_untouched(rig, card, action):
    def spare_it(path, text, write):
        assert card[0] not in path + text
        write()

    assert rig.binder().scan().functions[card[0]].stuck
    same(reasons(action(rig.binder(spare_it, blocked=card[0])).refusals), [(card[0], "Stuck")])
    same(reasons(diagnose(rig.host, rig.state_dir, only(card[0])).refusals), [(card[0], "Stuck")])


@scenario(SHARED)
def holder_that_appears_on_nvidia_after_the_check(rig):
    wanted = only(QUAD[0], GPU)
    with contextlib.ExitStack() as stack:
        hook = _holder_appears_before(rig, stack, lambda path, text: text == QUAD[0], QUAD[0])
        report = rig.binder(hook, blocked=QUAD[0]).bind(wanted)
        same(reasons(report.refusals), [(QUAD[0], "Stuck")])
        same([move.address for move in report.moves], [GPU])
        same([(rig.driver(a), rig.override(a)) for a in QUAD[1:]], [UNTOUCHED[a] for a in QUAD[1:]])
        _stays_stuck_and_untouched(rig, QUAD, lambda binder: binder.bind(only(QUAD[0], BRIDGED)))
        same(rig.driver(BRIDGED), "vfio-pci")
    eventually(lambda: not rig.binder().scan().functions[QUAD[0]].stuck)
    succeeds(rig.binder().bind(wanted))
    same(rig.vm_errno(QUAD[0]), 0)
    succeeds(rig.binder().converge(None))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def vm_that_starts_after_the_check_is_not_disturbed(rig):
    succeeds(rig.binder().bind(only(VGA)))
    bound = rig.state()
    with contextlib.ExitStack() as stack:
        hook = _holder_appears_before(rig, stack, lambda path, text: path.endswith("override"), VGA)
        same(reasons(rig.binder(hook).restore(only(VGA)).waits), [(VGA, "InUse")])
        same(rig.state(), bound)


@scenario(SHARED)
def vm_that_starts_at_the_very_write(rig):
    succeeds(rig.binder().bind(only(VGA, GPU)))
    with contextlib.ExitStack() as stack:
        hook = _holder_appears_before(rig, stack, lambda path, text: text == VGA, VGA, expect_unplug=True)
        same(reasons(rig.binder(hook, blocked=VGA).restore(only(VGA, GPU)).refusals), [(VGA, "Stuck")])
        same((rig.driver(AUDIO), rig.driver(GPU)), ("vfio-pci", "nvidia"))
        _stays_stuck_and_untouched(rig, [VGA], lambda binder: binder.converge(None))
    eventually(lambda: not rig.binder().scan().functions[VGA].stuck)
    succeeds(rig.binder().converge(None))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def function_stuck_by_another_tool_hangs_nothing(rig):
    with rig.hold(VGA):
        marker = rig.state_dir.parent / "other-tool"
        marker.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(BlockedError):
            rig.host.write_in_child(f"{DRIVERS}/nvidia/unbind", VGA, marker=marker, timeout=1)
        rig.host.stop_worker()
        assert rig.host.is_blocked(marker)
        eventually(lambda: rig.binder().scan().functions[VGA].driver is None)
        same(reasons(rig.binder(blocked=VGA).bind(only(VGA, BRIDGED)).refusals), [(VGA, "Stuck")])
        same((rig.driver(AUDIO), rig.driver(BRIDGED)), ("snd_hda_intel", "vfio-pci"))
    eventually(lambda: not rig.binder().scan().functions[VGA].stuck and not rig.host.is_blocked(marker))
    succeeds(rig.binder().bind(only(VGA)))
    same(rig.vm_errno(VGA), 0)


@scenario(SHARED)
def kill_after_every_write_on_the_way_there(rig):
    count = 1
    while rig.killed_after(count, lambda binder: binder.bind(only(VGA))):
        if count % 2:
            succeeds(rig.binder().bind(only(VGA)))
            same(rig.vm_errno(VGA), 0)
        succeeds(rig.binder().restore(only(VGA)))
        same(rig.state(), UNTOUCHED)
        count += 1
    same(count, 7)


@scenario(SHARED)
def kill_after_every_write_on_the_way_back(rig):
    succeeds(rig.binder().bind(only(VGA)))
    bound, count = rig.state(), 1
    while rig.killed_after(count, lambda binder: binder.restore(only(VGA))):
        # A run about another card ends the move too.
        same(reasons(succeeds(rig.binder().restore(only(GPU))).warnings), [(VGA, "Recovered")])
        same(rig.state(), bound if count < 6 else UNTOUCHED)
        succeeds(rig.binder().bind(only(VGA)))
        count += 1
    same((count, rig.state()), (9, UNTOUCHED))


@scenario(SHARED)
def unbind_takes_one_function_and_restore_undoes_it(rig):
    succeeds(rig.binder().unbind(only(QUAD[0], AUDIO)))
    same(rig.drivers(), AT_BOOT | {QUAD[0]: None, AUDIO: None})
    succeeds(rig.binder().restore(Selection()))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def restore_without_a_journal_leaves_siblings_alone(rig):
    rig.modprobe("vfio_pci")
    rig.put(VGA, "vfio-pci")
    rig.put(AUDIO, "vfio-pci")
    same(reasons(succeeds(rig.binder().restore(only(VGA))).warnings), [(AUDIO, "AudioOnVfio")])
    same(rig.state(), UNTOUCHED | {AUDIO: ("vfio-pci", "vfio-pci")})


@scenario(SHARED)
def restore_loads_a_host_driver_that_was_unloaded(rig):
    succeeds(rig.binder().bind(only(GPU)))
    rig.unload_nvidia()
    succeeds(rig.binder().restore(only(GPU)))
    same(rig.state(), UNTOUCHED)


@scenario(SHARED)
def nvswitch_stays_with_a_running_fabric_manager(rig):
    with rig.hold(GPU, "nv-fabricmanager"):
        same(reasons(rig.binder(no_writes).bind(only(SWITCH)).refusals), [(SWITCH, "FabricManagerActive")])


@scenario(WITHOUT_IOMMU)
def kernel_without_iommu_rejects_vfio(rig):
    rig.modprobe("vfio_pci")
    rig.put(GPU, None)
    rig.write(f"{DEVICES}/{GPU}/driver_override", "vfio-pci")
    same((rig.write(f"{DRIVERS}/vfio-pci/bind", GPU), rig.write("sys/bus/pci/drivers_probe", GPU)), (EINVAL, 0))
    same((rig.driver(GPU), rig.host.names("sys/kernel/iommu_groups")), (None, []))


@scenario(WITHOUT_IOMMU)
def no_iommu_is_refused_before_any_write(rig):
    report = rig.binder(no_writes).bind(Selection())
    same(reasons(report.failures), [(address, "NoIommu") for address in (QUAD[0], VGA, GPU, BRIDGED, GRACE)])
    same(rig.state(), UNTOUCHED)
    assert not rig.host.exists(f"{DRIVERS}/vfio-pci")
    (problem,) = diagnose(rig.host, rig.state_dir, Selection()).refusals
    assert "intel_iommu=off" in problem.message


@scenario(REAL_ONLY)
def command_killed_inside_a_slow_unbind(rig):
    rig.knob("remove_ms", 3000)
    with subprocess.Popen(["gpu-fabric", "bind", "--all"]) as command:
        eventually(lambda: rig.driver(QUAD[0]) is None, seconds=120)
        command.kill()
    rig.knob("remove_ms", 0)
    assert rig.binder().scan().functions[QUAD[0]].stuck
    done = subprocess.run(["gpu-fabric", "restore", "--all", "--json"], capture_output=True, text=True)
    same((done.returncode, json.loads(done.stdout)["refusals"]), (0, []))
    same(rig.state(), UNTOUCHED)


@scenario(REAL_ONLY)
def cards_wait_for_their_driver_side_by_side(rig):
    rig.knob("remove_ms", 3000)
    gpus, overlapped = [QUAD[0], VGA, GPU, BRIDGED, GRACE], []

    def watch(path, text, write):
        write()
        if path.endswith("nvidia/unbind"):
            overlapped.append(all(rig.driver(gpu) != "nvidia" for gpu in gpus))

    succeeds(rig.binder(watch).bind(Selection()))
    same(overlapped, [True] * 5)


@scenario(REAL_ONLY)
def full_disk_changes_nothing(rig):
    rig.state_dir.mkdir(parents=True)
    subprocess.run(["/busybox/mount", "-t", "tmpfs", "-o", "size=4k", "none", rig.state_dir], check=True)
    try:
        (rig.state_dir / "filler").write_bytes(bytes(4096))
        (refusal,) = rig.binder(no_writes).bind(Selection()).refusals
        same(refusal.reason, "JournalUnwritable")
        assert "No space left on device" in refusal.message
        assert not rig.host.exists(f"{DRIVERS}/vfio-pci")
    finally:
        subprocess.run(["/busybox/umount", rig.state_dir], check=True)


@scenario(REAL_ONLY)
def vm_in_another_pid_namespace_is_still_seen(rig):
    class Blind(type(rig.host)):
        def names(self, relative):
            return [] if relative == "proc" else super().names(relative)

    succeeds(rig.binder().bind(only(GPU)))
    rig.host = Blind("/")
    with rig.hold(GPU):
        (refusal,) = rig.binder(no_writes).restore(only(GPU)).waits
    assert "not visible" in refusal.message

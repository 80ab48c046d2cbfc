import threading
from dataclasses import replace

import pytest

from gpu_fabric.lab.hardware import MACHINES, Device, Machine
from gpu_fabric.lab.hardware.kernel import WouldBlockError
from gpu_fabric.pci import Binder, Selection, scan, select, usable_groups
from tests.pci.contract import only, reasons, succeeds
from tests.pci.rigs import DEVICES, DRIVERS, intercept

H100, OTHER_H100 = "0000:1b:00.0", "0000:43:00.0"
CARD = [f"0000:3d:00.{n}" for n in range(4)]


def put(host, relative, text):
    host.path(relative).parent.mkdir(parents=True, exist_ok=True)
    host.path(relative).write_text(text)


@pytest.mark.parametrize(
    ("name", "gpus", "switches", "groups"),
    [
        ("hgx-a100", 8, 6, 14),
        ("hgx-h100", 8, 4, 12),
        ("hgx-h100-shared-groups", 8, 4, 10),
        ("hgx-h200", 8, 4, 9),
        ("hgx-b200", 8, 4, 12),
        ("gh200", 1, 0, 1),
        ("workstation", 2, 0, 2),
    ],
)
def test_machines_go_there_and_back(machine, name, gpus, switches, groups):
    host, binder = machine(name)
    before, everything = host.drivers(), Selection(nvswitches=True)
    selected = select(binder.scan(), everything)
    assert (len(selected.gpus), len(selected.nvswitches)) == (gpus, switches)
    assert {move.address for move in succeeds(binder.converge(everything)).moves} == set(selected.addresses)
    assert len(usable_groups(host, binder.scan(), selected.addresses)) == groups

    writes, journal = host.writes(), host.path("var/lib/gpu-fabric/journal.json").stat()
    succeeds(binder.converge(everything))
    assert (host.writes(), host.path("var/lib/gpu-fabric/journal.json").stat().st_ino) == (writes, journal.st_ino)

    succeeds(binder.restore(Selection()))
    assert (host.drivers(), binder.held()) == (before, [])


@pytest.mark.parametrize(
    ("name", "selection", "refused", "words"),
    [
        ("desktop", only("06:00.0"), [("0000:06:00.0", "ForeignDevice")] * 3, "0000:02:00.0 (1022:43d5), on xhci_hcd"),
        ("desktop", only("07:00.0"), [("0000:07:00.0", "BootDisplay")], "--allow-boot-display"),
        ("hgx-h100-shared-groups", only("11:00.0"), [("0000:11:00.0", "SplitGroup")], "0000:12:00.0"),
        ("sriov", only("42:00.0"), [("0000:42:00.0", "VfsEnabled")], "sriov_numvfs"),
        ("sriov", only("42:00.2"), [("0000:42:00.2", "NotAGpu")], "virtual function"),
        ("hgx-b200", only("18:00.0"), [("0000:18:00.0", "NotAGpu")], "15b3:1021"),
        ("gh200", only("77:00.0"), [("0000:77:00.0", "NoSuchDevice")], "0009:01:00.0"),
        ("hgx-h100", Selection(ids=["10de:20b2"], nvswitches=True), [(None, "NoMatch")], "10de:2330"),
    ],
)
def test_refusals_come_before_any_change(machine, name, selection, refused, words):
    host, binder = machine(name)
    report = binder.bind(selection)
    assert reasons(report.failures) == refused
    assert words in report.refusals[0].message
    assert (host.writes(), host.is_loaded("vfio_pci")) == ([], False)
    assert binder.bind(selection, dry_run=True) == report


def test_one_refused_card_does_not_stop_the_others(machine):
    _, binder = machine("desktop")
    report = binder.bind(Selection(allow_boot_display=True))
    assert {notice.address for notice in report.refusals} == {"0000:06:00.0"}
    assert [move.address for move in report.moves] == [f"0000:07:00.{n}" for n in range(4)]


def test_foreign_devices_move_only_when_named_and_return_with_the_card(machine):
    host, binder = machine("desktop")
    before = host.drivers()
    report = succeeds(binder.bind(only("06:00.0", "02:00.0", "02:00.1", "05:00.0")))
    assert len(report.moves) == 5
    assert host.drivers()["0000:02:00.2"] == "pcieport"
    succeeds(binder.restore(only("06:00.0")))
    assert host.drivers() == before


def test_a_driverless_foreign_device_is_left_alone_with_a_warning(machine):
    devices = (Device("0000:01:00.0", "10de:2330", "030200", 1), Device("0000:02:00.0", "1234:5678", "ff0000", 1))
    host, binder = machine(Machine("odd", devices))
    assert reasons(succeeds(binder.bind(Selection())).warnings) == [("0000:01:00.0", "SharedGroup")]
    assert host.drivers() == {"0000:01:00.0": "vfio-pci", "0000:02:00.0": None}


def test_half_a_group_is_not_given_back(machine):
    host, binder = machine("hgx-h100-shared-groups")
    succeeds(binder.bind(only("11:00.0", "12:00.0")))
    writes = host.writes()
    assert reasons(binder.restore(only("11:00.0")).refusals) == [("0000:11:00.0", "SplitGroup")]
    assert {notice.reason for notice in binder.converge(only("11:00.0")).refusals} == {"SplitGroup"}
    assert host.writes() == writes


def test_a_framebuffer_that_vfio_would_not_evict(machine):
    host, binder = machine("hgx-h100")
    iomem = f"90000000-9fffffff : PCI Bus 0000:1b\n  90000000-97ffffff : {H100}\n    90000000-902fffff : BOOTFB\n"
    put(host, "proc/iomem", iomem + f"  98000000-9fffffff : {OTHER_H100}\n")
    assert reasons(binder.bind(Selection()).refusals) == [(H100, "Framebuffer")]


def test_kernel_mode_setting_and_display_servers_hold_a_gpu(machine):
    host, binder = machine("workstation")
    put(host, f"{DEVICES}/{CARD[0]}/drm/card1/dev", "226:1\n")
    put(host, "proc/77/comm", "gnome-shell\n")
    put(host, "proc/77/maps", "7f00-7f10 rw-s 00000000 00:05 9      /dev/dri/card1\n")
    assert "gnome-shell (pid 77)" in binder.bind(only(CARD[0])).waits[0].message
    put(host, "sys/module/nvidia_drm/parameters/modeset", "Y\n")
    assert reasons(binder.bind(only(CARD[0])).refusals) == [(CARD[0], "InUse")]


@pytest.mark.parametrize(
    ("version", "hangs"),
    [("570.211.01", True), ("580.94.06", False), ("580.95.05", True), ("580.105.08", False), ("580.142", False)],
)
def test_modeset_is_refused_where_the_driver_would_hang(machine, version, hangs):
    host, binder = machine("workstation")
    put(host, f"{DEVICES}/{CARD[0]}/drm/card1/dev", "226:1\n")
    put(host, "sys/module/nvidia_drm/parameters/modeset", "Y\n")
    put(host, "sys/module/nvidia/version", f"{version}\n")
    assert reasons(binder.bind(only(CARD[0])).refusals) == [(CARD[0], "KernelModeset")] * hangs
    assert host.drivers()[CARD[0]] == ("nvidia" if hangs else "vfio-pci")
    if hangs:
        with pytest.raises(WouldBlockError):
            host.write(f"{DRIVERS}/nvidia/unbind", CARD[0])


def test_a_bridge_that_marks_two_of_its_functions_has_four_switches(machine):
    board, unmarked = MACHINES["hgx-b200"], ("0000:05:00.2", "0000:05:00.3")
    devices = tuple(replace(each, vpd="CX7") if each.address in unmarked else each for each in board.devices)
    host, _ = machine(replace(board, devices=devices))
    assert [switch.address for switch in scan(host).nvswitches] == [f"0000:05:00.{n}" for n in range(4)]


def test_a_gpu_goes_back_to_nova_whose_module_has_another_name(machine):
    host, binder = machine("gh200", nvidia_driver=False)
    host.load_module("nova_core")
    (move,) = succeeds(binder.bind(Selection())).moves
    host.unload_module("nova_core")
    succeeds(binder.restore(Selection()))
    assert host.drivers()[move.address] == "NovaCore"


def test_the_persistence_daemon_lets_go_of_just_that_gpu_and_takes_it_back(machine):
    def persistent():
        return sorted(address for _, held in host.processes().values() for address in held)

    host, binder = machine("hgx-h100")
    host.hold([H100, OTHER_H100], "nvidia-persistenced")
    assert succeeds(binder.bind(only(H100), dry_run=True)).moves
    with host.hold([H100], "python3"):
        assert "nvidia-persistenced" not in binder.bind(only(H100)).waits[0].message
    assert persistent() == [H100, OTHER_H100]
    succeeds(binder.bind(only(H100)))
    assert persistent() == [OTHER_H100]
    succeeds(binder.restore(only(H100)))
    assert persistent() == [H100, OTHER_H100]


def test_a_persistence_daemon_that_cannot_be_asked(machine, monkeypatch):
    host, binder = machine("hgx-h100")
    host.load_module("vfio_pci")
    host.hold([H100], "nvidia-persistenced")
    run = host.run
    monkeypatch.setattr(host, "run", lambda argv, **options: run(["absent"]))
    report = binder.bind(only(H100))
    (refusal,) = report.waits
    assert "nvidia-persistenced (pid" in refusal.message
    assert not report.warnings
    assert f"`nvidia-smi -i {H100} -pm 0` failed" in refusal.message
    assert host.writes() == []


@pytest.mark.parametrize("name", ["hgx-h100", "hgx-b200"])
def test_fabric_manager_keeps_its_switches(machine, name):
    host, binder = machine(name)
    host.hold([], "nv-fabricmanager")
    report = binder.bind(Selection(nvswitches=True))
    assert {notice.reason for notice in report.refusals} == {"FabricManagerActive"}
    assert {move.address for move in report.moves} == {gpu.address for gpu in MACHINES[name].gpus}


@pytest.mark.parametrize("spelling", ["nvgrace_gpu_vfio_pci", "nvgrace-gpu-vfio-pci"])
def test_the_variant_driver_comes_from_modules_alias(machine, spelling):
    host, binder = machine("gh200")
    aliases = [
        "alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci",
        "alias vfio_pci:v000010DEd*sv*sd*bc*sc*i* vaguer_vfio_pci",
        f"alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* {spelling}",
    ]
    put(host, f"lib/modules/{host.kernel_release()}/modules.alias", "\r\n".join(aliases))
    assert [move.to_driver for move in succeeds(binder.bind(Selection())).moves] == ["nvgrace_gpu_vfio_pci"]


def test_a_grace_gpu_with_no_variant_gets_a_warning(machine):
    host, binder = machine("gh200")
    host.uninstall_module("nvgrace_gpu_vfio_pci")
    report = succeeds(binder.bind(Selection()))
    assert (report.moves[0].to_driver, report.warnings[0].reason) == ("vfio-pci", "NoVariantDriver")


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_missing_vfio_module_says_what_to_put_in_the_image(machine, dry_run):
    host, binder = machine("workstation")
    host.uninstall_module("vfio_pci")
    (refusal,) = binder.bind(only(CARD[0]), dry_run).refusals
    assert (refusal.reason, host.writes()) == ("DriverMissing", [])
    assert "modules-load.d" in refusal.message


def test_a_loaded_driver_needs_no_modprobe(machine, monkeypatch):
    host, binder = machine("workstation")
    host.load_module("vfio_pci")
    monkeypatch.setattr(host, "run", None)
    assert len(succeeds(binder.bind(Selection())).moves) == 8


def test_a_gpu_that_began_on_vfio_stays_there(machine):
    host, binder = machine("hgx-h100", vfio_ids=["10de:2330"])
    succeeds(binder.bind(only(H100)))
    for step in (lambda: None, lambda: None, host.reboot):
        step()
        assert reasons(succeeds(binder.restore(only(H100))).warnings) == [(H100, "BeganOnVfio")]
    assert len(succeeds(binder.restore(Selection())).warnings) == 8
    assert (host.writes(), binder.held()) == ([], [])
    succeeds(binder.restore(only(H100), to_host=True))
    assert (host.drivers()[H100], host.read(f"{DEVICES}/{H100}/driver_override")) == ("nvidia", "(null)")


def test_restore_has_nothing_to_do_for_driverless_gpus_on_a_host_with_no_driver(machine):
    host, binder = machine("hgx-h100", nvidia_driver=False)
    succeeds(binder.bind(only(H100)))
    assert [(move.address, move.to_driver) for move in succeeds(binder.restore(Selection())).moves] == [(H100, None)]
    assert host.read(f"{DEVICES}/{H100}/driver_override") == "(null)"


def test_a_group_with_no_device_node_is_undone(machine):
    def hide_the_node(path, text, write):
        write()
        host.path("dev/vfio/48").unlink(missing_ok=True)

    host, _ = machine("workstation")
    before = host.drivers()
    report = Binder(intercept(host, hide_the_node), host.path("state")).bind(only(CARD[0]))
    assert (reasons(report.refusals), host.drivers()) == ([(CARD[0], "MoveFailed")], before)


def test_when_the_way_back_fails_too_the_next_run_mends_it(machine):
    host, binder = machine("workstation")
    before = host.drivers()
    host.fail_probe(CARD[0])
    report = binder.bind(only(CARD[0]))
    assert reasons(report.failures) == [(CARD[0], "MoveFailed"), (CARD[0], "UndoFailed")]
    assert host.drivers() == before | {CARD[0]: None}
    host.clear_faults()
    succeeds(binder.converge(None))
    assert host.drivers() == before


def test_converge_moves_only_the_difference(machine):
    host, binder = machine("hgx-h100")
    succeeds(binder.converge(only(H100, OTHER_H100)))
    with host.hold([H100]):
        moves = succeeds(binder.converge(only(H100, "52:00.0"))).moves
    assert [(move.address, move.to_driver) for move in moves] == [(OTHER_H100, "nvidia"), ("0000:52:00.0", "vfio-pci")]


def test_converge_leaves_alone_what_another_tool_bound(machine):
    host, binder = machine("hgx-h100", vfio_ids=["10de:2330"])
    assert (succeeds(binder.converge(None)).moves, host.writes()) == ((), [])


def test_converge_across_a_reboot(machine):
    host, binder = machine("workstation")
    before = host.drivers()
    succeeds(binder.converge(Selection()))
    host.reboot()
    assert (binder.held(), succeeds(binder.converge(None)).moves) == ([], ())
    assert len(succeeds(binder.converge(Selection())).moves) == 8
    succeeds(binder.converge(None))
    assert host.drivers() == before


def test_the_recorded_driver_is_gone(machine):
    host, binder = machine("hgx-h100", nvidia_driver=False)
    host.load_module("nvidia")
    succeeds(binder.bind(only(H100)))
    host.unload_module("nvidia")
    assert reasons(binder.restore(only(H100)).refusals) == [(H100, "DriverMissing")]
    assert host.drivers()[H100] == "vfio-pci"
    assert reasons(succeeds(binder.converge(None)).warnings) == [(H100, "HostDriverMissing")]
    host.load_module("nvidia")
    assert (host.drivers()[H100], binder.held()) == ("nvidia", [])


def test_a_driver_loaded_after_the_bind_gets_the_gpu(machine):
    host, binder = machine("hgx-h100", nvidia_driver=False)
    succeeds(binder.converge(only(H100)))
    host.load_module("nvidia")
    succeeds(binder.converge(None))
    assert host.drivers()[H100] == "nvidia"


def test_another_tool_unbinds_our_gpu(machine):
    host, binder = machine("hgx-h100")
    succeeds(binder.converge(only(H100)))
    host.write(f"{DRIVERS}/vfio-pci/unbind", H100)
    assert len(succeeds(binder.converge(only(H100))).moves) == 1
    succeeds(binder.converge(None))
    assert host.drivers()[H100] == "nvidia"


def test_restore_after_bind_and_unbind_returns_to_the_first_state(machine):
    host, binder = machine("workstation")
    before = host.drivers()
    succeeds(binder.bind(Selection()))
    assert [move.address for move in succeeds(binder.unbind(Selection())).moves] == [CARD[0], "0000:3f:00.0"]
    succeeds(binder.restore(Selection()))
    assert host.drivers() == before


def test_two_runs_cannot_interleave_even_with_different_state_directories(machine):
    def pause(path, text, write):
        inside.set()
        assert carry_on.wait(30)
        write()

    host, _ = machine("hgx-h100")
    inside, carry_on = threading.Event(), threading.Event()
    first = threading.Thread(target=Binder(intercept(host, pause), host.path("one")).bind, args=[only(H100)])
    first.start()
    assert inside.wait(30)
    second = Binder(host, host.path("two"), timeout=0.1)
    report, inventory = second.bind(only(OTHER_H100)), second.scan()
    carry_on.set()
    first.join()
    assert (reasons(report.waits), len(inventory.gpus)) == ([(None, "AnotherRun")], 8)
    assert len(succeeds(second.bind(only(OTHER_H100))).moves) == 1


def test_virtual_functions_and_plain_adapters_are_not_selected(machine):
    host, _ = machine("sriov")
    assert [gpu.address for gpu in scan(host).gpus] == ["0000:42:00.0", "0000:82:00.0"]

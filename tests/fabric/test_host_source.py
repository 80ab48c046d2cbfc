"""The agent's steps where the node image has the driver and Fabric Manager."""

import shutil
import threading
from dataclasses import replace

import pytest

from gpu_fabric import store
from gpu_fabric.fabric import Board, Driver, FabricError, paths
from gpu_fabric.lab.hardware import MACHINES, SimulatedHost
from tests.agent.rig import BASE, CONFIG, DRA, eventually, pool

RESTART = ["systemctl", "restart", "nvidia-fabricmanager"]


def files_under(node, *folders):
    return {p: p.read_bytes() for folder in folders for p in node.host.path(folder).rglob("*") if p.is_file()}


@pytest.mark.parametrize(
    ("machine", "switch_driver", "first_pair"),
    [
        ("hgx-h100", "nvidia-nvswitch", (3, ("0000:52:00.0", "0000:61:00.0"))),
        ("hgx-b200", "mlx5_core", (4, ("0000:9d:00.0", "0000:d1:00.0"))),
    ],
)
def test_shared_mode(make_node, machine, switch_driver, first_pair):
    node = make_node(machine)
    node.serve(pool())
    status, partitions = node.seen.fabric, node.agent.fabric.board().partitions()
    assert (node.gpu_drivers(), node.switch_drivers()) == ({"vfio-pci"}, {switch_driver})
    assert (status.mode, status.driver_version, status.fabric_manager_version) == (
        "shared-nvswitch",
        *["595.91.07"] * 2,
    )
    assert node.reported_modules() == node.nvidia.modules()
    assert list(node.reported_modules().values()) != sorted(node.reported_modules().values())
    assert {p.id: p.addresses for p in partitions} == node.nvidia.partitions()
    assert next((p.id, p.addresses) for p in partitions if len(p.addresses) == 2) == first_pair
    assert node.nvidia.events() == ["fabric-manager started", *["gpus reset"] * (machine == "hgx-b200")]


def test_an_idle_pass_runs_and_writes_nothing(node, monkeypatch):
    node.serve(pool())
    node.run_pass(pool())
    for target, name in ((node.host, "run"), (node.host, "run_helper"), (store, "replace_file")):
        monkeypatch.setattr(target, name, None)
    assert node.run_pass(pool(driverTimeoutSeconds=5)).done


def test_the_file_comes_back_to_the_byte_after_an_agent_restart(node):
    path = node.host.path(CONFIG)
    path.write_bytes(b"\xef\xbb\xbf# caf\xe9\r\nfabric_mode = 0\r\nLOG_LEVEL=4")
    path.chmod(0o600)
    node.host.run(["systemctl", "start", "nvidia-fabricmanager"])
    before = files_under(node, "etc", "usr")
    node.serve(pool(logLevel="error", extraConfig={"LOG_FILE_NAME": "/a|b&c"}))
    assert path.read_bytes().startswith(b"\xef\xbb\xbf# caf\xe9\r\nFABRIC_MODE=1\r\nLOG_LEVEL=2\r\n")
    assert b"\nLOG_FILE_NAME=/a|b&c\r\n" in path.read_bytes()
    assert node.nvidia.events()[1:] == ["fabric-manager stopped", "gpus reset", "fabric-manager started"]

    node.start_vm(1).release()
    node.host.run(RESTART)
    node.restart_agent()
    node.release()
    assert files_under(node, "etc", "usr") == before
    assert path.stat().st_mode & 0o777 == 0o600
    assert (node.nvidia.mode(), node.nvidia.active(), node.seen.fabric) == (0, [], None)


def test_an_administrators_edit_outlives_the_release(node):
    path = node.host.path(CONFIG)
    shipped = path.read_text()
    node.serve(pool(extraConfig={"LOG_USE_SYSLOG": "1"}))
    path.write_text(path.read_text().replace("LOG_LEVEL=4", "LOG_LEVEL=3"))
    node.release()
    assert path.read_text() == shipped.replace("LOG_LEVEL=4", "LOG_LEVEL=3")
    assert node.nvidia.mode() is None


def test_a_unit_that_runs_as_wanted_is_never_restarted(node):
    node.nvidia.install_on_host(enabled=True)
    node.serve(pool("full-passthrough", {"workload": "container"}, logLevel="info"))
    assert node.seen.fabric.mode == "full-passthrough"
    node.release()
    assert node.nvidia.events() == ["fabric-manager started"]


def test_restarts_and_a_reboot_under_two_partitions(node):
    node.serve(pool())
    node.start_vm(1)
    node.start_vm(5)
    node.serve(pool())
    granted = node.grant("starting", 1)
    writes = node.host.writes()

    for restart in (node.restart_agent, lambda: node.host.run(RESTART), node.nvidia.crash_fabric_manager):
        restart()
        assert node.serve(pool()).warnings == ()
        assert node.nvidia.active() == node.reported_active() == [1, 5, granted]
    assert node.nvidia.events().count("fabric-manager resumed") == 2
    assert (node.nvidia.disturbed(), node.host.writes()) == ([], writes)

    node.reboot()
    node.serve(pool())
    assert (node.reported_active(), node.nvidia.events()[-1]) == ([], "fabric-manager started")
    node.start_vm(1)
    node.start_vm(5)
    assert node.nvidia.active() == [1, 5]


def test_a_restart_frees_what_no_vm_holds(node):
    node.serve(pool())
    node.start_vm(1)
    node.start_vm(2).release()
    node.host.run(RESTART)
    assert [p.id for p in node.agent.fabric.board().partitions() if p.active] == [1, 2]  # before the agent's next pass
    node.serve(pool())
    assert (node.nvidia.active(), node.reported_active(), node.nvidia.disturbed()) == ([1], [1], [])


def test_without_a_state_file_the_partitions_are_activated_again_with_a_warning(node):
    node.serve(pool())
    vm = node.start_vm(2)
    node.nvidia.lose_state_file()
    node.host.run(RESTART)
    (warning,) = node.serve(pool()).warnings
    assert warning.startswith("NvLinkLost: tenant/vm lost NVLink")
    assert "partition 2" in warning
    assert (node.nvidia.active(), node.nvidia.disturbed()) == ([2], [2])
    vm.release()
    assert node.serve(pool()).warnings == ()


@pytest.mark.slow
def test_a_silent_fabric_manager_under_a_vm_moves_nothing(node):
    node.serve(pool())
    node.start_vm(1)
    writes = node.host.writes()
    node.nvidia.stall_fabric_manager()
    node.nvidia.crash_fabric_manager()
    outcome = node.run_pass(pool())
    assert (outcome.state, outcome.reason) == ("working", "WaitingForFabricManager")
    assert node.agent.fabric.board() is not None
    node.nvidia.stall_fabric_manager(False)
    node.serve(pool())
    assert (node.nvidia.active(), node.nvidia.disturbed(), node.host.writes()) == ([1], [], writes)


@pytest.mark.slow
def test_the_mode_changes_both_ways_and_waits_for_a_vm(node):
    node.nvidia.install_on_host(enabled=True)
    whole = pool("full-passthrough")
    node.serve(pool())
    with node.start_vm(2, "tenant/trainer"):
        for outcome in (node.run_pass(whole), node.run_pass(pool(logLevel="none"))):
            assert (outcome.state, outcome.reason) == ("blocked", "WaitingForWorkloads")
            assert "tenant/trainer" in outcome.message
        assert node.settle(pool(), "Release").workloads == ["tenant/trainer"]
        assert (node.nvidia.active(), node.nvidia.mode()) == ([2], 1)
    node.release()
    assert "only if it has every GPU" in node.serve(whole).warnings[0]
    assert (node.switch_drivers(), node.nvidia.mode(), node.seen.fabric) == ({"vfio-pci"}, None, None)

    node.release()
    assert node.nvidia.mode() == 0
    node.serve(pool())
    assert (node.switch_drivers(), node.nvidia.mode(), node.nvidia.disturbed()) == ({"nvidia-nvswitch"}, 1, [])


def test_full_passthrough_leaves_fabric_manager_to_those_who_use_it(node):
    node.nvidia.install_on_host(enabled=True)
    gpu = node.host.layout.gpus[0].address
    node.serve(pool(None, {"devices": {"addresses": [gpu]}}))
    node.release()
    with node.host.hold([gpu], command="train.py"):
        outcome = node.run_pass(pool(None))
    assert (outcome.state, "train.py" in outcome.message, node.nvidia.mode()) == ("blocked", True, 0)


@pytest.mark.slow
def test_an_agent_killed_at_any_write_is_finished_or_undone_by_the_next(make_node, monkeypatch):
    class Killed(BaseException):
        pass

    write, node = store.replace_file, make_node()
    node.nvidia.install_on_host(enabled=True)
    before = files_under(node, "etc", "usr")
    for allowed in range(100):
        for finish in (True, False):
            remaining = iter(range(allowed))

            def dying_write(path, text, remaining=remaining):
                write(path, text)
                if next(remaining, None) is None:
                    raise Killed

            with monkeypatch.context() as patch:
                patch.setattr(store, "replace_file", dying_write)
                try:
                    survived = node.run_pass(pool(keys=DRA)).done
                except Killed:
                    survived = False
            node.restart_agent()
            if finish:
                node.serve(pool(keys=DRA))
                assert node.nvidia.mode() == 1
            node.release(pool(keys=DRA))
            assert (files_under(node, "etc", "usr"), node.nvidia.mode()) == (before, 0)
        if survived:
            break
    assert 5 < allowed < 99


@pytest.mark.parametrize(
    ("machine", "options", "packages", "reason", "words"),
    [
        ("workstation", {}, None, "NoNvSwitch", "full-passthrough"),
        ("hgx-a100", {}, None, "UnsupportedBoard", "A100"),
        ("hgx-h100", {"vfio_ids": ["10de:22a3"]}, None, "SwitchOnVfio", "0000:07:00.0"),
        (
            "hgx-h100",
            {},
            {"fabric_manager_version": "580.178.04"},
            "VersionMismatch",
            "580.178.04 and the driver is version 595.91.07",
        ),
        ("hgx-h100", {}, {"library": False}, "LibraryMissing", "nvidia-fabricmanager-dev"),
    ],
)
@pytest.mark.slow
def test_refusals_on_the_node(make_node, machine, options, packages, reason, words):
    node = make_node(machine, **options)
    if packages:
        node.nvidia.install_on_host(**packages)
    outcome = node.run_pass(pool())
    assert (outcome.state, outcome.reason, node.host.writes()) == ("failed", reason, [])
    assert words in outcome.message


@pytest.mark.slow
def test_an_installed_driver_is_loaded_and_a_missing_one_is_waited_for(make_node):
    installed, missing = make_node(), make_node(nvidia_driver=False)
    installed.host.unload_module("nvidia")
    assert installed.serve(pool()).done
    outcome = missing.run_pass(pool())
    assert (outcome.state, "Install NVIDIA's driver" in outcome.message) == ("working", True)


def test_the_api_outweighs_a_file_that_was_edited_after_the_start(node):
    node.serve(pool(keys=DRA))
    path = node.host.path(CONFIG)
    path.write_text(path.read_text().replace("FABRIC_MODE=1", "FABRIC_MODE=0"))
    node.host.run(RESTART)
    path.write_text(path.read_text().replace("FABRIC_MODE=0", "FABRIC_MODE=1"))
    assert node.run_pass(pool(keys=DRA)).reason == "SettingsIgnored"
    assert node.seen.fabric.mode == "full-passthrough"


def test_a_corrupt_record_changes_nothing(node):
    node.serve(pool())
    (node.state_dir / "fabric-manager.json").write_text('{"version": 1, "applied": 3}')
    before = files_under(node, "etc", "usr")
    assert node.run_pass(pool()).reason == node.settle(pool(), "Release").obstacle.reason == "RecordCorrupt"
    assert (files_under(node, "etc", "usr"), node.nvidia.mode()) == (before, 1)


@pytest.mark.parametrize("passes", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_wiped_state_folder_loses_nothing_of_the_original(node, passes):
    path = node.host.path(CONFIG)
    path.write_text(path.read_text().replace("/var/tmp/", "/srv/"))
    node.host.run(["systemctl", "start", "nvidia-fabricmanager"])
    before, spec = files_under(node, "etc", "usr"), pool(keys=DRA, logLevel="error")
    node.serve(spec)
    shutil.rmtree(node.state_dir)
    node.restart_agent()
    for _ in range(passes):
        node.serve(spec)
    node.release(spec)
    assert (files_under(node, "etc", "usr"), node.nvidia.mode()) == (before, 0)


@pytest.mark.slow
@pytest.mark.parametrize("passes", [0, 1])
def test_with_no_record_at_all_our_own_file_is_not_taken_for_the_original(node, passes):
    """As after a wipe under the first release, which kept no copy."""
    before, spec = files_under(node, "etc", "usr"), pool(keys=DRA)
    node.serve(spec)
    shutil.rmtree(node.state_dir)
    node.host.path(paths.SETUP_COPY).unlink()
    node.restart_agent()
    warnings = [warning for _ in range(passes) for warning in node.serve(spec).warnings]
    eventually(lambda: node.run_pass(spec, "Release") is None or node.clock.skip(1))
    (warning,) = (*warnings, *node.seen.steps["FabricReleased"].warnings)
    assert "NVIDIA's defaults" in warning
    assert (files_under(node, "etc", "usr"), node.nvidia.mode()) == (before, 0)


@pytest.mark.slow
def test_a_release_says_if_our_settings_are_still_in_the_file(node, monkeypatch):
    node.serve(pool(keys=DRA))
    path, run = node.host.path(CONFIG), store.replace_file
    monkeypatch.setattr(store, "replace_file", lambda target, text: target == path or run(target, text))
    eventually(lambda: node.run_pass(pool(keys=DRA), "Release") is None or node.clock.skip(1))
    (warning,) = node.seen.steps["FabricReleased"].warnings
    assert "still has our FABRIC_MODE, FM_CMD_UNIX_SOCKET_PATH" in warning


@pytest.mark.parametrize(
    ("line", "address"),
    [("FM_CMD_UNIX_SOCKET_PATH=/run/other.sock", "/run/other.sock"), ("FM_CMD_UNIX_SOCKET_PATH=", "127.0.0.1:6666")],
)
def test_the_address_at_which_fabric_manager_does_not_listen_is_named(tmp_path, line, address):
    host = SimulatedHost.create(tmp_path, "hgx-h100")
    path = host.path(CONFIG)
    path.write_text("FABRIC_MODE=1\nFM_CMD_UNIX_SOCKET_PATH=/run/first.sock\nSTATE_FILE_NAME=/run/state\n")
    host.run(RESTART)
    path.write_text(f"FABRIC_MODE=1\n{line}\n")
    with pytest.raises(FabricError, match=f"Fabric Manager at {address} answered fmConnect"):
        Board(Driver(host, "/"), dict).table()


def test_a_dra_pool_is_prepared_and_nothing_is_bound(node):
    node.serve(pool(keys=DRA))
    assert (node.gpu_drivers(), node.host.writes(), node.nvidia.mode()) == ({"nvidia"}, [], 1)
    assert node.reported_modules() == node.nvidia.modules()


@pytest.mark.slow
def test_validation_has_its_own_wait_for_vfio(node):
    spec = pool(vfioTimeoutSeconds=100)
    node.kubelet.stop()  # so that no GPU has served yet
    assert node.run_pass(spec).reason == "WaitingForKubelet"
    node.host.path("dev/vfio/20").unlink()
    node.kubelet.start()
    assert node.run_pass(spec).reason == "WaitingForVfio"
    node.clock.skip(100)
    outcome = node.run_pass(spec)
    assert (outcome.state, outcome.reason, "0000:1b:00.0" in outcome.message) == ("failed", "VfioTimeout", True)
    assert node.seen.offered[f"{BASE}-x1"] == 7


def test_a_slow_start_does_not_hold_up_the_loop_and_has_a_deadline(node, monkeypatch):
    run, may_start = node.host.run, threading.Event()

    def slow_start(argv, **keys):
        while "start" in argv and not may_start.wait(0.01):
            node.clock.skip(5)
        return run(argv, **keys)

    monkeypatch.setattr(node.host, "run", slow_start)
    assert node.run_pass(pool()).reason == "FabricManagerBusy"
    node.clock.skip(1200)
    assert node.run_pass(pool()).reason == "FabricManagerTimeout"
    may_start.set()
    node.serve(pool())
    assert node.nvidia.events() == ["fabric-manager started"]


def test_threads_get_one_of_two_overlapping_partitions(node):
    node.serve(pool())
    refusals = []

    def activate(partition):
        try:
            node.agent.fabric.board().activate(partition)
        except FabricError as error:
            refusals.append(error.reason)

    threads = [threading.Thread(target=activate, args=(partition,)) for partition in (1, 3, 2, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert refusals == ["PartitionInUse"]
    assert node.nvidia.active() in ([1, 2], [2, 3])


def test_a_pcie_card_beside_the_board_stays_out_of_the_map(make_node):
    hgx = MACHINES["hgx-h100"]
    node = make_node(
        replace(hgx, devices=(*hgx.devices, replace(hgx.gpus[0], address="0000:f0:00.0", id="10de:26b9", group=99)))
    )
    node.serve(pool())
    assert node.reported_modules()[1] == "0000:52:00.0"
    assert "0000:f0:00.0" not in node.reported_modules().values()

"""Restarts, reboots, drains and withdrawal: what is held stays held, and nothing else does."""

import json
import re
import shutil
import threading
from pathlib import Path

import pytest

from gpu_fabric.lab.device_manager import AdmissionError, PreStartError
from gpu_fabric.publish.claims import record
from gpu_fabric.publish.device_plugin.tracker import GRACE_SECONDS
from tests.agent.rig import AGENT_POD, BASE, eventually, pod
from tests.publish.rig import SHARED, pool

X2, X4, X8, SLOTS = (f"{BASE}-{suffix}" for suffix in ("x2", "x4", "x8", "slots"))
slow = pytest.mark.slow


@pytest.fixture
def busy(rig):
    """A board on which tenant/vm runs on partition 1."""
    made = rig(**SHARED)
    made.publish()
    made.vm = made.run_partition("vm", 4)
    return made


def assert_untouched(rig):
    assert rig.publishing.held() == set(rig.vm.addresses)
    assert rig.board.log == [("activate", 1)]


def outlast_the_grace(rig):
    for _ in range(4):
        rig.clock.skip(GRACE_SECONDS)
        rig.step("Drained", "Observe")


@slow
def test_a_kubelet_restart_releases_nothing(busy):
    patches = len(busy.patches)
    busy.kubelet.restart()
    assert not busy.step("Drained", "Observe").done
    busy.until(lambda: busy.kubelet.allocatable()[X4] == 8)
    assert busy.workloads() == ["tenant/vm"]
    outlast_the_grace(busy)
    assert_untouched(busy)
    assert SLOTS in busy.until(lambda: busy.patches[patches:])[-1]["capacity"]


@slow
def test_a_list_without_the_agents_own_pod_is_not_believed(busy):
    busy.kubelet.remove(AGENT_POD)
    busy.kubelet.remove(pod("vm"))
    outlast_the_grace(busy)
    assert_untouched(busy)
    assert busy.step("Drained", "Observe").reason == "AskingKubelet"
    assert "does not list the agent's own pod, gpu-fabric/agent" in busy.step("Published").message


@slow
def test_a_partial_list_from_a_new_kubelet_is_not_believed_at_once(busy):
    busy.kubelet.stop()
    busy.kubelet.remove(pod("vm"))
    busy.kubelet.start()
    assert busy.workloads() == ["tenant/vm"]
    assert_untouched(busy)
    busy.until(lambda: not busy.board.active)


@pytest.mark.parametrize(
    "damage", [None, *(pytest.param(text, marks=slow) for text in ("", '{"version": 1, "grants": [7]}', "[]"))]
)
def test_an_agent_restart_releases_nothing_even_if_its_record_is_damaged(busy, damage):
    busy.restart_agent()
    if damage is not None:
        (busy.state_dir / "grants.json").write_text(damage)
    assert busy.publish().done
    assert busy.kubelet.allocatable()[X8] == 0
    busy.kubelet.pre_start(pod("vm"))
    assert_untouched(busy)
    busy.end("vm")
    busy.until(lambda: not busy.board.active)


@slow
def test_with_no_record_nothing_is_offered_until_the_kubelet_says_what_is_held(busy):
    busy.restart_agent()
    (busy.state_dir / "grants.json").unlink()
    busy.kubelet.remove(AGENT_POD)
    assert busy.step("Published").reason == "WaitingForKubelet"
    assert not busy.publishing.offered()


@slow
def test_a_pod_that_ended_while_the_agent_was_down_is_released(busy):
    busy.restart_agent()
    busy.kubelet.remove(pod("vm"))
    busy.publish()
    busy.until(lambda: not busy.board.active and busy.kubelet.allocatable()[X8] == 8)


@slow
def test_the_new_agent_registers_again_when_the_old_ones_exit_drops_it(busy):
    old = busy.publishing
    (plugin,) = old._own.values()
    plugin._watcher.close()  # an agent that is already shutting down
    busy.start_agent()
    busy.publish()
    old.close()
    busy.until(lambda: busy.publish().done)
    assert busy.run_partition("next", 2).addresses in busy.board.active_sets()


@slow
def test_after_a_forced_delete_the_gpus_wait_for_the_process(busy):
    with busy.host.hold(busy.vm.addresses):
        busy.kubelet.remove(pod("vm"))
        assert busy.workloads() == ["tenant/vm"]
        assert_untouched(busy)
        assert busy.run_partition("next", 4).addresses == busy.board.table[2]
    busy.until(lambda: busy.board.active == {2} and busy.kubelet.allocatable()[X2] == 4)


@slow
def test_a_pod_that_takes_over_from_a_lingering_vm_is_admitted_and_starts_after_it(rig):
    whole = rig(**SHARED, devicePlugin={"partitions": [8]})
    whole.publish()
    first = whole.run_partition("first", 8)
    with whole.host.hold(first.addresses):
        whole.kubelet.remove(pod("first"))
        whole.publish()
        whole.admit("second", {X8: 8})
        with pytest.raises(PreStartError, match=r"still open in qemu-kvm \(pid"):
            whole.kubelet.pre_start(pod("second"))
        assert whole.board.log == [("activate", 0)]
    whole.kubelet.pre_start(pod("second"))
    assert whole.board.log[1:] == [("deactivate", 0), ("activate", 0)]


@slow
def test_a_grant_whose_pod_was_never_admitted_is_released(busy):
    containers = [{"name": name, "resources": {"limits": {X2: count}}} for name, count in (("good", 2), ("bad", 1))]
    busy.until(lambda: busy.kubelet.allocatable()[X2] == 4)
    with pytest.raises(AdmissionError, match="one whole partition"):
        busy.kubelet.admit(pod("half", containers=containers))
    busy.until(lambda: busy.publishing.held() == set(busy.vm.addresses))


@slow
@pytest.mark.parametrize("renumbered", [False, True])
def test_after_a_reboot_a_container_restarts_only_on_the_same_device_nodes(busy, renumbered):
    busy.restart_agent()
    busy.host.reboot()
    path = busy.state_dir / "grants.json"
    # Cdevs are numbered in the order of binding, which differs at each boot. test_cdevs.py covers them.
    path.write_text(re.sub(r'"/dev/vfio/devices/vfio\d+",\s*', "", path.read_text()))
    if renumbered:
        path.write_text(path.read_text().replace(busy.vm.device_paths[0], "/dev/vfio/999"))
    busy.publish()
    if renumbered:
        with pytest.raises(PreStartError, match="would get other devices; delete the pod"):
            busy.kubelet.pre_start(pod("vm"))
    else:
        busy.kubelet.pre_start(pod("vm"))
    assert busy.board.active == (set() if renumbered else {1})


def test_a_drain_grants_nothing_new_and_lets_containers_restart(busy):
    assert busy.workloads("Drain") == ["tenant/vm"]
    assert not any(busy.kubelet.allocatable().values())
    assert busy.status["capacity"][SLOTS] == "4"
    busy.kubelet.pre_start(pod("vm"))
    assert busy.workloads("Release") == ["tenant/vm"]
    assert_untouched(busy)
    busy.kubelet.remove(pod("vm"))
    assert busy.workloads("Drain") == []
    assert not busy.board.active


@slow
def test_our_plugin_gives_way_to_another_publisher_only_when_its_pods_have_ended(busy):
    busy.pool = pool(**SHARED, devicePlugin={"enabled": False})
    outcome = busy.publish()
    assert (outcome.reason, outcome.message) == ("GpusInUse", "Waiting for tenant/vm to end.")
    assert_untouched(busy)
    busy.end("vm")
    assert (busy.publish().reason, busy.board.active) == ("NothingPublished", set())


@slow
def test_an_allocation_that_arrives_after_the_drain_began_is_refused(busy):
    busy.step("Drained", "Drain")
    assert "grants no devices now: its agent has paused" in busy.refusal_of(X2)


@slow
def test_a_grant_in_flight_counts_as_a_workload(rig):
    kata = rig(**SHARED, workload="kata")
    kata.publish()
    kata.board.gate.clear()
    admitting = threading.Thread(target=kata.admit, args=("a", {X2: 2}))
    admitting.start()
    eventually(kata.publishing.held)
    assert kata.workloads("Drain") == [f"a pod that is being admitted ({', '.join(kata.board.table[3])})"]
    kata.board.gate.set()
    admitting.join()
    assert kata.workloads() == ["tenant/a"]


@slow
def test_withdrawal_after_an_agent_restart_leaves_nothing_behind(rig):
    kata = rig(**SHARED, workload="kata")
    kata.publish()
    kata.run_partition("vm", 4)
    theirs = kata.host.path("run/cdi/other.json")
    theirs.write_text("{}")
    kata.restart_agent()
    kata.kubelet.remove(pod("vm"))
    kata.until(lambda: kata.settle(kata.pool, "Release").phase == "Released")
    assert not kata.board.active
    assert kata.status == {"capacity": {}, "allocatable": {}}
    assert list(theirs.parent.iterdir()) == [theirs]
    assert kata.host.names("var/lib/kubelet/device-plugins") == ["kubelet.sock"]


@slow
def test_a_dead_fabric_manager_delays_withdrawal_but_does_not_block_it(busy):
    busy.nvidia.stall_fabric_manager()
    busy.end("vm")
    assert busy.outcome("Withdrawn", "Release").reason == "DeactivatingPartitions"
    busy.clock.skip(30)
    outcome = busy.outcome("Withdrawn", "Release")
    assert outcome.done
    assert "may still be active" in outcome.warnings[0]


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"devicePlugin": {"enabled": False}}, "NothingPublished"),
        pytest.param({"workload": "container"}, "PublishedByOther", marks=slow),
    ],
)
def test_a_pool_with_another_publisher_withdraws_ours(rig, keys, reason):
    desk = rig("workstation")
    desk.publish()
    desk.pool = pool(**keys)
    outcome = desk.publish()
    assert (outcome.state, outcome.reason) == ("done", reason)
    assert desk.status == {"capacity": {}, "allocatable": {}}
    desk.until(lambda: not any(desk.kubelet.capacity().values()))


@slow
def test_a_grant_that_cannot_be_recorded_is_not_made(busy):
    shutil.rmtree(busy.state_dir)
    busy.state_dir.touch()
    with pytest.raises(AdmissionError, match=r"Cannot write .*grants\.json"):
        busy.admit("a", {X2: 2})
    assert_untouched(busy)


def test_a_record_from_a_later_release_is_refused_and_kept(rig):
    desk = rig("workstation")
    path = desk.state_dir / "grants.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"version": 2}')
    outcome = desk.publish()
    assert (outcome.state, outcome.reason) == ("failed", "GrantRecordUnreadable")
    assert "format version 2" in outcome.message
    desk.clock.skip(60)
    assert desk.step("Drained", "Release").reason == "AskingKubelet"
    assert not desk.publishing.withdraw().done
    assert path.read_text() == '{"version": 2}'


def test_format_version_1_opens_whole_and_is_written_as_it_was(tmp_path):
    stored = Path(__file__).with_name("grants-v1.json")
    opened = record.FORMAT.load(stored)
    assert opened.grants[0].pod == "tenant/vm"
    record.FORMAT.save(tmp_path / "again.json", opened)
    assert (tmp_path / "again.json").read_text() == json.dumps(json.loads(stored.read_text()), indent=2) + "\n"

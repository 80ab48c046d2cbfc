"""What a node remembers of its GPUs: how many, which, and since when."""

import json
import shutil

import pytest

from gpu_fabric import store
from gpu_fabric.lab.hardware import Device, Machine, SimulatedHost
from gpu_fabric.pci import gpu_record
from tests.agent.reporting import GPU, OTHER
from tests.agent.rig import DRA, pool

MISSING = {GPU: ("faulty", "GpuMissing")}
NEW_KEYS = ("state", "reason", "message", "since", "uuid", "serial")
VERSION_1 = {
    "id": "10de:2330",
    "kind": "gpu",
    "iommuGroup": 20,
    "siblings": {},
    "bootId": "a",
    "onBus": False,
    "servedBy": "agent",
    "state": "faulty",
    "reason": "GpuMissing",
    "message": "gone",
    "since": "2026-01-01T00:00:00Z",
    "uuid": "GPU-1",
    "serial": "2",
    "symptoms": dict.fromkeys(["silentSince", "narrowSince", "fatalAt", "soundSince", "liftedAt"])
    | {"answered": False, "widest": 16, "fatalErrors": {}, "reason": "GpuMissing", "message": "gone", "relapses": 0},
}


def counted(count):
    return pool(None, {"devices": {"count": count}})


def identity(node, address=GPU):
    return node.device(address).get("uuid"), node.device(address).get("serial")


def test_the_first_format_opens_and_is_written_back_the_same(tmp_path):
    document = {"version": 1, "gpus": {GPU: VERSION_1}}
    (tmp_path / "gpus.json").write_text(json.dumps(document))
    known = gpu_record.load(tmp_path)
    assert (known[GPU].serial, known[GPU].on_bus, known[GPU].symptoms.widest) == ("2", False, 16)
    gpu_record.save(tmp_path / "again", known)
    assert json.loads((tmp_path / "again/gpus.json").read_text()) == document


@pytest.mark.parametrize("damage", [{"since": 5}, {"kind": "fan"}, {"symptoms": {}}, {"siblings": []}])
def test_a_damaged_record_is_not_believed(tmp_path, damage):
    (tmp_path / "gpus.json").write_text(json.dumps({"version": 1, "gpus": {GPU: VERSION_1 | damage}}))
    with pytest.raises(store.CorruptError):
        gpu_record.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["none", "deleted", "truncated", "unwritable", "newer", "no status"])
def test_states_outlive_a_restart_with_the_record_or_the_status(serving, damage):
    node = serving()
    record = node.rig.state_dir / "gpus.json"
    if damage == "unwritable":
        record.with_name(".gpus.json.new").mkdir()
    node.host.remove_from_bus(GPU)
    node.host.make_unreachable(OTHER)
    node.watch(90)
    devices, events = node.status["devices"], len(node.events_about(GPU))
    harm = {
        "deleted": record.unlink,
        "truncated": lambda: record.write_text('{"version": 1, "gp'),
        "newer": lambda: record.write_text('{"version": 2}'),
        "no status": lambda: node.gpu_node.pop("status"),
    }
    assert node.restart(harm.get(damage, lambda: None)) == "Ready"
    assert (node.status["devices"], node.offered()) == (devices, 6)
    assert all(identity(node)), "a GPU that is gone keeps its name"
    assert len(node.events_about(GPU)) == events + (damage == "no status")
    assert (record.read_text() == '{"version": 2}') == (damage == "newer")


@pytest.mark.slow
def test_a_restart_does_not_prolong_the_trial_of_a_silent_gpu(serving):
    node = serving()
    node.host.make_unreachable(GPU)
    node.watch(50)
    node.restart()
    assert node.seconds_until(node.out_of_service) < 20


@pytest.mark.slow
@pytest.mark.parametrize("mode", [None, "shared-nvswitch"])
@pytest.mark.parametrize("reported", [True, False], ids=["lost during the upgrade", "lost before it"])
def test_an_upgrade_from_the_first_release_knows_which_gpus_served(serving, mode, reported):
    def as_the_first_release_left_it():
        (node.rig.state_dir / "gpus.json").unlink()
        devices = [each for each in node.status["devices"] if reported or each["address"] != GPU]
        node.status["devices"] = [{key: each[key] for key in each.keys() - NEW_KEYS} for each in devices]
        node.host.remove_from_bus(GPU)
        node.host.reserve_region(OTHER)

    node = serving(pool(mode, {"devices": {"count": 8}}))
    assert node.restart(as_the_first_release_left_it) == "Ready"
    assert node.out_of_service() == MISSING | {OTHER: ("faulty", "ReservedRegion")}


@pytest.mark.slow
def test_a_node_is_held_to_the_most_that_it_has_shown_until_it_may_have_fewer(serving):
    node = serving()
    node.host.remove_from_bus(GPU, lasting=True)
    assert (node.reboot(), node.out_of_service()) == ("Ready", MISSING)
    for accept, undo in (
        ({"retired": {GPU: "RMA"}}, {"retired": {}}),
        ({"pool": counted(7)}, {"pool": counted(8)}),
        ({"retired": {GPU: ""}}, {"retired": {}}),
        ({"pool": pool(None, {"devices": {"addresses": [OTHER]}})}, {"pool": pool(None)}),
    ):
        assert (node.declare(**accept), node.device(GPU), node.warnings) == ("Ready", {}, [])
        assert (node.declare(**undo), node.out_of_service()) == ("Ready", MISSING)


@pytest.mark.slow
def test_a_node_that_never_had_enough_fails_and_offers_the_rest(reporting):
    node = reporting(counted(8))
    node.host.remove_from_bus(GPU)
    node.settle()
    node.watch(5)
    assert (node.phase, node.offered()) == (("Failed", "TooFewGpus"), 7)
    assert (node.declare(retired={GPU: ""}), node.warnings) == ("Ready", [])
    node.host.remove_from_bus(OTHER)
    assert (node.settle(), [*node.out_of_service()]) == ("Ready", [OTHER])


def test_renumbered_buses_lose_no_gpu(serving):
    def machine(*buses):
        return Machine("two", tuple(Device(f"0000:{bus:02x}:00.0", "10de:1db4", "030200", bus) for bus in buses))

    node = serving(None, machine(1, 2))
    node.host = node.rig.host = SimulatedHost.create(node.host.root, machine(2, 3))
    node.host.clock = node.clock
    assert (node.reboot(), node.warnings, node.offered()) == ("Ready", [], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec", [pool(None), pool(), pool(None, DRA), pool(None, {"workload": "container"})], ids=lambda _: ""
)
def test_every_kind_of_pool_records_identities_and_asks_once(serving, spec, monkeypatch):
    node = serving(spec)
    identities = {identity(node, gpu.address) for gpu in node.host.layout.gpus}
    assert len(identities) == 8
    assert all(uuid.startswith("GPU-") and serial.isdecimal() for uuid, serial in identities)
    monkeypatch.setattr(node.host, "run", lambda argv, **_: pytest.fail(f"{argv} was run"))
    node.watch(200)


@pytest.mark.slow
def test_a_replaced_card_does_not_inherit_an_identity(serving):
    def swap():
        information = node.host.path(f"proc/driver/nvidia/gpus/{GPU}/information")
        information.write_text(information.read_text().replace(before[0], new_uuid))

    node, new_uuid = serving(), "GPU-00000000-1111-2222-3333-444444444444"
    before, other = identity(node), identity(node, OTHER)
    node.reboot(swap)
    assert (identity(node)[0], identity(node, OTHER)) == (new_uuid, other)
    assert identity(node)[1] not in (None, before[1])
    node.reboot(lambda: node.host.unload_module("nvidia"))
    assert identity(node) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
def test_a_wiped_state_folder_is_noticed_and_a_release_still_undoes_everything(reporting, restarts):
    node = reporting(None, "workstation")
    before = node.host.drivers()
    node.settle()
    shutil.rmtree(node.rig.state_dir)
    assert (node.restart() if restarts else node.settle()) == "Ready"
    assert "JournalLost" in [event["reason"] for event in node.events]
    assert (node.declare(intent="Release"), node.host.drivers()) == ("Released", before)

import errno
import json
import os
import shutil

import pytest

from gpu_fabric.pci import Binder, Selection
from tests.pci.contract import only, reasons, succeeds

GPU = "0009:01:00.0"
# Never change this: it is what released versions have written.
VERSION_1 = """{"version": 1, "bootId": "BOOT", "functions": {"0009:01:00.0": {"id": "10de:2342",
"original": {"driver": "nvidia", "override": null}, "held": true, "awaitsDriver": false, "persistence": false,
"transit": {"start": {"driver": "nvidia", "override": null},
"goal": {"driver": "nvgrace_gpu_vfio_pci", "override": "nvgrace_gpu_vfio_pci"}, "releases": false}}}}"""


def store(host, content):
    path = host.path("var/lib/gpu-fabric/journal.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.replace("BOOT", host.boot_id()).encode())
    return path


@pytest.mark.parametrize("text", [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n")], ids=["clean", "edited"])
def test_version_1_opens(machine, text):
    host, binder = machine("gh200")
    host.write("sys/bus/pci/drivers/nvidia/unbind", GPU)
    store(host, text)
    assert [move.to_driver for move in succeeds(binder.converge(None)).moves] == ["nvidia"]


def test_what_is_written_is_version_1(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    expected = json.loads(VERSION_1.replace("BOOT", host.boot_id()))
    expected["functions"][GPU]["transit"] = None
    assert host.path("var/lib/gpu-fabric/journal.json").read_text() == json.dumps(expected) + "\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "corrupt"),
        (b"\xff\x00\x01", "corrupt"),
        (b"[]", "corrupt"),
        (b"[" * 100_000, "corrupt"),
        (b" " * (5 << 20), "over 4 MiB"),
        (VERSION_1[:150], "corrupt"),
        (VERSION_1.replace('"held": true,', ""), "'held' is missing"),
        (VERSION_1.replace("true", '"yes"'), "expected bool"),
        (VERSION_1.replace('"nvidia"', '"../../x"'), "not a driver's name"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2"),
    ],
    ids=lambda value: str(len(value)),
)
def test_a_journal_that_cannot_be_read_changes_nothing(machine, content, words):
    host, binder = machine("gh200")
    path = store(host, content)
    stored = path.read_bytes()
    for action in (binder.bind, binder.restore, binder.unbind, binder.converge):
        (refusal,) = action(Selection()).failures
        assert refusal.reason == "JournalUnreadable"
        assert words in refusal.message
        assert str(path) in refusal.message
    assert (host.writes(), path.read_bytes()) == ([], stored)
    assert len(binder.scan().gpus) == 1


def fill_disk(monkeypatch, after):
    def fsync(descriptor):
        if after():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_changes_nothing(machine, monkeypatch):
    host, binder = machine("hgx-h100")
    succeeds(binder.bind(only("1b:00.0")))
    writes, journal = host.writes(), host.read("var/lib/gpu-fabric/journal.json")
    fill_disk(monkeypatch, lambda: True)
    (refusal,) = binder.bind(Selection()).failures
    assert "No space left on device" in refusal.message
    assert (host.writes(), host.read("var/lib/gpu-fabric/journal.json")) == (writes, journal)
    succeeds(binder.bind(only("1b:00.0")))


def test_a_disk_that_fills_during_the_move_loses_nothing(machine, monkeypatch):
    host, binder = machine("gh200")
    fill_disk(monkeypatch, host.writes)
    report = binder.bind(Selection())
    assert (len(report.moves), reasons(report.refusals)) == (1, [(None, "JournalUnwritable")])
    monkeypatch.undo()
    succeeds(binder.converge(None))
    assert host.drivers()[GPU] == "nvidia"


def test_a_record_of_another_card_in_the_same_slot_is_dropped(machine):
    host, binder = machine("gh200")
    store(host, VERSION_1.replace("10de:2342", "10de:2330"))
    assert binder.held() == []


def damage(host, how):
    path = host.path("var/lib/gpu-fabric/journal.json")
    content = path.read_bytes()
    if how == "wiped":
        shutil.rmtree(path.parent)
    else:
        emptied = json.dumps(json.loads(content) | {"functions": {}}).encode()
        path.write_bytes(
            {"halved": content[: len(content) // 2], "zeroed": bytes(len(content)), "emptied": emptied}[how]
        )
    return path


@pytest.mark.parametrize("how", ["wiped", "halved", "zeroed", "emptied"])
def test_a_lost_journal_is_recorded_again_exactly(machine, how):
    host, binder = machine("workstation")
    at_boot = host.drivers()
    moved = [move.address for move in succeeds(binder.converge(Selection())).moves]
    journal, writes = host.read("var/lib/gpu-fabric/journal.json"), host.writes()
    assert binder.is_recorded(binder.scan(), moved)

    damage(host, how)
    restarted = Binder(type(host)(host.root), host.path("var/lib/gpu-fabric"))
    assert not restarted.is_recorded(restarted.scan(), moved)
    assert reasons(succeeds(restarted.converge(Selection())).warnings) == [(None, "JournalLost")]
    assert (host.read("var/lib/gpu-fabric/journal.json"), host.writes()) == (journal, writes)
    assert restarted.is_recorded(restarted.scan(), moved)

    damage(host, how)
    succeeds(restarted.release(Selection()))
    assert (host.drivers(), host.names("run/gpu-fabric/journals")) == (at_boot, [])


def test_a_journal_of_the_first_release_gets_its_spare_at_the_first_run(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    shutil.rmtree(host.path("run/gpu-fabric"))
    succeeds(binder.converge(Selection()))
    damage(host, "wiped")
    assert binder.held() == [GPU]


def test_each_state_directory_has_its_own_spare(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    assert Binder(host, host.path("var/lib/other")).held() == []


def test_a_run_folder_that_cannot_be_written_stops_nothing(machine):
    host, binder = machine("gh200")
    host.path("run/gpu-fabric").write_text("in the way")
    succeeds(binder.bind(Selection()))
    assert binder.is_recorded(binder.scan(), [GPU])


def test_a_release_names_what_it_leaves_on_vfio_when_both_copies_are_lost(machine):
    host, binder = machine("gh200")
    succeeds(binder.converge(Selection()))
    damage(host, "wiped")
    shutil.rmtree(host.path("run/gpu-fabric"))
    assert not binder.is_recorded(binder.scan(), [GPU])
    (warning,) = succeeds(binder.release(Selection())).warnings
    assert (warning.address, f"restore --to-host -d {GPU}" in warning.message) == (GPU, True)
    succeeds(binder.restore(only(GPU), to_host=True))
    assert host.drivers()[GPU] == "nvidia"


def test_a_release_is_silent_about_a_gpu_that_boots_on_vfio(machine):
    _, binder = machine("hgx-h100", vfio_ids=["10de:2330"])
    succeeds(binder.converge(Selection()))
    assert succeeds(binder.release(Selection())).warnings == ()


@pytest.mark.parametrize("how", ["halved", "zeroed"])
def test_a_corrupt_journal_of_an_earlier_boot_is_set_aside(machine, how):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    path = damage(host, how)
    damaged = path.read_bytes()
    if how == "zeroed":  # only its age tells, and the lab reboots within a second
        os.utime(path, (0, path.stat().st_mtime - 60))
    host.reboot()
    assert succeeds(binder.bind(Selection(), dry_run=True)).moves
    assert path.read_bytes() == damaged
    assert reasons(succeeds(binder.converge(Selection())).warnings) == [(None, "JournalLost")]
    assert (binder.held(), path.with_name("journal.json.corrupt").read_bytes()) == ([GPU], damaged)

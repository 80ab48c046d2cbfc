"""Starting, finding and stopping the lab's keeper, with a process that keeps nothing."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpu_fabric.lab import background
from gpu_fabric.lab.console import LabError
from gpu_fabric.lab.processes import wait_for

KEEPER = """
import os, sys, time
from gpu_fabric.lab import background
with background.kept(*sys.argv[2:]) as stay:
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    stay({"pid": os.getpid()})
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_FABRIC_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    yield tmp_path / "cache"
    background.stop()


def start(once_there_is="/"):
    return background.start([sys.executable, "-c", KEEPER, str(once_there_is)])["pid"]


def has_ended(pid):
    try:
        return not Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return True


def starting(threads, cache, gate):
    future, held = threads.submit(start, gate), cache / "lab.held"
    wait_for(lambda: held.exists() and held.read_text(), "its PID", 30)
    return future


def test_it_is_found_until_it_is_stopped(cache):
    pid = start()
    assert background.running() == {"pid": pid}
    assert background.stop()
    assert (background.running(), background.stop(), (cache / "lab.held").exists()) == (None, False, False)
    assert wait_for(lambda: has_ended(pid), "its end", 30)


def test_it_ends_when_the_cache_is_deleted_and_leaves_its_successor_alone(cache):
    first = start()
    shutil.rmtree(cache)
    second = start()
    wait_for(lambda: has_ended(first), "its end", 30)
    assert background.running() == {"pid": second}


def test_one_that_is_not_yet_ready_can_be_stopped(cache, tmp_path):
    with ThreadPoolExecutor() as threads:
        future = starting(threads, cache, tmp_path / "never")
        assert (background.running(), background.stop()) == (None, True)
        with pytest.raises(LabError, match="it was stopped"):
            future.result()


def test_a_second_start_replaces_the_first():
    first, second = start(), start()
    wait_for(lambda: has_ended(first), "its end", 30)
    assert background.running() == {"pid": second}


def test_a_stale_record_is_neither_believed_nor_signalled(cache):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (cache / "lab.held").write_text(f'{bystander.pid}\n{{"format": 1, "pid": {bystander.pid}}}\n')
        assert (background.running(), background.stop()) == (None, False)
    assert bystander.returncode == 0


def test_one_that_hangs_is_killed(monkeypatch):
    pid = start()
    os.kill(pid, signal.SIGSTOP)
    monkeypatch.setattr(background, "_STOP_SECONDS", 0.2)
    assert background.stop()
    assert wait_for(lambda: has_ended(pid), "its end", 30)


def test_a_failed_start_gives_its_output():
    with pytest.raises(LabError, match="did not start:\nno etcd"):
        background.start([sys.executable, "-c", "raise SystemExit('no etcd')"])
    assert background.running() is None


def test_another_format_can_still_be_stopped(monkeypatch):
    start()
    monkeypatch.setattr(background, "_FORMAT", 2)
    with pytest.raises(LabError, match="another release"):
        background.running()
    assert background.stop()

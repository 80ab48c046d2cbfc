"""The real `Host`, over ordinary files. A full pipe stands in for a write that blocks."""

import contextlib
import errno
import os
import shlex
import sys

import pytest

from gpu_fabric.host import BlockedError, Host, HostError
from tests.pci.rigs import eventually


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.stop_worker()


def test_a_child_writes_reads_and_reports_the_errno(host):
    options = {"marker": host.path("marker"), "timeout": 30}
    host.path("file").write_text("something longer")
    host.path("full").symlink_to("/dev/full")
    host.write_in_child("file", "text\n", **options)
    assert host.read_in_child("file", **options) == "text"
    for name, code in (("full", errno.ENOSPC), ("absent", errno.ENOENT)):
        with pytest.raises(OSError, match=os.strerror(code)):
            host.write_in_child(name, "text", **options)
    assert not host.exists("absent")
    assert not host.is_blocked(options["marker"])


def test_a_blocked_write_outlives_its_caller_and_stays_marked(host):
    os.mkfifo(host.path("pipe"))
    pipe = os.open(host.path("pipe"), os.O_RDWR | os.O_NONBLOCK)
    try:
        with contextlib.suppress(BlockingIOError):
            while True:
                os.write(pipe, bytes(4096))
        with pytest.raises(BlockedError):
            host.write_in_child("pipe", "text", marker=host.path("marker"), timeout=0.2)
        host.stop_worker()
        assert Host(host.root).is_blocked(host.path("marker"))
    finally:
        os.read(pipe, 1 << 20)
    eventually(lambda: not host.is_blocked(host.path("marker")))
    assert os.read(pipe, 1 << 20) == b"text"
    os.close(pipe)


def test_a_slow_start_does_not_count_against_the_deadline(host, monkeypatch):
    slow = host.path("slow-python")
    slow.write_text(f'#!/bin/sh\nsleep 1.2\nexec {shlex.quote(sys.executable)} "$@"\n')
    slow.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(slow))
    host.path("file").write_text("text")
    assert host.read_in_child("file", marker=host.path("marker"), timeout=1) == "text"


def test_programs():
    host = Host("/")
    assert host.run(["echo", "a; b"]).stdout == "a; b\n"
    assert host.run(["gpu-fabric-no-such-program"]).returncode == 127
    with pytest.raises(HostError, match="did not finish"):
        host.run(["sleep", "30"], timeout=0.05)


def test_a_program_runs_inside_the_host_root(host):
    assert host.run(["echo"]).returncode != 0

"""Binding a whole board that the persistence daemon holds, with an nvidia-smi that opens every GPU."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware import programs
from gpu_fabric.pci import Selection, holders, scan
from tests.clock import SkippingClock
from tests.pci.contract import reasons, succeeds

DAEMON = "nvidia-persistenced"


@pytest.fixture
def board(machine):
    host, binder = machine("hgx-h100")
    host.clock = SkippingClock()
    gpus = [gpu.address for gpu in host.layout.gpus]
    host.hold(gpus, DAEMON)
    return host, binder, gpus


def held_by(host, command):
    return sorted(a for name, addresses in host.processes().values() for a in addresses if name == command)


def test_the_calls_come_one_at_a_time_and_before_any_move(board, monkeypatch):
    host, binder, gpus = board
    switch, seen = programs._set_persistence, []

    def watched(*arguments):
        seen.append((held_by(host, "nvidia-smi"), host.writes()))
        switch(*arguments)

    monkeypatch.setattr(programs, "_set_persistence", watched)
    assert len(succeeds(binder.bind(Selection())).moves) == 8
    assert seen == [(gpus, [])] * 8


@pytest.mark.parametrize(("seconds", "moved"), [(20, 8), (40, 0)])
def test_one_wait_of_half_a_minute_serves_all_cards(board, monkeypatch, seconds, moved):
    host, binder, gpus = board
    began = host.clock.monotonic()

    def sleep(_):
        host.clock.skip(5)
        for address in gpus if host.clock.monotonic() - began >= seconds else ():
            host.close_function(DAEMON, address)

    monkeypatch.setattr(programs, "_set_persistence", lambda *_: None)
    monkeypatch.setattr(host.clock, "sleep", sleep)
    report = binder.bind(Selection())
    assert (len(report.moves), len(report.waits)) == (moved, 8 - moved)


def test_a_process_that_comes_meanwhile_costs_its_card_alone(board, monkeypatch):
    host, binder, gpus = board
    switch = programs._set_persistence

    def beside_a_job(host, address, enabled):
        switch(host, address, enabled)
        if address == gpus[-1]:
            host.hold(gpus[:1], "train.py")

    monkeypatch.setattr(programs, "_set_persistence", beside_a_job)
    report = binder.bind(Selection())
    assert (reasons(report.refusals), len(report.moves)) == ([(gpus[0], "InUse")], 7)
    assert held_by(host, DAEMON) == gpus[:1]


def test_an_nvidia_smi_that_hangs_is_not_run_again(board, monkeypatch):
    host, binder, _ = board
    host.load_module("vfio_pci")
    calls = []

    def hang(argv, **options):
        calls.append(argv)
        raise HostError("It did not finish.")

    monkeypatch.setattr(host, "run", hang)
    report = binder.bind(Selection())
    assert (len(calls), len(report.waits), host.writes()) == (1, 8, [])


def test_the_simulated_daemon_can_be_asked_by_many_threads(board):
    host, _, gpus = board
    with ThreadPoolExecutor(7) as threads:
        list(threads.map(lambda gpu: host.run(["nvidia-smi", "-i", gpu, "-pm", "0"]).check_returncode(), gpus[1:]))
    assert [(each.address, each.command) for each in holders(host, scan(host), gpus)] == [(gpus[0], DAEMON)]


@pytest.mark.slow
def test_a_simulated_nvidia_smi_ends_though_its_caller_is_killed(board):
    host, _, gpus = board
    program = (
        "import sys; from gpu_fabric.lab.hardware import SimulatedHost\n"
        "with SimulatedHost(sys.argv[1]).holding_gpus('nvidia-smi'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", program, host.root], stdin=-1, stdout=-1) as caller:
        caller.stdout.readline()
        assert {each.command for each in holders(host, scan(host), gpus)} == {DAEMON, "nvidia-smi"}
        os.kill(caller.pid, signal.SIGKILL)
    assert {each.command for each in holders(host, scan(host), gpus)} == {DAEMON}

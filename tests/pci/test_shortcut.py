"""The reading of `bind`, `restore` and `unbind` that does without click, held to click's."""

import os
import random
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from gpu_fabric.cli import binding, moving, shortcut

VERBS = ["bind", "restore", "unbind"]
GOOD_VALUES = {"addresses": "1B:00.0", "timeout": "7", "host_root": "folder", "state_dir": "new"}
OTHER_VALUES = ["", " ", "0", "3600", "3601", "1.5", "43:00.0", "1b:00", "file", "file/", "file/x", "-a", "a=b", "true"]


@pytest.fixture(autouse=True)
def _nothing_is_carried_out(tmp_path, monkeypatch):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(moving, "carry_out", lambda request: click.echo(repr(request), nl=False))
    for name in ("HOST_ROOT", "BIND_NVSWITCHES"):
        monkeypatch.delenv(name, raising=False)


def read_by_click(verb, arguments):
    """All that click says, followed by the request if it makes one."""
    return CliRunner().invoke(getattr(binding, verb), arguments, catch_exceptions=False).output


def random_words(rng):
    option = rng.choice(getattr(binding, rng.choice(VERBS)).params)
    name = rng.choice(option.opts + option.secondary_opts)
    if rng.random() < 0.1:
        return [rng.choice([name[1:], name[:-1], name.upper(), f"{name}=false", "--", "-h", "stray"])]
    if option.is_flag:
        return [name]
    value = GOOD_VALUES[option.name] if rng.random() < 0.6 else rng.choice(OTHER_VALUES)
    return rng.choice([[name, value], [f"{name}={value}"]])


@pytest.mark.parametrize("verb", VERBS)
def test_what_it_reads_click_reads_the_same_and_without_a_word(verb, monkeypatch):
    rng, requests = random.Random(verb), set()
    for _ in range(3000):
        monkeypatch.setenv("HOST_ROOT", rng.choice(["", "", "folder", "folder/", "file", "missing", " "]))
        monkeypatch.setenv("BIND_NVSWITCHES", rng.choice(["", "", "true", "false", "1", "maybe"]))
        parts = [rng.choice([["--all"], ["-d", "07:00.0"], []]), *(random_words(rng) for _ in range(rng.randrange(4)))]
        arguments = [word for part in rng.sample(parts, len(parts)) for word in part]
        if request := shortcut.read(verb, arguments):
            assert repr(request) == read_by_click(verb, arguments), arguments
            requests.add(request)
    assert len(requests) > 40


@pytest.mark.parametrize("verb", VERBS)
def test_it_knows_every_flag(verb):
    for option in getattr(binding, verb).params:
        for name in option.opts:
            arguments = [name] if option.is_flag else [name, GOOD_VALUES[option.name]]
            arguments += [] if option.name in ("everything", "addresses") else ["--all"]
            assert repr(shortcut.read(verb, arguments)) == read_by_click(verb, arguments)


def test_a_correct_command_needs_only_the_standard_library(tmp_path):
    (tmp_path / "folder/sys/bus/pci/devices").mkdir(parents=True)
    (tmp_path / "folder/proc/sys/kernel/random").mkdir(parents=True)
    (tmp_path / "folder/proc/sys/kernel/random/boot_id").write_text("1")
    command = [sys.executable, "-S", "-m", "gpu_fabric", "bind", "--all", "--host-root", "folder"]
    repository = moving.__file__.rpartition("/gpu_fabric/")[0]
    ended = subprocess.run(command, env={"PYTHONPATH": repository}, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.partition(".")[0]) == (1, "refused host: NoMatch: Nothing to select")


def test_a_reader_that_has_left_gets_no_traceback(machine):
    host, binder = machine("gh200")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gpu_fabric", "bind", "--all", "--host-root", host.root]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr, len(binder.held())) == (1, b"", 1)

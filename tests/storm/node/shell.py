"""Our shell scripts in a real shell, in step with virtual time: `sleep` and NVIDIA's programs wait for our answer."""

import contextlib
import os
import shlex
import signal
import subprocess

ENTRY_POINT = "nvidia-driver"

_ANSWERED = ("sleep", "nv-fabricmanager", "nvidia-fabricmanager-start.sh", "nvidia-persistenced", "nvidia-smi", "rmmod")
_ASK = 'echo "$PPID ${0##*/} $*" > /dev/fd/$CALLS\nread status < /dev/fd/$ANSWERS\nexit $status\n'
_STAY = 'export -p > "$ENVIRONMENT"\necho "$$ ${0##*/}" > /dev/fd/$CALLS\nread never\n'


def install_programs(folder):
    folder.mkdir()
    for name, text in (dict.fromkeys(_ANSWERED, _ASK) | {ENTRY_POINT: _STAY}).items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o755)


def entry_points_environment(environment):
    """What our script gave the entry point, which has written it down."""
    with open(environment["ENVIRONMENT"]) as file:
        return dict(word.split("=", 1) for word in shlex.split(file.read()) if "=" in word)


class Shell:
    """A running command. While a call of it awaits its answer, nothing in it moves."""

    in_background = False  # whether the last call came from a subshell

    def __init__(self, command, environment):
        (calls, theirs), (answers, ours) = os.pipe(), os.pipe()
        self._process = subprocess.Popen(
            command,
            env=environment | {"CALLS": str(theirs), "ANSWERS": str(answers)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=(theirs, answers),
            start_new_session=True,
        )
        os.close(theirs)
        os.close(answers)
        self._calls, self._answers = os.fdopen(calls), os.fdopen(ours, "wb", buffering=0)

    def next_call(self):
        """A program's name and arguments; none once the command has ended."""
        caller, *call = self._calls.readline().split() or [""]
        self.in_background = caller != str(self._process.pid)
        return call

    def answer(self, status):
        self._answers.write(b"%d\n" % status)

    def finish(self, run):
        """Answer each call with `run`, and return the command's exit status."""
        while call := self.next_call():
            self.answer(run(call))
        status = self._process.wait()
        self.kill()
        return status

    def kill(self):
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        for stream in (self._calls, self._answers, self._process.stdin):
            stream.close()

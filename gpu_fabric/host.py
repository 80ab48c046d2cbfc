"""The one seam between our code and a machine: its files, its sysfs writes and its programs."""

import contextlib
import errno
import fcntl
import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

__all__ = ["BlockedError", "Host", "HostError"]

_PROGRAM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_WORKER = Path(__file__).with_name("_sysfs_worker.py")


class HostError(Exception):
    """The machine cannot do what was asked. The message gives the cause and the fix."""


class BlockedError(Exception):
    """A read or write passed its deadline. It cannot be cancelled, and goes on in a child process."""


class Host:
    """A machine whose `sys`, `proc`, `dev` and `lib/modules` lie under `root`. Threads may share one."""

    def __init__(self, root: Path | str = "/") -> None:
        self.root = Path(root).absolute()
        self._prefix = str(self.root).rstrip("/") + "/"
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._worker_lock = threading.Lock()

    def path(self, relative: str) -> Path:
        return self.root / relative.lstrip("/")

    def read(self, relative: str) -> str | None:
        """A file's text without the space around it, or None if it cannot be read."""
        try:
            with open(self._prefix + relative, "rb", buffering=0) as file:
                return file.read().decode(errors="replace").strip()
        except OSError:
            return None

    def link(self, relative: str) -> str | None:
        """The last part of a symbolic link's target, or None if there is no link."""
        try:
            return os.readlink(self._prefix + relative).rstrip("/").rpartition("/")[2]
        except OSError:
            return None

    def names(self, relative: str) -> list[str]:
        """A directory's entries, sorted; none if it is missing."""
        try:
            return sorted(os.listdir(self._prefix + relative))
        except OSError:
            return []

    def exists(self, relative: str) -> bool:
        return os.path.exists(self._prefix + relative)

    def boot_id(self) -> str:
        relative = "proc/sys/kernel/random/boot_id"
        if boot_id := self.read(relative):
            return boot_id
        raise HostError(f"Cannot read {self.path(relative)}. Mount the host's /proc under the host root.")

    def kernel_release(self) -> str:
        return self.read("proc/sys/kernel/osrelease") or os.uname().release

    def write(self, relative: str, text: str) -> None:
        """One unbuffered write to an existing file. Raises OSError with the kernel's answer."""
        descriptor = os.open(self._prefix + relative, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)

    def write_in_child(self, relative: str, text: str, *, marker: Path, timeout: float) -> None:
        """`write` for a file that may block beyond the reach of signals. Raises BlockedError after `timeout`.

        The child locks `marker` for as long as the write lasts, even if this process dies: see `is_blocked`.
        """
        self._in_child(relative, os.O_WRONLY | os.O_TRUNC, b"w" + text.encode(), marker, timeout)

    def read_in_child(self, relative: str, *, marker: Path, timeout: float) -> str:
        """The reading twin of `write_in_child`."""
        return self._in_child(relative, os.O_RDONLY, b"r", marker, timeout).decode(errors="replace").strip()

    def is_blocked(self, marker: Path, *, grace: float = 0) -> bool:
        """Whether a child still holds `marker`. Waits until its read or write is `grace` seconds old."""
        try:
            descriptor = os.open(marker, os.O_RDONLY)
        except OSError:
            return False
        try:
            age = max(0, time.time() - os.fstat(descriptor).st_mtime)
            give_up = time.monotonic() + grace - age
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False
                if time.monotonic() >= give_up:
                    return True
                time.sleep(0.05)
        finally:
            os.close(descriptor)

    def start_worker(self) -> None:
        """Start the process that forks the children, ahead of its first use."""
        self._worker_channel()

    def stop_worker(self) -> None:
        """End that process. Blocked children live on."""
        with self._worker_lock:
            worker, self._worker = self._worker, None
        if worker:
            process, channel = worker
            channel.close()
            process.wait()

    def run(self, argv: Sequence[str], *, root: str = "/", timeout: float = 60) -> subprocess.CompletedProcess[str]:
        """Run one of the host's programs, chrooted to `root` under the host root.

        A program that cannot be found or started gives status 127, as in a shell. Raises HostError after `timeout`.
        """
        jail = self.path(root)
        command = list(argv)
        if jail != Path("/"):
            command = [shutil.which("chroot", path=_PROGRAM_PATH) or "chroot", str(jail), *argv]
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env={"PATH": _PROGRAM_PATH, "LC_ALL": "C"},
                text=True,
                errors="replace",
            )
        except OSError as error:
            return subprocess.CompletedProcess(argv, 127, "", f"{command[0]}: {error.strerror}\n")
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.kill()  # no wait: a program that hangs in a driver outlives the signal
            raise HostError(
                f"`{' '.join(argv)}` did not finish in {timeout:g} s. Look for a driver error in the kernel log."
            ) from None
        return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)

    def _worker_channel(self) -> socket.socket:
        with self._worker_lock:
            if self._worker and self._worker[0].poll() is not None:
                self._worker[1].close()
                self._worker = None
            if not self._worker:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    # Its own session and no shared output: a blocked child must miss Ctrl-C, and hold no pipe open.
                    process = subprocess.Popen(
                        [sys.executable, "-I", "-S", str(_WORKER)],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        cwd="/",
                        start_new_session=True,
                    )
                self._worker = process, ours
            return self._worker[1]

    def _in_child(self, relative: str, flags: int, request: bytes, marker: Path, timeout: float) -> bytes:
        with contextlib.ExitStack() as kept:
            lock = kept.enter_context(open(marker, "ab", buffering=0))
            answers, answer_end = os.pipe()
            kept.callback(os.close, answers)
            with contextlib.ExitStack() as sent:
                sent.callback(os.close, answer_end)
                target = os.open(self._prefix + relative, flags)
                sent.callback(os.close, target)
                # Locked here and handed over, so there is no moment at which a write is on its way unmarked.
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.utime(lock.fileno())
                socket.send_fds(self._worker_channel(), [request], [target, lock.fileno(), answer_end])
            poller = select.poll()
            poller.register(answers, select.POLLIN)
            if not poller.poll(timeout * 1000):
                raise BlockedError(relative)
            answer = os.read(answers, 8192)
            fcntl.flock(lock, fcntl.LOCK_UN)  # the child may not have ended yet
        code = answer[0] if answer else errno.ECHILD
        if code:
            raise OSError(code, os.strerror(code), self._prefix + relative)
        return answer[1:]

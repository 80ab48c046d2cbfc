"""The one seam between our code and a machine: its files, its sysfs writes and its programs."""

import array
import contextlib
import errno
import fcntl
import os
import socket
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpu_fabric.clock import Clock

if TYPE_CHECKING:
    from subprocess import CompletedProcess

__all__ = ["LAB_FOLDER", "BlockedError", "Host", "HostError"]

LAB_FOLDER = ".gpu-fabric-lab"  # a host root that has it is simulated
_PROGRAM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_START_SECONDS = 120
_WORKER = Path(__file__).with_name("_sysfs_worker.py")


class HostError(Exception):
    """The machine cannot do what was asked. The message gives the cause and the fix."""


class BlockedError(Exception):
    """A read or write passed its deadline. It cannot be cancelled, and goes on in a child process or a thread."""


class Host:
    """A machine whose `sys`, `proc`, `dev` and `lib/modules` lie under `root`. Threads may share one."""

    def __init__(self, root: Path | str = "/") -> None:
        self.root = Path(root).absolute()
        self.clock = Clock()
        self.kubelet_dir = "/var/lib/kubelet"  # the kubelet's --root-dir, as the machine itself sees it
        self._prefix = str(self.root).rstrip("/") + "/"
        self.may_fork = False  # has no effect; kept for the programs that set it
        self._worker: socket.socket | None = None
        self._idle_children: list[socket.socket] = []
        self._worker_lock = threading.Lock()
        self._late_reads: dict[str, threading.Thread] = {}

    def path(self, relative: str) -> Path:
        return self.root / relative.lstrip("/")

    def read(self, relative: str, *, limit: int = sys.maxsize) -> str | None:
        """A file's text without the space around it, or None if it cannot be read. `limit` is in bytes."""
        try:
            descriptor = os.open(self._prefix + relative, os.O_RDONLY)
            try:
                data = b""
                while chunk := os.read(descriptor, min(65536, limit - len(data))):
                    data += chunk
            finally:
                os.close(descriptor)
        except OSError:
            return None
        return data.decode(errors="replace").strip()

    def read_register(self, relative: str, offset: int, size: int, *, timeout: float) -> bytes | None:
        """Just these bytes of a file that asks a device, or None if it cannot be read.

        Raises BlockedError after `timeout`, in which an earlier read of the file must have returned too.
        """
        if earlier := self._late_reads.pop(relative, None):
            self._await_read(relative, earlier, timeout)
        result = []

        def read() -> None:
            with contextlib.suppress(OSError), open(self._prefix + relative, "rb", buffering=0) as file:
                result.append(os.pread(file.fileno(), size, offset))

        # A thread will do, where a bind needs a child: the kernel gives up on a device by itself.
        thread = threading.Thread(target=read, name="gpu-fabric-register", daemon=True)
        thread.start()
        self._await_read(relative, thread, timeout)
        return result[0] if result else None

    def link(self, relative: str) -> str | None:
        """The last part of a symbolic link's target, or None if there is no link."""
        target = self.link_target(relative)
        return target and target.rstrip("/").rpartition("/")[2]

    def link_target(self, relative: str) -> str | None:
        try:
            return os.readlink(self._prefix + relative)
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
        """`read` for a file that may block. Its deadline and marker work as in `write_in_child`."""
        return self._in_child(relative, os.O_RDONLY, b"r", marker, timeout).decode(errors="replace").strip()

    def is_blocked(self, marker: Path, *, grace: float = 0) -> bool:
        """Whether a child still holds `marker`. Waits until its read or write is `grace` seconds old."""
        try:
            descriptor = os.open(marker, os.O_RDONLY)
        except OSError:
            return False
        try:
            age = max(0, time.time() - os.fstat(descriptor).st_mtime)
            deadline = self.clock.monotonic() + grace - age
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    return False
                if self.clock.monotonic() >= deadline:
                    return True
                self.clock.sleep(0.05)
        finally:
            os.close(descriptor)

    def start_children(self, count: int) -> None:
        """Start idle children until there are `count`, so that a lack of processes shows before the first write."""
        children = [self._request_child() for _ in range(count - len(self._idle_children))]
        self._idle_children += map(_once_started, children)

    def stop_worker(self) -> None:
        """Let the children, and the process that forks them, end. One that is blocked lives on."""
        with self._worker_lock:
            for channel in filter(None, (*self._idle_children, self._worker)):
                channel.close()
            self._worker, self._idle_children = None, []

    def run(self, argv: Sequence[str], *, root: str = "/", timeout: float = 60) -> "CompletedProcess[str]":
        """Run one of the host's programs, chrooted to `root` under the host root.

        A program that cannot be found or started gives status 127, as in a shell. Raises HostError after `timeout`.
        """
        import shutil  # here, since most runs of the binder start no program
        import subprocess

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

    def run_helper(self, script: Path, arguments: Sequence[str], *, timeout: float) -> "CompletedProcess[str]":
        """Run a script of ours in a bare Python, outside the host's root. Otherwise as `run`."""
        return Host("/").run([sys.executable, "-I", "-S", str(script), *arguments], timeout=timeout)

    def _await_read(self, relative: str, thread: threading.Thread, timeout: float) -> None:
        thread.join(timeout)
        if thread.is_alive():
            self._late_reads[relative] = thread
            raise BlockedError(relative)

    def _worker_channel(self) -> socket.socket:
        with self._worker_lock:
            if not self._worker:
                ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                with theirs:
                    pid = _spawn_worker(theirs)
                threading.Thread(target=_reap, args=[pid], name="gpu-fabric-reaper", daemon=True).start()
                self._worker = ours
            return self._worker

    def _take_child(self) -> socket.socket:
        with self._worker_lock:
            if self._idle_children:
                return self._idle_children.pop()
        return _once_started(self._request_child())

    def _request_child(self) -> socket.socket:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            try:
                _send(self._worker_channel(), b"+", theirs.fileno())
            except ConnectionError:  # the worker was killed, and an undo may depend on this write
                self.stop_worker()
                _send(self._worker_channel(), b"+", theirs.fileno())
        return ours

    def _in_child(self, relative: str, flags: int, request: bytes, marker: Path, timeout: float) -> bytes:
        with contextlib.ExitStack() as on_failure:
            with contextlib.ExitStack() as sent:
                target = os.open(self._prefix + relative, flags)
                sent.callback(os.close, target)
                lock = os.open(marker, os.O_WRONLY | os.O_CREAT, 0o644)
                sent.callback(os.close, lock)
                child = self._take_child()
                on_failure.callback(child.close)
                # Locked here and handed over, so there is no moment at which a write is on its way unmarked.
                fcntl.flock(lock, fcntl.LOCK_EX)
                os.utime(lock)
                _send(child, request, target, lock)
            child.settimeout(timeout)
            try:
                answer = child.recv(8192)
            except TimeoutError:
                raise BlockedError(relative) from None
            if not answer:
                raise OSError(errno.ECHILD, "The child process was killed", self._prefix + relative)
            on_failure.pop_all()
        with self._worker_lock:
            self._idle_children.append(child)
        if answer[0]:
            raise OSError(answer[0], os.strerror(answer[0]), self._prefix + relative)
        return answer[1:]


def _spawn_worker(channel: socket.socket) -> int:
    # Its own session and no shared output: a blocked child must miss Ctrl-C, and hold no pipe open.
    streams: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, channel.fileno(), 0)]
    streams += [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    argv = [sys.executable, "-I", "-S", str(_WORKER)]
    return os.posix_spawn(sys.executable, argv, os.environ, file_actions=streams, setsid=True)


def _once_started(child: socket.socket) -> socket.socket:
    """The child, once it says that it has started. A slow start must not count against a write's deadline."""
    child.settimeout(_START_SECONDS)
    with contextlib.suppress(TimeoutError):
        if child.recv(1):
            return child
    child.close()
    raise OSError(errno.ECHILD, "The child process did not start", str(_WORKER))


def _send(channel: socket.socket, message: bytes, *descriptors: int) -> None:
    # Not socket.send_fds, which drops its flags.
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
    channel.sendmsg([message], rights, socket.MSG_NOSIGNAL)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, 0)

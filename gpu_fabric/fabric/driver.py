"""What can be seen of NVIDIA's driver and the Fabric Manager beside it."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from subprocess import CompletedProcess
from typing import Self

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import config, files, paths
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host, HostError

_COMM = "nv-fabricmanage"  # the kernel keeps 15 characters
_VERSION = re.compile(r"\b\d{3,4}(?:\.\d{1,3}){1,2}\b")
_LIBRARY_FOLDERS = ("lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "lib64", "lib", "local/lib")
_LOG_TAIL_BYTES = 8192


@dataclass(frozen=True)
class Daemon:
    """A running Fabric Manager."""

    instance: str  # differs for every start
    config_path: str
    config: Mapping[str, str]  # that file as it is now
    resuming: bool  # it was started from its state file, and must be told which partitions are active

    @property
    def mode(self) -> str:
        return self.config.get(config.MODE) or "0"


class Driver:
    """The driver whose programs and libraries lie under `root`, a path on the host."""

    def __init__(self, host: Host, root: str) -> None:
        self.host, self.root = host, root
        self._pid = ""
        self._installed: tuple[object, str | None] = (None, None)

    @classmethod
    def find(cls, host: Host) -> Self:
        """The driver container's if one is up, else the host's own."""
        container = cls(host, paths.CONTAINER_DRIVER_ROOT)
        return container if container.path(paths.NVIDIA_SMI).exists() else cls(host, "/")

    def path(self, inside: str) -> Path:
        return files.resolve(self.host.path(self.root), inside)

    def version(self) -> str | None:
        match = _VERSION.search(self.host.read("sys/module/nvidia/version") or "")
        return match[0] if match else None

    def why_not_ready(self) -> str | None:
        if not self.host.exists("sys/module/nvidia"):
            return "the nvidia module is not loaded"
        if self.root == "/":
            return None
        if self.host.read(paths.DAEMONS_STATUS) not in (None, "Ready") or not self.path(paths.NVIDIA_SMI).exists():
            return "the driver container has not finished starting"
        return None

    def fabric_manager_version(self) -> str | None:
        """The version of the installed program, which is run again only when its file has changed."""
        stamp = files.stamp(self.path(paths.FABRIC_MANAGER))
        if stamp != self._installed[0]:
            match = _VERSION.search(self.run("nv-fabricmanager", "--version").stdout) if stamp else None
            self._installed = stamp, match[0] if match else None
        return self._installed[1]

    def library(self) -> Path:
        for name in ("libnvfm.so.1", "libnvfm.so"):
            for folder in _LIBRARY_FOLDERS:
                if (path := self.path(f"/usr/{folder}/{name}")).is_file():
                    return path
        fix = "Install the package nvidia-fabricmanager-dev" if self.root == "/" else "Use a newer driver image"
        raise FabricError(f"The driver under {self.root} has no libnvfm.so.1. {fix}.", Reason.LIBRARY_MISSING)

    def daemon(self) -> Daemon | None:
        if not self._is_fabric_manager(self._pid):
            self._pid = next(filter(self._is_fabric_manager, self.host.names("proc")), "")
        arguments = (self.host.read(f"proc/{self._pid}/cmdline") or "").split("\0") if self._pid else [""]
        if arguments == [""]:  # it has just ended
            self._pid = ""
            return None
        named = (value for flag, value in itertools.pairwise(arguments) if flag in ("-c", "--config"))
        path = next(named, paths.CONFIG)
        values = config.parse(files.read(self.path(path)) or "")
        started = (self.host.read(f"proc/{self._pid}/stat") or "").rpartition(")")[2].split()[19:20]
        resuming = values.get(config.RESTART) == "1" or not {"-r", "--restart"}.isdisjoint(arguments)
        return Daemon("/".join([self.host.boot_id(), self._pid, *started]), path, values, resuming)

    def how_to_restart(self) -> str:
        """How to restart Fabric Manager, as a sentence without its full stop."""
        if self.root == "/":
            return "To restart it, run `systemctl restart nvidia-fabricmanager` on the node"
        return "To restart it, kill nv-fabricmanager on the node; under the GPU Operator, delete its pod when idle"

    def last_logged_error(self) -> str:
        """The last error in Fabric Manager's log at its default place, without its time. Empty if there is none."""
        try:
            with open(self.host.path("var/log/fabricmanager.log"), "rb") as log:
                log.seek(max(0, log.seek(0, 2) - _LOG_TAIL_BYTES))
                errors = re.findall(r"\[(?:ERROR|FATAL)\] (?:\[tid \d+\] )?(.+)", log.read().decode(errors="replace"))
        except OSError:
            return ""
        return str(errors[-1]).strip()[:300] if errors else ""

    def reset_gpus(self) -> str | None:
        """Reset the GPUs that are on nvidia. Returns why not, on failure."""
        if not self.host.names("proc/driver/nvidia/gpus"):
            return None
        done = self.run("nvidia-smi", "-r", timeout=600)
        return f"`nvidia-smi -r` failed: {said(done)}" if done.returncode else None

    def run(self, *argv: str, timeout: float = 120) -> CompletedProcess[str]:
        try:
            return self.host.run(argv, root=self.root, timeout=timeout)
        except HostError as error:
            raise FabricError(str(error), Reason.WAITING_FOR_DRIVER, transient=True) from None

    def _is_fabric_manager(self, pid: str) -> bool:
        return pid.isdecimal() and self.host.read(f"proc/{pid}/comm") == _COMM


def said(done: CompletedProcess[str]) -> str:
    """The first line of a failed program's complaint."""
    first = (done.stderr.strip() or done.stdout.strip()).partition("\n")[0].rstrip(".")
    return first[:300] or f"status {done.returncode}"

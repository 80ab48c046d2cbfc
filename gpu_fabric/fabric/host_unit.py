"""Fabric Manager as the node image installs it: a systemd unit and its configuration file."""

import contextlib
from collections.abc import Mapping

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import config, files, paths, scripts
from gpu_fabric.fabric.driver import Driver, said
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import Host

UNIT = "nvidia-fabricmanager.service"

_DROP_INS = f"/etc/systemd/system/{UNIT}.d"
_SCRIPT = f"{_DROP_INS}/gpu-fabric.sh"
_DROP_IN = f"""\
# Written by gpu-fabric, which removes it when the node leaves its pool.
[Service]
ExecStartPre=/bin/sh {_SCRIPT}
RuntimeDirectoryPreserve=yes
"""
_DROP_IN_PATH = f"{_DROP_INS}/gpu-fabric.conf"
_HOOK = {_SCRIPT: scripts.BEFORE_UNIT_START, _DROP_IN_PATH: _DROP_IN}
_START_TIMEOUT = 900  # longer than the unit's own


class HostUnit:
    """The host's nvidia-fabricmanager unit. Every method raises FabricError on failure."""

    def __init__(self, host: Host) -> None:
        self._driver = Driver(host, "/")

    def config_text(self) -> str | None:
        """The text of fabricmanager.cfg, or None where Fabric Manager is not installed."""
        return files.read(self._driver.path(paths.CONFIG))

    def has_keys(self, keys: Mapping[str, str]) -> bool:
        values = {config.MODE: "0"} | config.parse(self.config_text() or "")
        return keys.items() <= values.items()

    def set_keys(self, keys: Mapping[str, str]) -> None:
        files.write(self._driver.path(paths.CONFIG), _with_keys(self.config_text() or "", keys))

    def restore(self, original: str, keys: Mapping[str, str]) -> None:
        """Undo `set_keys`: to the byte, unless someone has changed other lines since. Those changes stay."""
        current = self.config_text()
        if current is None or current == original:
            return
        if _with_keys(current, {}) != _with_keys(original, keys):
            before = config.parse(original)
            original = config.edit(current, {key: before.get(key) for key in (*keys, config.RESTART)})
        files.write(self._driver.path(paths.CONFIG), original)

    def has_hook(self) -> bool:
        return any(self._driver.path(path).exists() for path in _HOOK)

    def install_hook(self) -> None:
        """Make every start of the unit resume when there are partitions to resume, whoever starts it."""
        text = self.config_text() or ""
        if f"\n{config.RESTART}=" not in f"\n{text}":  # the script edits that line, spelt just so
            self.set_keys({})
        outdated = {path: text for path, text in _HOOK.items() if files.read(self._driver.path(path)) != text}
        for path, text in outdated.items():
            files.write(self._driver.path(path), text)
        if outdated:
            self._reload_if_needed()

    def remove_hook(self) -> None:
        for path in reversed(_HOOK):
            files.remove(self._driver.path(path))
        with contextlib.suppress(OSError):
            self._driver.path(_DROP_INS).rmdir()
        self._reload_if_needed()

    def is_active(self) -> bool:
        return self._driver.run("systemctl", "is-active", "--quiet", UNIT).returncode == 0

    def start(self) -> None:
        self._reload_if_needed()  # in case an agent died between writing the hook and reloading
        self._driver.run("systemctl", "reset-failed", UNIT)
        self._systemctl("start", UNIT)

    def stop(self) -> None:
        self._systemctl("stop", UNIT)

    def _reload_if_needed(self) -> None:
        """Reload for our drop-in alone: a reload takes the GPUs from containers that NVIDIA's legacy hook set up."""
        shown = self._driver.run("systemctl", "show", "--property=DropInPaths,NeedDaemonReload", UNIT).stdout.split()
        # An older systemd looks for new drop-ins in its cache, so NeedDaemonReload can miss one.
        loaded = any(word.endswith(_DROP_IN_PATH) for word in shown)
        written = self._driver.path(_DROP_IN_PATH).exists()
        if loaded != written or (written and "NeedDaemonReload=yes" in shown):
            self._systemctl("daemon-reload")

    def _systemctl(self, *arguments: str) -> None:
        done = self._driver.run("systemctl", *arguments, timeout=_START_TIMEOUT)
        if done.returncode:
            message = f"`systemctl {' '.join(arguments)}` failed: {said(done)}. See `journalctl -u {UNIT}`."
            raise FabricError(message, Reason.WAITING_FOR_FABRIC_MANAGER, transient=True)


def _with_keys(text: str, keys: Mapping[str, str]) -> str:
    return config.edit(text, {config.RESTART: "0", **keys})

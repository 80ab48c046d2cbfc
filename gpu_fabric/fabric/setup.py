"""What the agent changes about a node's Fabric Manager, recorded first so that it can be undone after any restart."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpu_fabric import store
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import config, files, paths
from gpu_fabric.fabric.driver import Driver
from gpu_fabric.fabric.errors import FabricError, StartError
from gpu_fabric.fabric.host_unit import HostUnit
from gpu_fabric.fabric.restarts import Restarts
from gpu_fabric.host import Host
from gpu_fabric.spec.fabric import FabricManagerSettings

# NVIDIA's defaults for the keys that put Fabric Manager in a mode with partitions.
_DEFAULTS = {config.MODE: "0", config.SOCKET: "", "STATE_FILE_NAME": "/var/tmp/fabricmanager.state"}
_RECORD_LOST = (
    f"The record of our changes to {paths.CONFIG} was lost. A release sets its mode, socket and state file to "
    "NVIDIA's defaults; check its other keys then."
)


@dataclass(frozen=True)
class _Changes:
    """What fabric-manager.json holds: our changes, and what was there before."""

    applied: dict[str, Any] | None  # the settings; None when the unit is stopped for a VM that gets the whole board
    was_active: bool | None = None  # the host's unit, before we first touched it
    original: str | None = None  # fabricmanager.cfg, before we first touched it
    keys: dict[str, str] = field(default_factory=dict)  # what we set in it
    outdated: str | None = None  # the instance that still runs with the old keys; "" if none ran
    reset_after: str = ""  # the NVLink5 instance whose start was followed by a GPU reset


class Setup:
    """Our changes to the host's Fabric Manager. `require_idle` raises FabricError while a GPU is in use.

    Their record has a copy beside the configuration file, so that they outlive the loss of the state folder.
    """

    def __init__(self, host: Host, state_dir: Path, require_idle: Callable[[], None]) -> None:
        self._path, self._require_idle = state_dir / "fabric-manager.json", require_idle
        self._unit, self._driver = HostUnit(host), Driver(host, "/")
        self._restarts = Restarts(host, state_dir)
        self._copy = self._driver.path(paths.SETUP_COPY)
        self.warnings: dict[str, str] = {}

    def differs_from(self, settings: FabricManagerSettings | None, *, whole_board: bool) -> bool:
        """Whether something was set up that must be undone before these settings can apply."""
        changes = self._load()
        if changes is None:
            return False
        return changes.applied != settings.applied if settings else not (whole_board and changes.applied is None)

    def source(self) -> str | None:
        """The source of the driver that was set up."""
        return self._source_if(lambda mode: True)

    def partitioned_source(self) -> str | None:
        """The source of the driver, if it was set up in a mode with partitions."""
        return self._source_if(lambda mode: mode != "0")

    def shared_source(self) -> str | None:
        """The source of the driver, if it was set up in shared mode."""
        return self._source_if(lambda mode: mode == "1")

    def begin(self, settings: FabricManagerSettings) -> None:
        self._save(self._load() or _Changes(settings.applied))  # which also puts back whichever file was lost

    def host_unit_is_active(self) -> bool:
        return self._unit.config_text() is not None and self._unit.is_active()

    def stop_for_passthrough(self) -> None:
        """Have the host's Fabric Manager let go of the switches."""
        if self._driver.daemon() and self.host_unit_is_active():
            self._require_idle()
            self._save(_Changes(None, was_active=True))
            self._unit.stop()

    def run_on_host(self, settings: FabricManagerSettings, *, nvlink5: bool) -> None:
        """Have the host's unit run with these settings. It is restarted only if it runs with others."""
        keys = config.with_partition_keys(settings.config)
        text = self._unit.config_text()
        if text is None:
            if keys == {config.MODE: "0"}:
                return  # an operating system that manages Fabric Manager in its own way
            message = f"The host has no {paths.CONFIG}. Install nvidia-fabricmanager, or use driver source container."
            raise FabricError(message, Reason.FABRIC_MANAGER_MISSING)
        changes = self._load() or _Changes(settings.applied)
        if changes.original is None:
            if self._unit.has_hook():  # so the file is not as it was found
                text, self.warnings["lost"] = _with_defaults(text), _RECORD_LOST
            changes = self._save(replace(changes, was_active=self._unit.is_active(), original=text, keys=keys))
        daemon = self._driver.daemon()
        if not self._unit.has_keys(keys):
            if daemon:
                self._require_idle()
            changes = self._save(replace(changes, outdated=daemon.instance if daemon else ""))
            self._unit.set_keys(keys)
        if settings.mode != "full-passthrough":
            self._unit.install_hook()
        if daemon and daemon.instance == changes.outdated:
            self._require_idle()
            self._unit.stop()
            daemon = None
        if daemon is None:
            if changes.outdated:
                self._reset_gpus()  # NVIDIA's order for a change: stop, reset, start
            elif self._restarts.has_run():
                self._try_reset()  # likewise; if it cannot be done, `Restarts` warns
            if changes.outdated is not None:
                changes = self._save(replace(changes, outdated=None))
            self._start()
        if nvlink5 and settings.mode == "shared-nvswitch":
            self._reset_after_cold_start(changes)

    def undo(self) -> None:
        """Leave the host's unit and its file as they were found, and read that back."""
        changes = self._load()
        warnings: dict[str, str] = {}
        if (changes is None or changes.original is None) and self._unit.has_hook():
            text = self._unit.config_text() or ""
            keys = {key: config.parse(text).get(key, default) for key, default in _DEFAULTS.items()}
            was_active = bool(changes and changes.was_active) or self._unit.is_active()
            changes = self._save(_Changes(None, was_active, _with_defaults(text), keys))
            warnings["lost"] = _RECORD_LOST
        if changes and changes.original is not None:
            if self._has_edited(changes) or self._unit.has_hook():
                self._require_idle()
                self._unit.stop()
                self._unit.remove_hook()
                self._unit.restore(changes.original, changes.keys)
                warnings |= self._read_back(changes)
                self._reset_gpus()
            elif not changes.was_active:
                self._require_idle()
                self._unit.stop()
        self.warnings = warnings
        if changes and changes.was_active and not self._driver.daemon():
            try:
                self._unit.start()
            except FabricError as error:  # the unit is the host's again, so this must not hold up the release
                self.warnings["start"] = str(error)
        if self._copy.exists():
            files.remove(self._copy)
        files.remove(self._path)

    def _read_back(self, changes: _Changes) -> dict[str, str]:
        """Warnings about what a stopped unit and a restored file still show of our changes."""
        warnings = {}
        before, now = config.parse(changes.original or ""), config.parse(self._unit.config_text() or "")
        if ours := [key for key, value in changes.keys.items() if now.get(key) == value != before.get(key)]:
            warnings["file"] = f"{paths.CONFIG} still has our {', '.join(ours)}. Find what rewrites it, and edit it."
        if self._driver.daemon():
            warnings["daemon"] = "A Fabric Manager that its unit did not start still runs with our settings. Stop it."
        return warnings

    def _has_edited(self, changes: _Changes) -> bool:
        before = {config.MODE: "0"} | config.parse(changes.original or "")
        return changes.keys[config.MODE] != "0" or not changes.keys.items() <= before.items()

    def _start(self) -> None:
        try:
            self._unit.start()
        except FabricError as error:
            raise StartError(str(error), error.reason, transient=error.transient) from None

    def _reset_after_cold_start(self, changes: _Changes) -> None:
        """NVLink5 GPUs keep stale partition state until they are reset with Fabric Manager up."""
        daemon = self._driver.daemon()
        if daemon and not daemon.resuming and daemon.instance != changes.reset_after:
            self._reset_gpus()
            self._save(replace(changes, reset_after=daemon.instance))

    def _reset_gpus(self) -> None:
        if failure := self._try_reset():
            self.warnings["reset"] = f"The GPUs were not reset, so reboot the node if NVLink fails. {failure}."

    def _try_reset(self) -> str | None:
        """Reset the GPUs if they are idle. Returns why not, on failure."""
        try:
            self._require_idle()
            failure = self._driver.reset_gpus()
        except FabricError as error:
            failure = str(error).rstrip(".")
        if not failure:
            self.warnings.pop("reset", None)
            self._restarts.forget()
        return failure

    def _source_if(self, has_mode: Callable[[str], bool]) -> str | None:
        applied = changes.applied if (changes := self._load()) else None
        return applied["source"] if applied and has_mode(applied["config"][config.MODE]) else None

    def _load(self) -> _Changes | None:
        return files.load(_FORMAT, self._path) or files.load(_FORMAT, self._copy)

    def _save(self, changes: _Changes) -> _Changes:
        files.save(_FORMAT, self._path, changes)
        if changes.was_active is not None:
            with contextlib.suppress(FabricError):  # where /usr is read-only, we have edited nothing there
                files.save(_FORMAT, self._copy, changes)
        return changes


def _with_defaults(text: str) -> str:
    return config.edit(text, {**_DEFAULTS, config.RESTART: "0"})


def _serialize(changes: _Changes) -> store.Document:
    return {
        "applied": changes.applied,
        "wasActive": changes.was_active,
        "original": changes.original,
        "keys": changes.keys,
        "outdated": changes.outdated,
        "resetAfter": changes.reset_after,
    }


def _parse(document: store.Document) -> _Changes:
    applied, original, keys = document["applied"], document["original"], dict(document["keys"])
    if applied is not None and not (applied["source"] and applied["config"][config.MODE]):
        raise ValueError("`applied` has no source or mode")
    if original is not None and not (isinstance(original, str) and keys[config.MODE]):
        raise ValueError("`original` is not text, or `keys` has no mode")
    return _Changes(applied, document["wasActive"], original, keys, document["outdated"], document["resetAfter"])


_FORMAT = store.Format(_parse, _serialize, indent=1)

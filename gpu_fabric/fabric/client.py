"""Fabric Manager's partition API, one child process for each call."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import config, files
from gpu_fabric.fabric.driver import Daemon, Driver, said
from gpu_fabric.fabric.errors import FabricError
from gpu_fabric.host import HostError

_HELPER = Path(__file__).with_name("nvfm.py")
_STILL_STARTING = (-8, -22)
_RETRY_DELAYS = (0.1, 0.3, 0.6)
_LOOK_AT_LOG = "Look at /var/log/fabricmanager.log"

# By libnvfm's code: NVIDIA's name for it and what to make of it.
_MEANINGS = {
    -1: ("BADPARAM", "It does not know that partition or those virtual functions. Check `gpu-fabric fabric list`"),
    -3: ("NOT_SUPPORTED", "It runs in a mode without that call. Check FABRIC_MODE, and restart it after a change"),
    -4: ("UNINITIALIZED", "The address may be its internal one. Check FM_CMD_UNIX_SOCKET_PATH"),
    -5: ("TIMEOUT", "Try again"),
    -6: ("VERSION_MISMATCH", "This libnvfm has other data layouts than gpu-fabric knows. Upgrade gpu-fabric"),
    -7: ("IN_USE", _LOOK_AT_LOG),
    -8: ("NOT_CONFIGURED", "It is still starting. Try again"),
    -9: ("CONNECTION_NOT_VALID", "It cannot be reached there. Check that it runs, and restart it if its file changed"),
    -10: ("NVLINK_ERROR", f"A link could not be trained. {_LOOK_AT_LOG}"),
    -22: ("NOT_READY", "It is still starting. Try again"),
}
_TRANSIENT = (*_STILL_STARTING, -5, -9)
_WRONG_ADDRESS = (-4, -9)


@dataclass(frozen=True)
class Row:
    """One partition as Fabric Manager lists it. Its `pciBusId` is unreliable, so only the module IDs are kept."""

    id: int
    modules: tuple[int, ...]
    active: bool


class Client:
    """A client of one Fabric Manager. Every method returns the table as it is afterwards, or raises FabricError."""

    def __init__(self, driver: Driver, daemon: Daemon, timeout: float = 30) -> None:
        self._host, self._library, self._timeout = driver.host, driver.library(), timeout
        self._how_to_restart = driver.how_to_restart()
        values = daemon.config
        if socket := values.get(config.SOCKET):
            self._address, self._where = str(files.resolve(driver.host.root, socket)), socket
        else:
            port = values.get("FM_CMD_PORT_NUMBER") or "6666"
            self._address = self._where = f"{values.get('FM_CMD_BIND_INTERFACE') or '127.0.0.1'}:{port}"

    def table(self) -> list[Row]:
        return self._rows(self._ask("list"))

    def resume(self, ids: Sequence[int]) -> list[Row]:
        """Tell a Fabric Manager that was started from its state file which partitions are active."""
        return self._rows(self._ask("resume", *map(str, ids)))

    def set_active(self, partition: int, active: bool, vfs: Sequence[str] = ()) -> list[Row]:
        """Activate or deactivate a partition.

        The table read back decides whether it worked, since releases differ in their code for "already so".
        """
        answer = self._ask("activate" if active else "deactivate", str(partition), *vfs)
        if any(row["id"] == partition and row["active"] == active for row in answer.get("partitions", ())):
            answer.pop("code", None)
        elif "code" not in answer:
            state = "inactive" if active else "active"
            raise FabricError(f"Fabric Manager agreed, yet lists partition {partition} as {state}. {_LOOK_AT_LOG}.")
        return self._rows(answer)

    def _ask(self, *request: str) -> dict[str, Any]:
        answer = self._ask_once(request)
        for delay in _RETRY_DELAYS:
            if answer.get("code") in _STILL_STARTING:
                self._host.clock.sleep(delay)
                answer = self._ask_once(request)
        return answer

    def _ask_once(self, request: Sequence[str]) -> dict[str, Any]:
        try:
            done = self._host.run_helper(_HELPER, [str(self._library), self._address, *request], timeout=self._timeout)
        except HostError:
            message = f"Fabric Manager gave no answer in {self._timeout:g} s at {self._where}. {_LOOK_AT_LOG}."
            message = f"{message} {self._how_to_restart}."
            raise FabricError(message, Reason.WAITING_FOR_FABRIC_MANAGER, transient=True) from None
        if done.returncode:
            cause = f"signal {-done.returncode}" if done.returncode < 0 else said(done)
            message = f"{self._library.name} crashed ({cause}). Check that it belongs to this Fabric Manager."
            raise FabricError(message, Reason.WAITING_FOR_FABRIC_MANAGER, transient=True)
        answer: dict[str, Any] = json.loads(done.stdout)
        if "unusable" in answer:
            message = f"Cannot use {self._library}: {answer['unusable']}. Install nvidia-fabricmanager-dev again."
            raise FabricError(message, Reason.LIBRARY_MISSING)
        return answer

    def _rows(self, answer: dict[str, Any]) -> list[Row]:
        if code := answer.get("code"):
            name, advice = _MEANINGS.get(code, ("", _LOOK_AT_LOG))
            who = f"Fabric Manager at {self._where}" if code in _WRONG_ADDRESS else "Fabric Manager"
            message = f"{who} answered {answer['function']} with {f'{name} ({code})' if name else code}."
            reason = Reason.WAITING_FOR_FABRIC_MANAGER if code in _TRANSIENT else Reason.FABRIC_MANAGER_ERROR
            raise FabricError(f"{message} {advice}.", reason, transient=code in _TRANSIENT, code=code)
        rows = (Row(row["id"], tuple(row["modules"]), row["active"]) for row in answer["partitions"])
        return sorted(rows, key=lambda row: row.id)

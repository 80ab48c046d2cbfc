"""Keeping the agent's loop moving while Fabric Manager takes its time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

from gpu_fabric.fabric import FabricError
from gpu_fabric.outcome import Outcome

_PROMPT_SECONDS = 10
_BUSY = Outcome("working", "FabricManagerBusy", "Waiting for a restart, a GPU reset or an answer of Fabric Manager.")


class OneAtATime:
    """Runs steps in a thread, because starting Fabric Manager or resetting GPUs can take minutes."""

    def __init__(self) -> None:
        self._running: tuple[object, Future[Outcome]] | None = None

    def run(self, key: object, step: Callable[[], Outcome]) -> Outcome:
        """The step's outcome, or `working` while it or an earlier one still runs. Equal keys mean the same step."""
        while True:
            running_key, future = self._running = self._running or (key, _start(step))
            if not wait([future], _PROMPT_SECONDS).done:
                return _BUSY
            self._running = None
            if running_key == key:
                return future.result()


class Wait:
    """One configurable wait: `working` until it is over, then `failed` until what it waits for comes."""

    def __init__(self, setting: str) -> None:
        self._setting = setting
        self._since: float | None = None

    def end(self) -> None:
        self._since = None

    def outcome(self, error: FabricError, seconds: int, detail: str = "") -> Outcome:
        self._since = self._since or time.monotonic()
        if time.monotonic() - self._since < seconds:
            return Outcome("working", error.reason, str(error))
        reason = f"{error.reason.removeprefix('WaitingFor')}Timeout" if "WaitingFor" in error.reason else error.reason
        return Outcome("failed", reason, f"{error}{detail} Waited {seconds} s (fabricManager.{self._setting}).")


def _start(step: Callable[[], Outcome]) -> Future[Outcome]:
    future: Future[Outcome] = Future()

    def run() -> None:
        try:
            future.set_result(step())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="fabric", daemon=True).start()  # a daemon, so that the agent can stop at once
    return future

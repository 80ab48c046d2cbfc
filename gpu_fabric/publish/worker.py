"""A background job that runs on request, and repeats for as long as it asks to."""

import logging
import threading
from collections.abc import Callable

from gpu_fabric.clock import Clock

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0
_CLOSE_SECONDS = 5.0


class Worker:
    """A thread that exists only while `job` has work. `job` returns the seconds until its next run, or None."""

    def __init__(self, name: str, clock: Clock, job: Callable[[], float | None]) -> None:
        self._name, self._clock, self._job = name, clock, job
        self._lock = threading.Lock()
        self._requested = threading.Event()
        self._idle = threading.Event()
        self._idle.set()
        self._closed = False

    def run_soon(self) -> None:
        with self._lock:
            self._requested.set()
            if self._idle.is_set() and not self._closed:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
                self._idle.clear()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._requested.set()
        self._clock.wait(self._idle, _CLOSE_SECONDS)

    def _run(self) -> None:
        delay: float | None = None
        while True:
            if delay is not None:
                self._clock.wait(self._requested, delay)
            with self._lock:
                if self._closed or (delay is None and not self._requested.is_set()):
                    self._idle.set()
                    return
                self._requested.clear()
            try:
                delay = self._job()
            except Exception:
                _log.exception("%s failed, and will be tried again", self._name)
                delay = _RETRY_SECONDS

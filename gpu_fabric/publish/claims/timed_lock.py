"""A lock whose timeout runs on a `Clock`."""

import contextlib
import threading
from collections.abc import Iterator

from gpu_fabric.clock import Clock


class TimedLock:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._guard, self._free = clock, threading.Lock(), threading.Event()
        self._free.set()

    @contextlib.contextmanager
    def held(self, seconds: float | None = None) -> Iterator[None]:
        """Raises TimeoutError."""
        started = self._clock.monotonic()
        while not self._take():
            left = None if seconds is None else max(0, started + seconds - self._clock.monotonic())
            if not self._clock.wait(self._free, left):
                raise TimeoutError
        try:
            yield
        finally:
            self._free.set()

    def _take(self) -> bool:
        with self._guard:
            if not self._free.is_set():
                return False
            self._free.clear()
            return True

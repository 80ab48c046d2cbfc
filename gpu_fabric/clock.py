"""The source of time for every deadline and delay, so that a test can replace it."""

import threading
import time


class Clock:
    def monotonic(self) -> float:
        return time.monotonic()

    def time(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait(self, event: threading.Event, seconds: float | None) -> bool:
        """Whether `event` was set before `seconds` had passed."""
        return event.wait(seconds)

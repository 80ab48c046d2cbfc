"""Clocks that a test can put forward, in place of waiting or of shortening our delays."""

import threading
import time

from gpu_fabric.clock import Clock


class SkippingClock(Clock):
    """It runs like the real one, since threads and sockets do, and `skip` adds to it. A sleep is mostly skipped."""

    def __init__(self):
        self._skipped, self._lock = 0.0, threading.Lock()

    def skip(self, seconds):
        with self._lock:
            self._skipped += seconds

    def monotonic(self):
        return time.monotonic() + self._skipped

    def time(self):
        return time.time() + self._skipped

    def sleep(self, seconds):
        self.skip(seconds)
        time.sleep(min(seconds, 0.2) / 10)  # for the other threads, which the caller may be waiting for

    def wait(self, event, seconds):
        if seconds is None:
            return event.wait()
        end = self.monotonic() + seconds
        while not event.wait(0.01):
            if self.monotonic() >= end:
                return False
        return True


class WaitingClock(Clock):
    """It stands still, but for waits and for a test that sets `now`. One thread may use it."""

    now = 0.0

    def monotonic(self):
        return self.now

    def wait(self, event, seconds):
        self.now += seconds
        return event.is_set()

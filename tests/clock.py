"""A clock that a test can put forward, in place of waiting or of shortening our delays."""

import time

from gpu_fabric.clock import Clock


class SkippingClock(Clock):
    """It runs like the real one, since threads and sockets do, and `skip` adds to it. Its own sleeps are skipped."""

    def __init__(self):
        self._skipped = 0.0

    def skip(self, seconds):
        self._skipped += seconds

    def monotonic(self):
        return time.monotonic() + self._skipped

    def time(self):
        return time.time() + self._skipped

    def sleep(self, seconds):
        self.skip(seconds)

    def wait(self, event, seconds):
        if seconds is None:
            return event.wait()
        end = self.monotonic() + seconds
        while not event.wait(0.01):
            if self.monotonic() >= end:
                return False
        return True

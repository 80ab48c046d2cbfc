"""Runs any number of threads one at a time, in virtual time and in an order that depends on the seed alone."""

import contextlib
import heapq
import itertools
import random

import greenlet

from gpu_fabric.clock import Clock

_EPOCH = 1_800_000_000.0
_MOST_STEPS_AT_ONE_TIME = 100_000


class Process:
    """Threads that end together. `skew` is how far its machine's clock is ahead."""

    def __init__(self, name, skew=lambda: 0.0):
        self.name, self.skew = name, skew
        self.alive = True
        self.at_exit = []

    def kill(self):
        """As SIGKILL: no thread of it takes another step, and no `finally` runs."""
        if self.alive:
            self.alive = False
            for close in self.at_exit:
                close()


class Scheduler:
    """Its creator is a thread like any other, and gets the exception of any thread that fails."""

    def __init__(self, seed):
        self.now = 0.0
        self.random = random.Random(seed)
        self._due = []
        self._serial = itertools.count()
        self._threads = {}
        self._closing = False
        self._main = greenlet.getcurrent()
        self._main.process, self._main.turn = Process("storm"), None
        self._hub = greenlet.greenlet(self._dispatch)

    @property
    def process(self):
        return greenlet.getcurrent().process

    def spawn(self, work, process=None):
        def run():
            try:
                work()
            except Exception as error:
                self.fail(error)
            finally:
                del self._threads[thread]

        thread = greenlet.greenlet(run, self._hub)
        thread.process, thread.turn = process or self.process, next(self._serial)
        self._threads[thread] = None
        self._resume(thread, thread.turn, self.now)

    def block(self, waiters, seconds=None):
        """Wait until `wake(waiters)`, or for `seconds`. Whether it was woken."""
        if self._closing:
            raise greenlet.GreenletExit
        thread = greenlet.getcurrent()
        entry = thread, turn = thread, next(self._serial)
        thread.turn = turn
        waiters.append(entry)
        if seconds is not None:
            self._resume(thread, turn, self.now + max(seconds, 0))
        self._hub.switch()
        if timed_out := entry in waiters:
            waiters.remove(entry)
        return not timed_out

    def wake(self, waiters):
        for thread, turn in waiters:
            self._resume(thread, turn, self.now)
        waiters.clear()

    def sleep(self, seconds):
        self.block([], seconds)

    def lag(self, most):
        """The time that a request takes, during which other threads run."""
        self.sleep(self.random.uniform(most / 10, most))

    def wait_for(self, condition, seconds, every=0.5):
        """Whether `condition` came to hold in time."""
        end = self.now + seconds
        while not (holds := condition()) and self.now < end:
            self.sleep(every)
        return holds

    @contextlib.contextmanager
    def acting_as(self, process):
        """Threads and sockets that are made meanwhile belong to `process`."""
        thread = greenlet.getcurrent()
        before, thread.process = thread.process, process
        try:
            yield
        finally:
            thread.process = before

    def fail(self, error):
        """Raise `error` in the scheduler's creator, past whatever would catch it in this thread."""
        if greenlet.getcurrent() is self._main:
            raise error
        if not self._closing:
            self._hub.switch(error)

    def close(self):
        """Unwind every thread, so that its files are closed."""
        self._closing = True
        while self._threads:
            thread = next(iter(self._threads))
            if thread:
                thread.parent = self._main
                thread.throw()
            self._threads.pop(thread, None)

    def _resume(self, thread, turn, at):
        heapq.heappush(self._due, (at, self.random.random(), next(self._serial), thread, turn))

    def _dispatch(self):
        steps = 0
        while True:
            at, _, _, thread, turn = heapq.heappop(self._due)
            if thread.turn != turn or not thread.process.alive:
                continue
            steps = steps + 1 if at == self.now else 0
            self.now, thread.turn = at, None
            error = thread.switch()
            if steps > _MOST_STEPS_AT_ONE_TIME:
                error, steps = RuntimeError(f"{thread.process.name} spins without waiting"), 0
            if isinstance(error, Exception):
                self._main.turn = None
                self._main.throw(error)


class VirtualClock(Clock):
    """The scheduler's time. The time of day is that of the caller's machine."""

    def __init__(self, scheduler):
        self._scheduler = scheduler

    def monotonic(self):
        return 1000 + self._scheduler.now

    def time(self):
        return _EPOCH + self._scheduler.now + self._scheduler.process.skew()

    def sleep(self, seconds):
        self._scheduler.sleep(seconds)

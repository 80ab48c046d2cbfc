"""What our code uses of `threading`, `concurrent.futures` and `fcntl`, on the scheduler."""

import contextlib
import fcntl
from types import SimpleNamespace

import greenlet


def threading_on(scheduler):
    """A stand-in for the module `threading`."""

    class Event:
        def __init__(self):
            self._set, self._waiters = False, []

        def is_set(self):
            return self._set

        def set(self):
            self._set = True
            scheduler.wake(self._waiters)

        def clear(self):
            self._set = False

        def wait(self, timeout=None):
            return self._set or scheduler.block(self._waiters, timeout)

    class Lock:
        reentrant = False

        def __init__(self):
            self.owner, self.depth, self._waiters = None, 0, []

        def acquire(self, blocking=True, timeout=-1):
            me, end = greenlet.getcurrent(), scheduler.now + timeout
            while self.depth and not (self.reentrant and self.owner is me):
                if not blocking or not scheduler.block(self._waiters, None if timeout < 0 else end - scheduler.now):
                    return False
            self.owner, self.depth = me, self.depth + 1
            return True

        def release(self, *_):
            self.depth -= 1
            if not self.depth and self._waiters:
                scheduler.wake(self._waiters)

        __enter__, __exit__ = acquire, release

    class RLock(Lock):
        reentrant = True

    class Condition(RLock):
        def __init__(self):
            super().__init__()
            self._sleepers = []

        def notify_all(self):
            scheduler.wake(self._sleepers)

        def wait(self, timeout=None):
            depth, self.depth = self.depth, 1
            self.release()
            notified = scheduler.block(self._sleepers, timeout)
            self.acquire()
            self.depth = depth
            return notified

        def wait_for(self, predicate, timeout=None):
            start = scheduler.now
            while not (holds := predicate()):
                if not self.wait(None if timeout is None else start + timeout - scheduler.now):
                    return predicate()
            return holds

    class Thread:
        def __init__(self, target, name="", args=(), daemon=False):
            self._work, self._started, self._ended = lambda: target(*args), False, Event()

        def start(self):
            self._started = True
            scheduler.spawn(lambda: (self._work(), self._ended.set()))

        def is_alive(self):
            return self._started and not self._ended.is_set()

        def join(self, timeout=None):
            self._ended.wait(timeout)

    return SimpleNamespace(Event=Event, Lock=Lock, RLock=RLock, Condition=Condition, Thread=Thread)


def executor_on(threading):
    """A stand-in for `ThreadPoolExecutor`, with a thread for each call."""

    class Executor(contextlib.AbstractContextManager):
        def __init__(self, *_, **__):
            pass

        def __exit__(self, *_):
            return None

        def map(self, function, items):
            answers = {}

            def call(index, item):
                answers[index] = function(item)

            threads = [threading.Thread(call, args=each) for each in enumerate(items)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return [answers[index] for index in range(len(threads))]

    return Executor


def fcntl_on(scheduler):
    """A stand-in for `fcntl`. A wait for a lock lets other threads run, and a killed process loses its locks."""
    owners = {}

    def unlock_all(process):
        for descriptor in [each for each, owner in owners.items() if owner is process]:
            with contextlib.suppress(OSError):  # it has been closed
                fcntl.flock(descriptor, fcntl.LOCK_UN)

    lockers = set()

    def flock(descriptor, operation):
        while True:
            try:
                fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
                scheduler.sleep(0.1)
        process = owners[descriptor] = scheduler.process
        if process not in lockers:
            lockers.add(process)
            process.at_exit.append(lambda: unlock_all(process))

    return SimpleNamespace(**vars(fcntl) | {"flock": flock})

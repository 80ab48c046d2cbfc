"""When to ask again after a request has failed, so that thousands of agents let an API server recover."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gpu_fabric.clock import Clock
from gpu_fabric.kube.api import ApiError

# Every agent has watches, but few have anything to write. A cordon must still arrive well within a minute.
AGENT_WATCH_RETRY_SECONDS = 30.0
_WRITE_RETRY_SECONDS = (1.0, 15.0)


class Retries:
    """Each pause is about as long as the failures have lasted, so a timeout counts for more than a quick refusal."""

    def __init__(self, clock: Clock, shortest: float, longest: float) -> None:
        self._clock, self._shortest, self._longest = clock, shortest, longest
        self._failing_since: float | None = None

    def failed(self) -> float:
        """The seconds to wait. They vary, or all who failed together would come back together."""
        now = self._clock.monotonic()
        if self._failing_since is None:
            self._failing_since = now
        return min(max(now - self._failing_since, self._shortest), self._longest) * random.uniform(0.5, 1)

    def recovered(self) -> None:
        self._failing_since = None


class HeldBackError(ApiError):
    """A request was not sent, since one like it has just failed with this code and message."""


class Gate:
    """Holds back one kind of request while the API server is down or overloaded, however often it is tried.

    Thread-safe. A refusal holds nothing back: it is about one request, and the next may differ.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock, self._retries = clock, Retries(clock, *_WRITE_RETRY_SECONDS)
        self._lock = threading.Lock()
        self._opens_at = 0.0
        self._failure: tuple[int, str] | None = None

    @property
    def seconds_closed(self) -> float:
        return max(0.0, self._opens_at - self._clock.monotonic()) if self._failure else 0.0

    @contextmanager
    def request(self) -> Iterator[None]:
        with self._lock:
            if self._failure and self.seconds_closed:
                raise HeldBackError(*self._failure)
        try:
            yield
        except ApiError as error:
            self._note(error if error.code in (0, 429) or error.code >= 500 else None)
            raise
        self._note(None)

    def _note(self, trouble: ApiError | None) -> None:
        with self._lock:
            if trouble:
                self._opens_at = self._clock.monotonic() + self._retries.failed()
                self._failure = trouble.code, str(trouble)
            else:
                self._retries.recovered()
                self._failure = None

"""A background job that runs when asked, and again when it asks."""

import logging
import threading
from collections.abc import Callable

_log = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


class Worker:
    """`job` returns the seconds until its next run, or None to rest. A resting worker has no thread."""

    def __init__(self, name: str, job: Callable[[], float | None]) -> None:
        self._name = name
        self._job = job
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._asked = False
        self._closed = False

    def kick(self) -> None:
        with self._changed:
            self._asked = True
            self._changed.notify()
            if self._thread is None and not self._closed:
                self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                self._thread.start()

    def close(self, seconds: float = 5.0) -> None:
        with self._changed:
            self._closed, thread = True, self._thread
            self._changed.notify()
        if thread is not None:
            thread.join(seconds)

    def _run(self) -> None:
        pause: float | None = None
        while True:
            with self._changed:
                if pause is not None:
                    self._changed.wait_for(lambda: self._asked or self._closed, pause)
                if self._closed or (pause is None and not self._asked):
                    self._thread = None
                    return
                self._asked = False
            try:
                pause = self._job()
            except Exception:
                _log.exception("%s failed, and will be tried again", self._name)
                pause = _RETRY_SECONDS

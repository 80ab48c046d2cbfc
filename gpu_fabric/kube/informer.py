"""A local copy of some objects, kept current by a watch."""

import logging
import math
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar, overload

from gpu_fabric.clock import Clock
from gpu_fabric.kube.api import WATCH_GRACE_SECONDS, Api, ApiError, Object
from gpu_fabric.kube.kinds import Kind
from gpu_fabric.kube.retries import Retries

_log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.2
_LONGEST_RETRY_SECONDS = 5.0
_STEADY_SECONDS = 5.0  # a list whose watch fails sooner is no recovery
_ABSENT_SECONDS = 10.0
_MISSING_SECONDS = 1.0  # an update that restores a CRD reads the pools soon after
_DELETE_SECONDS = 2.0
# Short, since only the end of a watch tells a quiet server from one that is cut off.
_WATCH_SECONDS = (25, 35)

_T = TypeVar("_T")


class _Cached(NamedTuple):
    version: int
    uid: str | None
    deleting: bool
    value: Any


class Informer(Generic[_T]):
    """A cache of one kind. It lists, then watches; after any break, or 45 s of silence, it lists again.

    Objects are keyed by name, or by namespace/name when the informer spans namespaces. Readers must not change them.
    `trim` makes what is kept of each, such as a view, and a change that it hides wakes nobody.

    An `optional` kind counts as empty while its CRD is not installed, and an object that `trim` fails on is left out.
    Of any other kind no object may seem to have gone, so there such a failure counts as a break.
    """

    @overload
    def __init__(
        self: "Informer[Object]",
        api: Api,
        kind: Kind,
        on_change: Callable[[], None],
        *,
        namespace: str = "",
        optional: bool = False,
        trim: None = None,
        clock: Clock | None = None,
        **selectors: str,
    ) -> None: ...

    @overload
    def __init__(
        self,
        api: Api,
        kind: Kind,
        on_change: Callable[[], None],
        *,
        namespace: str = "",
        optional: bool = False,
        trim: Callable[[Object], _T],
        clock: Clock | None = None,
        **selectors: str,
    ) -> None: ...

    def __init__(
        self,
        api: Api,
        kind: Kind,
        on_change: Callable[[], None],
        *,
        namespace: str = "",
        optional: bool = False,
        trim: Callable[[Object], _T] | None = None,
        clock: Clock | None = None,
        **selectors: str,
    ) -> None:
        self.kind = kind
        self.watch_seconds = _WATCH_SECONDS  # the least and the most that one watch lasts
        self.longest_retry_seconds = _LONGEST_RETRY_SECONDS
        self._api = api
        self._on_change = on_change
        self._namespace = namespace
        self._optional = optional
        self._trim = trim
        self._clock = clock or Clock()
        self._selectors = selectors
        self._cache: dict[str, _Cached] = {}
        self._version = 0
        self._listing = False
        self._remembered: dict[str, _Cached] = {}  # our own writes during a list, which it may be too old for
        self._lock = threading.Condition()
        self._stopped = threading.Event()
        self._current = False
        self._absent = False

    def start(self) -> "Informer[_T]":
        threading.Thread(target=self._run, name=f"watch-{self.kind.plural}", daemon=True).start()
        return self

    def stop(self) -> None:
        self._stopped.set()

    @property
    def current(self) -> bool:
        """False from a break until the next list has arrived."""
        return self._current

    @property
    def absent(self) -> bool:
        """Whether the API server does not know the kind. Only an optional one is then `current`."""
        return self._absent

    def objects(self) -> dict[str, _T]:
        with self._lock:
            return {key: each.value for key, each in self._cache.items() if each.value is not None}

    def get(self, key: str) -> _T | None:
        with self._lock:
            return self._cache[key].value if key in self._cache else None

    def read(self) -> Iterator[tuple[str, _T]]:
        """The objects with their keys, straight from the API server. It needs no `start`, and keeps nothing."""
        try:
            for page in self._api.pages(self.kind, self._namespace, **self._selectors):
                for item in page["items"]:
                    if (value := self._cached(item).value) is not None:
                        yield self._key(item), value
        except ApiError as error:
            if error.code != 404 or not self._optional:
                raise

    def remember(self, obj: Object) -> None:
        """Take in the answer to our own write, so that the next reader does not act on the object as it was before."""
        with self._lock:
            if _version_of(obj) > self._version:
                self._store(obj)
                if self._listing:
                    self._remembered[self._key(obj)] = self._cache[self._key(obj)]

    def await_change(self, key: str, uid: str) -> None:
        """Give the watch a moment to show our own delete, for the same reason."""

        def shown() -> bool:
            known = self._cache.get(key)
            return known is None or known.uid != uid or known.deleting

        with self._lock:
            self._lock.wait_for(shown, _DELETE_SECONDS)

    def _list(self) -> None:
        with self._lock:
            self._listing, self._remembered = True, {}
        listed: dict[str, _Cached] = {}
        version = 0
        try:
            for page in self._api.pages(self.kind, self._namespace, **self._selectors):
                version = _version_of(page)
                listed |= {self._key(item): self._cached(item) for item in page["items"]}
        except ApiError as error:
            if error.code != 404:
                raise
            self._replace({}, 0, absent=True)
        else:
            self._replace(listed, version, absent=False)

    def _run(self) -> None:
        retries = Retries(self._clock, _FIRST_RETRY_SECONDS, self.longest_retry_seconds)
        while not self._stopped.is_set():
            listed_at = math.inf
            try:
                self._list()
                if self._absent:
                    retries.recovered()
                    self._clock.wait(self._stopped, _ABSENT_SECONDS if self._optional else _MISSING_SECONDS)
                    continue
                listed_at = self._clock.monotonic()
                while not self._stopped.is_set():
                    self._watch()
            except Exception as error:  # if this thread died, its stale copy would pass for current
                code = error.code if isinstance(error, ApiError) else None
                self._current = self._absent = False
                if code != 410 and not self._stopped.is_set():  # 410 is routine: the watch cannot be resumed
                    _log.warning("watching %s: %s", self.kind.plural, error, exc_info=code is None)
                if self._clock.monotonic() - listed_at > _STEADY_SECONDS:
                    retries.recovered()
                self._clock.wait(self._stopped, retries.failed())

    def _replace(self, listed: dict[str, _Cached], version: int, *, absent: bool) -> None:
        """The list wins over whatever was cached before it, since a restore of etcd takes versions back."""
        current = self._optional or not absent
        with self._lock:
            listed |= {key: each for key, each in self._remembered.items() if each.version > version > 0}
            changed = (listed, current, absent) != (self._cache, self._current, self._absent)
            if changed and not current:
                _log.warning("watching %s: the API server does not know this kind", self.kind.plural)
            self._cache, self._version, self._current, self._absent = listed, version, current, absent
            self._listing, self._remembered = False, {}
        if changed:
            self._on_change()

    def _watch(self) -> None:
        seconds, began = random.randint(*self.watch_seconds), self._clock.monotonic()
        events = self._api.watch(self.kind, str(self._version), self._namespace, seconds=seconds, **self._selectors)
        for event, obj in events:
            if self._stopped.is_set():
                return
            with self._lock:
                self._version = _version_of(obj)
                take_in = self._forget if event == "DELETED" else self._store
                changed = event != "BOOKMARK" and take_in(obj)
                self._lock.notify_all()
            if changed:
                self._on_change()
        # A server whose etcd was restored accepts a version from the lost history, and then stays silent. Only one
        # that ended the watch when asked, and just now, cannot have been restored since.
        if not seconds - 1 <= self._clock.monotonic() - began <= seconds + WATCH_GRACE_SECONDS:
            raise ApiError(410, "the watch did not end on time")

    def _forget(self, obj: Object) -> bool:
        known = self._cache.get(self._key(obj))
        if known is None or known.version > _version_of(obj):  # we have already made its successor
            return False
        del self._cache[self._key(obj)]
        return True

    def _store(self, obj: Object) -> bool:
        known = self._cache.get(self._key(obj))
        if known is not None and known.version >= _version_of(obj):
            return False
        new = self._cache[self._key(obj)] = self._cached(obj)
        return known is None or self._content(known) != self._content(new)

    def _content(self, cached: _Cached) -> object:
        """What to compare. A view leaves its version out of comparisons itself."""
        value = cached.value
        is_object = isinstance(value, dict) and value.get("kind") == self.kind.name
        return value | {"metadata": value["metadata"] | {"resourceVersion": ""}} if is_object else value

    def _cached(self, obj: Object) -> _Cached:
        metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
        whole = obj | {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata}
        value: object = None
        try:
            value = self._trim(whole) if self._trim else whole
        except Exception as error:
            if not self._optional:
                raise
            _log.warning("ignoring %s %s, which cannot be read: %r", self.kind.name, self._key(obj), error)
        return _Cached(_version_of(obj), metadata.get("uid"), "deletionTimestamp" in metadata, value)

    def _key(self, obj: Object) -> str:
        metadata = obj["metadata"]
        spans_namespaces = not self._namespace and "namespace" in metadata
        return f"{metadata['namespace']}/{metadata['name']}" if spans_namespaces else str(metadata["name"])


def _version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])

"""A local copy of some objects, kept current by a watch."""

import logging
import random
import threading
from collections.abc import Callable

from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.kinds import Kind

_log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS = 0.2
_LAST_RETRY_SECONDS = 5.0
_ABSENT_KIND_SECONDS = 10.0
_DELETE_SECONDS = 2.0


def key_of(obj: Object, *, namespaced: bool = False) -> str:
    metadata = obj["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if namespaced and "namespace" in metadata else metadata["name"]


class Informer:
    """Lists, then watches; after any break, lists again. Objects are keyed by name, or by namespace/name when the
    informer spans namespaces, and must not be changed by readers.

    An `optional` kind counts as empty while its CRD is not installed. `trim` drops what nobody reads, and a change
    that it hides wakes nobody.
    """

    def __init__(
        self,
        api: Api,
        kind: Kind,
        on_change: Callable[[], None],
        *,
        namespace: str = "",
        optional: bool = False,
        trim: Callable[[Object], Object] = lambda obj: obj,
        **selectors: str,
    ) -> None:
        self.kind = kind
        self._api = api
        self._on_change = on_change
        self._namespace = namespace
        self._optional = optional
        self._trim = trim
        self._selectors = selectors
        self._objects: dict[str, Object] = {}
        self._version = 0
        self._lock = threading.Condition()
        self._stopped = threading.Event()
        self._current = False

    def start(self) -> "Informer":
        threading.Thread(target=self._run, name=f"watch-{self.kind.plural}", daemon=True).start()
        return self

    def stop(self) -> None:
        self._stopped.set()

    @property
    def current(self) -> bool:
        """False from a break until the next list has arrived."""
        return self._current

    def objects(self) -> dict[str, Object]:
        with self._lock:
            return dict(self._objects)

    def get(self, key: str) -> Object | None:
        with self._lock:
            return self._objects.get(key)

    def remember(self, obj: Object) -> None:
        """Take in the answer to our own write, so that the next reader does not act on the object as it was before."""
        with self._lock:
            if _version_of(obj) > self._version:
                self._store(obj)

    def await_change(self, key: str, uid: str) -> None:
        """Give the watch a moment to show our own delete, for the same reason."""

        def shown() -> bool:
            metadata = self._objects.get(key, {}).get("metadata", {})
            return metadata.get("uid") != uid or "deletionTimestamp" in metadata

        with self._lock:
            self._lock.wait_for(shown, _DELETE_SECONDS)

    def _run(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while not self._stopped.is_set():
            try:
                self._list()
                delay = _FIRST_RETRY_SECONDS
                while not self._stopped.is_set():
                    self._watch()
            except ApiError as error:
                if error.code == 404 and self._optional:
                    self._replace({}, 0)
                    self._stopped.wait(_ABSENT_KIND_SECONDS)
                    continue
                self._current = False
                if error.code != 410 and not self._stopped.is_set():  # 410 is routine: the watch has expired
                    _log.warning("watching %s: %s", self.kind.plural, error)
                self._stopped.wait(delay * random.uniform(0.5, 1))
                delay = min(delay * 2, _LAST_RETRY_SECONDS)
            except RuntimeError:  # the client was closed under us
                if not self._stopped.is_set():
                    raise

    def _list(self) -> None:
        objects: dict[str, Object] = {}
        version = 0
        for page in self._api.pages(self.kind, self._namespace, **self._selectors):
            version = _version_of(page)
            objects |= {self._key(item): self._slim(item) for item in page["items"]}
        self._replace(objects, version)

    def _replace(self, objects: dict[str, Object], version: int) -> None:
        with self._lock:
            newer = {k: o for k, o in self._objects.items() if _version_of(o) > version > 0 and k in objects}
            changed = objects | newer != self._objects or not self._current
            self._objects, self._version, self._current = objects | newer, version, True
        if changed:
            self._on_change()

    def _watch(self) -> None:
        for event, obj in self._api.watch(self.kind, str(self._version), self._namespace, **self._selectors):
            if self._stopped.is_set():
                return
            with self._lock:
                self._version = _version_of(obj)
                take_in = self._forget if event == "DELETED" else self._store
                changed = event != "BOOKMARK" and take_in(obj)
                self._lock.notify_all()
            if changed:
                self._on_change()

    def _forget(self, obj: Object) -> bool:
        known = self._objects.get(self._key(obj))
        if known is None or _version_of(known) > _version_of(obj):  # we have already made its successor
            return False
        del self._objects[self._key(obj)]
        return True

    def _store(self, obj: Object) -> bool:
        known = self._objects.get(self._key(obj))
        if known is not None and _version_of(known) >= _version_of(obj):
            return False
        slim = self._objects[self._key(obj)] = self._slim(obj)
        return known is None or _without_version(known) != _without_version(slim)

    def _slim(self, obj: Object) -> Object:
        metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
        return self._trim(obj | {"apiVersion": self.kind.api_version, "kind": self.kind.name, "metadata": metadata})

    def _key(self, obj: Object) -> str:
        return key_of(obj, namespaced=not self._namespace)


def _version_of(obj: Object) -> int:
    return int(obj["metadata"]["resourceVersion"])


def _without_version(obj: Object) -> Object:
    return obj | {"metadata": obj["metadata"] | {"resourceVersion": ""}}

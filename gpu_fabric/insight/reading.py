"""Reading the cluster, once or by watches."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.clock import Clock
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.sources import OURS, Source, snapshot_of, snapshot_sources
from gpu_fabric.insight.cluster import Cluster
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.spec import names

_FRAME_SECONDS = 0.3
_LOST_SECONDS = 3.0  # a watch that has merely expired is back sooner
_PROBE_SECONDS = 1.0
_REFUSED_SECONDS = 15.0  # an API server that is starting refuses everyone for a moment

# By the field of `Cluster` that each fills.
_OWN_SOURCES = {
    "claims": Source(kinds.RESOURCE_CLAIM, ClaimView.of, optional=True),
    "device_classes": Source(kinds.DEVICE_CLASS, View.of, optional=True),
}
_DECLARING = (kinds.GPU_POOL, kinds.FABRIC_MANAGER_POLICY, kinds.DRA_DRIVER, kinds.DAEMON_SET)
_NODE_FIELDS = {
    kinds.NODE: "metadata.name",
    kinds.GPU_NODE: "metadata.name",
    kinds.POD: "spec.nodeName",
    kinds.RESOURCE_SLICE: "spec.nodeName",
}


class NotInstalledError(Exception):
    pass


class Reader:
    """A reader of one cluster. It raises `ApiError`, and `NotInstalledError` where the cluster has no gpu-fabric."""

    def __init__(self, api: Api, clock: Clock | None = None, *, namespace: str = "", brief: bool = False) -> None:
        """With `namespace`, gpu-fabric need not be installed. `brief` is as in `snapshot_sources`."""
        self._api = api
        self._clock = clock or Clock()
        self.namespace = namespace or _own_namespace(api)
        self._sources = snapshot_sources(self.namespace, brief=brief) | _OWN_SOURCES

    def declarations(self) -> Snapshot:
        """The cluster without anything that each node has."""
        return self._read({key: each for key, each in self._sources.items() if each.kind in _DECLARING}).snapshot

    def read(self, node: str | None = None) -> Cluster:
        """The cluster now. With `node` it has no other node, and no pod of another: not even the controller's."""
        return self._read({key: _on_node(each, node) if node else each for key, each in self._sources.items()})

    def watch(self) -> Iterator[Cluster | None]:
        """The cluster now and after each change, and None when the API server is lost. Raises a lasting refusal."""
        yield self.read()  # informers would retry a refusal for ever
        changed, clock = threading.Event(), self._clock
        # All are optional, since a destroy takes our own kinds away too.
        informers = {
            key: each._replace(optional=True).informer(self._api, changed.set, clock).start()
            for key, each in self._sources.items()
        }
        last_seen: float | None = clock.monotonic()
        refused_since: float | None = None
        try:
            while True:
                clock.sleep(_FRAME_SECONDS)  # a burst of changes shares one frame
                if all(each.current for each in informers.values()):
                    last_seen, refused_since = clock.monotonic(), None
                    if changed.is_set():
                        changed.clear()
                        missing = (key for key, each in informers.items() if each.absent)
                        yield self._cluster({key: each.objects() for key, each in informers.items()}, missing)
                elif last_seen is not None and clock.monotonic() - last_seen > _LOST_SECONDS:
                    last_seen = None
                    yield None
                elif last_seen is None:
                    refusal = self._refusal([key for key, each in informers.items() if not each.current])
                    refused_since = (refused_since or clock.monotonic()) if refusal else None
                    if refusal and refused_since and clock.monotonic() - refused_since > _REFUSED_SECONDS:
                        raise refusal
                    clock.sleep(_PROBE_SECONDS)
        finally:
            for informer in informers.values():
                informer.stop()

    def _read(self, sources: Mapping[str, Source]) -> Cluster:
        with ThreadPoolExecutor(len(sources)) as threads:
            views = dict(zip(sources, threads.map(self._list, sources.values()), strict=True))
        missing = [key for key, each in views.items() if each is None]
        return self._cluster({key: views.get(key) or {} for key in self._sources}, missing)

    def _refusal(self, broken: list[str]) -> ApiError | None:
        """Why the first broken informer is refused. It keeps its errors to itself, so its request is made again."""
        for source in (self._sources[key] for key in broken[:1]):
            try:
                next(self._api.pages(source.kind, source.namespace, limit="1", **source.selectors))
            except ApiError as error:
                return error if error.code in (401, 403) else None
        return None

    def _list(self, source: Source) -> dict[str, Any] | None:
        """None if the kind is not served."""
        try:
            return dict(source.read(self._api))
        except ApiError as error:
            if error.code == 404:
                return None
            raise

    def _cluster(self, views: Mapping[str, Any], missing: Iterable[str]) -> Cluster:
        shared = {key: each for key, each in views.items() if key not in _OWN_SOURCES}
        lacking = tuple(self._sources[key].kind.name for key in missing if not self._sources[key].optional)
        snapshot = replace(snapshot_of(self._api, self._clock.time(), shared), missing_kinds=lacking)
        return Cluster(snapshot, **{key: views[key] for key in _OWN_SOURCES})


def _own_namespace(api: Api) -> str:
    found = map(View.of, api.items(kinds.NAMESPACE, labelSelector=f"{OURS},{names.COMPONENT_LABEL}=namespace"))
    namespace = min(found, key=lambda each: each.deleting, default=None)  # an old one may linger beside the new
    if namespace is None:
        raise NotInstalledError
    return namespace.name


def _on_node(source: Source, node: str) -> Source:
    if source.kind not in _NODE_FIELDS:
        return source
    fields = [value for key, value in source.selectors.items() if key == "fieldSelector"]
    narrowed = ",".join([*fields, f"{_NODE_FIELDS[source.kind]}={node}"])
    return source._replace(selectors={**source.selectors, "fieldSelector": narrowed})

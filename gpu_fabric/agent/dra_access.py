"""The requests that our DRA driver makes of the API server."""

import contextlib
from collections.abc import Callable, Iterator

from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.clock import Clock
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.kube.retries import AGENT_WATCH_RETRY_SECONDS, Gate
from gpu_fabric.publish.errors import ClusterError
from gpu_fabric.spec import own_dra


class DraAccess:
    """A `publish.dra.cluster.Cluster`. `node_uid` gives that of the Node, or nothing while it is not known.

    Lists share the gate of the agent's `reports`, or it could report a failed list once the API server is back.
    """

    def __init__(self, api: Api, node: str, node_uid: Callable[[], str], clock: Clock, reports: Gate) -> None:
        self.node = node
        self._api, self._node_uid, self._clock = api, node_uid, clock
        self._own = f"spec.nodeName={node},spec.driver={own_dra.DRIVER}"
        self._informer: Informer[Object] | None = None
        # A claim is read only when the kubelet asks, which it does at a pace of its own.
        self._lists, self._writes = reports, Gate(clock)

    def node_uid(self) -> str:
        if uid := self._node_uid():
            return uid
        raise ClusterError("cannot read its Node, which is to own the ResourceSlice")

    def claim(self, namespace: str, name: str) -> ClaimView | None:
        with _trying_to(f"read claim {namespace}/{name}"):
            found = self._api.get(kinds.RESOURCE_CLAIM, name, namespace)
        return ClaimView.of(found) if found else None

    def watch_slices(self, on_change: Callable[[], None]) -> None:
        self._informer = self._informer or self._new_informer(on_change).start()

    def stop_watching(self) -> None:
        informer, self._informer = self._informer, None
        if informer:
            informer.stop()

    def slices(self) -> list[Object]:
        if (informer := self._informer) and informer.current:
            return list(informer.objects().values())
        with _trying_to("list its ResourceSlices"), self._lists.request():
            return [each for _, each in self._new_informer(lambda: None).read()]

    def write_slice(self, obj: Object) -> None:
        with _trying_to("write its ResourceSlice, which needs Kubernetes 1.34 or later"), self._writes.request():
            written = self._api.replace(obj) if "name" in obj["metadata"] else self._api.create(obj)
        if informer := self._informer:
            informer.remember(written)

    def delete_slice(self, obj: Object) -> None:
        name = obj["metadata"]["name"]
        with _trying_to("delete its ResourceSlice"), self._writes.request():
            self._api.delete(kinds.RESOURCE_SLICE, name)
        if informer := self._informer:
            informer.await_change(name, obj["metadata"]["uid"])

    def _new_informer(self, on_change: Callable[[], None]) -> Informer[Object]:
        informer = Informer(
            self._api, kinds.RESOURCE_SLICE, on_change, optional=True, clock=self._clock, fieldSelector=self._own
        )
        informer.longest_retry_seconds = AGENT_WATCH_RETRY_SECONDS
        return informer


@contextlib.contextmanager
def _trying_to(action: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ClusterError(f"cannot {action}: {error}") from error

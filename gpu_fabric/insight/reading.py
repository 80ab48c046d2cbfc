"""Reading the cluster, once or by watches."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.insight.fields import listed
from gpu_fabric.insight.overview import Cluster
from gpu_fabric.insight.workloads import Workload
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.informer import Informer, key_of
from gpu_fabric.spec import names, resources

_OURS = f"{names.PART_OF_LABEL}={names.PART_OF}"
_FRAME_SECONDS = 0.3
_LOST_SECONDS = 3.0  # a watch that has merely expired is back sooner
_PROBE_SECONDS = 1.0
_REFUSED_SECONDS = 15.0  # an API server that is starting refuses everyone for a moment


class NotInstalledError(Exception):
    pass


class _Source(NamedTuple):
    kind: kinds.Kind
    optional: bool = False
    namespace: str = ""
    selectors: Mapping[str, str] = {}
    trim: Callable[[Object], Object] = lambda obj: obj


class Reader:
    """Raises `ApiError`, and `NotInstalledError` where the cluster has no gpu-fabric."""

    def __init__(self, api: Api) -> None:
        self._api = api
        found = api.items(kinds.NAMESPACE, labelSelector=f"{_OURS},{names.COMPONENT_LABEL}=namespace")
        # One that is going may linger beside its successor.
        found.sort(key=lambda each: "deletionTimestamp" in each["metadata"])
        if not found:
            raise NotInstalledError
        self._sources = _sources(found[0]["metadata"]["name"])

    def read(self) -> Cluster:
        with ThreadPoolExecutor(len(self._sources)) as threads:
            return self._cluster(dict(zip(self._sources, threads.map(self._list, self._sources.values()), strict=True)))

    def watch(self) -> Iterator[Cluster | None]:
        """The cluster now and after each change, and None when the API server is lost. Raises a lasting refusal."""
        yield self.read()  # informers would retry a refusal for ever
        changed = threading.Event()
        informers = {
            key: Informer(
                self._api,
                each.kind,
                changed.set,
                namespace=each.namespace,
                optional=True,  # a destroy takes our own kinds away too
                trim=each.trim,
                **each.selectors,
            ).start()
            for key, each in self._sources.items()
        }
        last_seen: float | None = time.monotonic()
        refused_since: float | None = None
        try:
            while True:
                time.sleep(_FRAME_SECONDS)  # a burst of changes shares one frame
                if all(each.current for each in informers.values()):
                    last_seen, refused_since = time.monotonic(), None
                    if changed.is_set():
                        changed.clear()
                        yield self._cluster({key: each.objects() for key, each in informers.items()})
                elif last_seen is not None and time.monotonic() - last_seen > _LOST_SECONDS:
                    last_seen = None
                    yield None
                elif last_seen is None:
                    refusal = self._refusal([key for key, each in informers.items() if not each.current])
                    refused_since = (refused_since or time.monotonic()) if refusal else None
                    if refusal and refused_since and time.monotonic() - refused_since > _REFUSED_SECONDS:
                        raise refusal
                    time.sleep(_PROBE_SECONDS)
        finally:
            for informer in informers.values():
                informer.stop()

    def pod(self, name: str, namespace: str) -> Workload | None:
        pod = self._api.get(kinds.POD, name, namespace)
        return None if pod is None else Workload(pod, None, None, self._warnings(pod), self._placed_pods)

    def virtual_machine(self, name: str, namespace: str) -> Workload | None:
        machine = self._api.get(kinds.VIRTUAL_MACHINE, name, namespace)
        instance = self._api.get(kinds.VIRTUAL_MACHINE_INSTANCE, name, namespace)
        if machine is None and instance is None:
            return None
        pods = []
        if instance:
            selector = f"kubevirt.io=virt-launcher,kubevirt.io/created-by={instance['metadata']['uid']}"
            pods = self._api.items(kinds.POD, namespace, labelSelector=selector)
        pod = max(pods, key=lambda each: each["metadata"]["creationTimestamp"], default=None)
        return Workload(pod, machine, instance, self._warnings(pod) + self._warnings(instance), self._placed_pods)

    def _refusal(self, broken: list[str]) -> ApiError | None:
        """Informers keep their errors to themselves, so the first broken one's request is made again."""
        for source in (self._sources[key] for key in broken[:1]):
            try:
                next(self._api.pages(source.kind, source.namespace, limit="1", **source.selectors))
            except ApiError as error:
                return error if error.code in (401, 403) else None
        return None

    def _warnings(self, about: Object | None) -> list[Object]:
        if about is None:
            return []
        selector = f"type=Warning,involvedObject.uid={about['metadata']['uid']}"
        return self._api.items(kinds.EVENT, about["metadata"]["namespace"], fieldSelector=selector)

    def _placed_pods(self) -> Iterator[Object]:
        selector = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
        for page in self._api.pages(kinds.POD, fieldSelector=selector):
            yield from page["items"]

    def _list(self, source: _Source) -> dict[str, Object]:
        typed = {"apiVersion": source.kind.api_version, "kind": source.kind.name}
        objects = {}
        try:
            for page in self._api.pages(source.kind, source.namespace, **source.selectors):
                for item in page["items"]:
                    item["metadata"].pop("managedFields", None)
                    objects[key_of(item, namespaced=not source.namespace)] = source.trim(item | typed)
        except ApiError as error:
            if error.code != 404:
                raise
            if not source.optional:
                raise NotInstalledError from None
        return objects

    def _cluster(self, objects: dict[str, Any]) -> Cluster:
        claims, slices, classes = (objects.pop(key) for key in ("claims", "slices", "device_classes"))
        slices_by_node = defaultdict(list)
        for each in slices.values():
            slices_by_node[each["spec"].get("nodeName")].append(each)

        def every_pod_on(node: str) -> list[Object]:
            return self._api.items(kinds.POD, fieldSelector=f"spec.nodeName={node}")

        snapshot = Snapshot(time.time(), **objects, every_pod_on=every_pod_on, slices_of=slices_by_node.__getitem__)
        return Cluster(snapshot, claims, slices, classes)


def _sources(namespace: str) -> dict[str, _Source]:
    """By the field of `Snapshot` or `Cluster` that each fills."""
    ours = {"labelSelector": _OURS}
    installation = {"fieldSelector": f"metadata.name={names.INSTALLATION}"}
    return {
        "pools": _Source(kinds.GPU_POOL),
        "policies": _Source(kinds.FABRIC_MANAGER_POLICY),
        "dra_drivers": _Source(kinds.DRA_DRIVER),
        "gpu_nodes": _Source(kinds.GPU_NODE),
        "nodes": _Source(kinds.NODE, trim=_trim_node),
        "pods": _Source(kinds.POD, namespace=namespace, selectors=ours),
        "daemon_sets": _Source(kinds.DAEMON_SET, namespace=namespace, selectors=ours),
        "installations": _Source(kinds.CONFIG_MAP, namespace=namespace, selectors=installation),
        "kubevirts": _Source(kinds.KUBEVIRT, optional=True),
        "cluster_policies": _Source(kinds.CLUSTER_POLICY, optional=True),
        "gpu_clusters": _Source(kinds.GPU_CLUSTER, optional=True),
        "nvidia_drivers": _Source(kinds.NVIDIA_DRIVER, optional=True),
        "claims": _Source(kinds.RESOURCE_CLAIM, optional=True),
        "device_classes": _Source(kinds.DEVICE_CLASS, optional=True),
        "slices": _Source(
            kinds.RESOURCE_SLICE, True, selectors={"fieldSelector": f"spec.driver={resources.DRA_DRIVER}"}
        ),
    }


def _trim_node(node: Object) -> Object:
    """Without heartbeats, which would draw a frame, and the list of images, which is most of a Node."""
    status = node.get("status", {})
    conditions = [{k: v for k, v in each.items() if k != "lastHeartbeatTime"} for each in listed(status, "conditions")]
    boot = {"bootID": status.get("nodeInfo", {}).get("bootID", "")}
    kept = {"conditions": conditions, "allocatable": status.get("allocatable", {}), "nodeInfo": boot}
    return node | {"spec": node.get("spec", {}), "status": kept}

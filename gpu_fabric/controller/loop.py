"""The controller's process: watches in, writes out."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gpu_fabric.api.gpu_pool import SETTLED
from gpu_fabric.controller.metrics import ControllerMetrics
from gpu_fabric.controller.plan import Plan, Planner
from gpu_fabric.controller.snapshot import Snapshot, Write
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.election import Election
from gpu_fabric.kube.informer import Informer
from gpu_fabric.manifests.common import settings_of
from gpu_fabric.spec import names, resources

_log = logging.getLogger(__name__)

_WRITERS = 8
_UNSETTLED_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_PROGRESS_SECONDS = 1.0
_STUMBLE_SECONDS = 60.0
_SHORTEST_PAUSE_SECONDS = 0.02
_PASSING = (0, 404, 409, 429)  # the next pass sees the object as it really is


class Controller:
    def __init__(
        self, api: Api, namespace: str, identity: str, *, pod_deadline_seconds: float, manage_kubevirt: bool
    ) -> None:
        self._api = api
        self._wake = threading.Event()
        self._stopping = False
        self._planner = Planner(pod_deadline_seconds)
        self._election = Election(api, namespace, names.CONTROLLER, identity, self._wake.set)
        self._refused: dict[tuple[str, str], str] = {}
        self._failing_since: dict[tuple[str, str], float] = {}
        self._progress_written = 0.0
        self._plan = Plan()
        self.metrics = ControllerMetrics(lambda: self._plan if self._election.leading else None)

        wake, ours = self._wake.set, f"{names.PART_OF_LABEL}={names.PART_OF}"
        self._informers = {
            "pools": Informer(api, kinds.GPU_POOL, wake),
            "policies": Informer(api, kinds.FABRIC_MANAGER_POLICY, wake),
            "dra_drivers": Informer(api, kinds.DRA_DRIVER, wake),
            "gpu_nodes": Informer(api, kinds.GPU_NODE, wake, trim=_trim_gpu_node),
            "nodes": Informer(api, kinds.NODE, wake, trim=_trim_node),
            "pods": Informer(api, kinds.POD, wake, namespace=namespace, trim=_trim_pod, labelSelector=ours),
            "daemon_sets": Informer(
                api, kinds.DAEMON_SET, wake, namespace=namespace, trim=_without_status, labelSelector=ours
            ),
            "installations": Informer(
                api, kinds.CONFIG_MAP, wake, namespace=namespace, fieldSelector=f"metadata.name={names.INSTALLATION}"
            ),
        }
        foreign = {
            "cluster_policies": kinds.CLUSTER_POLICY,
            "gpu_clusters": kinds.GPU_CLUSTER,
            "nvidia_drivers": kinds.NVIDIA_DRIVER,
        } | ({"kubevirts": kinds.KUBEVIRT} if manage_kubevirt else {})
        for key, kind in foreign.items():
            self._informers[key] = Informer(api, kind, wake, optional=True, trim=_without_status)
        nvidias = f"spec.driver={resources.DRA_DRIVER}"
        self._informers["slices"] = Informer(
            api, kinds.RESOURCE_SLICE, wake, optional=True, trim=_trim_slice, fieldSelector=nvidias
        )
        self._informer_by_kind = {informer.kind: informer for informer in self._informers.values()}

    @property
    def ready(self) -> bool:
        return all(informer.current for informer in self._informers.values())

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self, heartbeat: Callable[[], None]) -> None:
        for informer in self._informers.values():
            informer.start()
        self._election.start()
        pause: float | None = None
        with ThreadPoolExecutor(_WRITERS, "write") as writers:
            while not self._stopping:
                heartbeat()
                if not self._wake.wait(60 if pause is None else pause) and pause is None:
                    continue
                self._wake.clear()
                pause = self._pass(writers) if self.ready and self._election.leading and not self._stopping else None
        for informer in self._informers.values():
            informer.stop()
        self._election.resign()

    def _pass(self, writers: ThreadPoolExecutor) -> float | None:
        """Returns how soon to look again even if no event comes."""
        began = time.monotonic()
        objects = {key: informer.objects() for key, informer in self._informers.items()}
        slices = defaultdict(list)
        for each in objects.pop("slices").values():
            slices[each["spec"].get("nodeName")].append(each)
        snapshot = Snapshot(time.time(), **objects, every_pod_on=self._every_pod_on, slices_of=slices.__getitem__)
        try:
            plan = self._plan = self._planner.plan(snapshot, self._refused)
        except ApiError as error:
            _log.warning("pass put off: %s", error)
            return _RETRY_SECONDS
        planning = time.monotonic() - began
        self.metrics.passes.observe(planning)
        self._refused = {}
        answered = [
            answer
            for round_ in (plan.shared, plan.nodes, self._due(plan.reports))
            for answer in writers.map(self._write_in_order, filter(None, round_))
        ]
        # Events pile up meanwhile and share the next pass, so planning takes at most a third of the time.
        time.sleep(max(_SHORTEST_PAUSE_SECONDS, 2 * planning))
        if not all(answered):
            return _RETRY_SECONDS
        if answered:
            return 0
        return _PROGRESS_SECONDS if any(plan.reports) else None if plan.at_rest else _UNSETTLED_SECONDS

    def _due(self, reports: list[list[Write]]) -> list[list[Write]]:
        """Progress is written once a second at most. An outcome, or the start of a change, is written at once."""

        def mere_progress(report: Write) -> bool:
            before = (self._informer_by_kind[report.kind].get(report.name) or {}).get("status", {})
            after = report.body["status"]
            same = all(before.get(key) == after[key] for key in ("phase", "observedGeneration", "warnings"))
            return same and after["progress"] != SETTLED

        if time.monotonic() - self._progress_written < _PROGRESS_SECONDS:
            return [writes for writes in reports if writes and not mere_progress(writes[0])]
        if any(reports):
            self._progress_written = time.monotonic()
        return reports

    def _write_in_order(self, writes: list[Write]) -> bool:
        for write in writes:
            if self._stopping or not self._election.leading:
                return False
            try:
                self._write(write)
            except ApiError as error:
                passing = error.code in _PASSING
                _log.log(logging.DEBUG if passing else logging.ERROR, "%s %s %s: %s", *_subject(write), error)
                if not passing and self._persists(write, error):
                    self._refused[write.kind.name, write.name] = str(error)
                self.metrics.writes.labels(write.kind.name, "failed").inc()
                return False
            self._failing_since.pop((write.kind.name, write.name), None)
            self.metrics.writes.labels(write.kind.name, "ok").inc()
            if write.kind != kinds.EVENT and write.verb != "status":
                _log.info("%s %s %s", *_subject(write))
        return True

    def _persists(self, write: Write, error: ApiError) -> bool:
        """A server that stumbles must not fail an update, but a webhook that is down for good must be named."""
        since = self._failing_since.setdefault((write.kind.name, write.name), time.monotonic())
        return (error.code < 500 and error.code != 401) or time.monotonic() - since > _STUMBLE_SECONDS

    def _write(self, write: Write) -> None:
        informer = self._informer_by_kind.get(write.kind)
        if write.verb == "delete":
            self._api.delete(write.kind, write.name, write.namespace, **write.body)
            if informer:
                informer.await_change(write.name, write.body["preconditions"]["uid"])
            return
        if write.verb == "create":
            answer = self._api.create(write.body)
        elif write.verb == "patch":
            answer = self._api.patch(write.kind, write.name, write.body, write.namespace)
        else:
            answer = self._api.replace(write.body, "status" if write.verb == "status" else "")
        if informer:
            informer.remember(answer)

    def _every_pod_on(self, node: str) -> list[Object]:
        return self._api.items(kinds.POD, fieldSelector=f"spec.nodeName={node}")


def _subject(write: Write) -> tuple[str, str, str]:
    return write.verb, write.kind.name, write.name


def _only(source: Object, *keys: str) -> Object:
    return {key: source[key] for key in keys if key in source}


def _without_status(obj: Object) -> Object:
    return _only(obj, "apiVersion", "kind", "metadata", "spec")


def _trim_node(node: Object) -> Object:
    status = node.get("status", {})
    ready = [
        _only(c, "type", "status", "lastTransitionTime") for c in status.get("conditions", ()) if c["type"] == "Ready"
    ]
    annotations = {k: v for k, v in node["metadata"].get("annotations", {}).items() if k.startswith(f"{names.GROUP}/")}
    return node | {
        "metadata": node["metadata"] | {"annotations": annotations},
        "spec": _only(node.get("spec", {}), "taints"),
        "status": {
            "conditions": ready,
            "nodeInfo": {"bootID": status.get("nodeInfo", {}).get("bootID", "")},
            "allocatable": {k: v for k, v in status.get("allocatable", {}).items() if k.startswith("nvidia.com/")},
        },
    }


def _trim_gpu_node(gpu_node: Object) -> Object:
    """Writing the object back cannot lose the rest of its status, which only the status subresource changes."""
    if "status" not in gpu_node:
        return gpu_node
    return gpu_node | {
        "status": {k: v for k, v in gpu_node["status"].items() if k not in ("conditions", "devices", "fabric")}
    }


def _trim_slice(resource_slice: Object) -> Object:
    return resource_slice | {"spec": _only(resource_slice["spec"], "nodeName")}


def _trim_pod(pod: Object) -> Object:
    status = _only(pod.get("status", {}), "conditions", "containerStatuses", "initContainerStatuses")
    spec = _only(pod["spec"], "nodeName", "affinity") | {"containers": [{"env": settings_of(pod)}]}
    return pod | {"spec": spec, "status": status}

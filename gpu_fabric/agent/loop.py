"""The agent's process: it watches its own GpuNode, converges the host, and reports."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.agent.dra_access import DraAccess
from gpu_fabric.agent.gpus import symptoms
from gpu_fabric.agent.metrics import AgentMetrics
from gpu_fabric.agent.news import news
from gpu_fabric.agent.node import Node, Observation
from gpu_fabric.agent.status import status_of
from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNodeStatus, bare_pool
from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.views.gpu_node import GpuNodeView
from gpu_fabric.host import Host
from gpu_fabric.kube import events, kinds, timestamps
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.kube.retries import AGENT_WATCH_RETRY_SECONDS, Gate, HeldBackError
from gpu_fabric.spec import SpecError, names

_log = logging.getLogger(__name__)

# sysfs cannot be watched, so the host is read again this often.
_SECONDS_BY_PHASE = {"Converging": 0.5, "Blocked": 2.0, "Failed": 3.0, "Idle": 2.0, "Released": 15.0, "Ready": 15.0}
_RETRY_SECONDS = 1.0
_UNSETTLED_SECONDS = 5.0  # while a GPU's fault is about to be confirmed
_NO_GPU_NODE_SECONDS = 60.0
_OVERDUE_SECONDS = 30.0
_MOST_UNSENT = 100
# The watch of the GpuNode tells soon enough that the API server is cut off, and each new watch costs it a request.
_NODE_WATCH_SECONDS = (240, 360)


class Identity(NamedTuple):
    node: str
    pod: str  # namespace/name
    revision: str


class Agent:
    def __init__(self, api: Api, host: Host, state_dir: Path, identity: Identity) -> None:
        self._api = api
        self._host = host
        self._identity = identity
        self._wake = threading.Event()
        self._stopping = False
        self._status: GpuNodeStatus | None = None
        self._last_gpu_node: Object | None = None
        self._spec: tuple[Object, GpuNodeSpec] | None = None  # as stored, and as parsed
        self._lost_nvlink: Collection[str] = ()
        self._unsent: deque[Object] = deque(maxlen=_MOST_UNSENT)
        self._working_until = -math.inf
        # One for each kind of write, so that a broken webhook on one kind does not silence the reports.
        self._reports, self._node_patches, self._events = Gate(host.clock), Gate(host.clock), Gate(host.clock)
        self._node = Node(
            host,
            state_dir,
            pod=identity.pod,
            patch_status=self._patch_node_status,
            read_status=self._node_status,
            kubelet_version=self._kubelet_version,
            cluster=DraAccess(api, identity.node, self._node_uid, host.clock, self._reports),
            wake=self._wake.set,
        )
        own = f"metadata.name={identity.node}"
        self._informer = Informer(api, kinds.GPU_NODE, self._wake.set, clock=host.clock, fieldSelector=own)
        self._own_node = Informer(api, kinds.NODE, lambda: None, trim=_own_node, clock=host.clock, fieldSelector=own)
        self._own_node.watch_seconds = _NODE_WATCH_SECONDS
        self._informer.longest_retry_seconds = self._own_node.longest_retry_seconds = AGENT_WATCH_RETRY_SECONDS
        self.metrics = AgentMetrics(identity.node, lambda: self._status, lambda: self._lost_nvlink)

    @property
    def working(self) -> bool:
        """Whether the GpuNode's status is this agent's, from a pass that is not overdue."""
        return self._host.clock.monotonic() < self._working_until

    @property
    def ready(self) -> bool:
        return self._informer.current and self.working

    def stop(self) -> None:
        """Ends after the pass that is under way, and leaves the host as it is."""
        self._stopping = True
        self._wake.set()

    def run(self, heartbeat: Callable[[], None]) -> None:
        self._informer.start()
        self._own_node.start()
        try:
            while not self._stopping:
                heartbeat()
                self._wake.clear()
                gpu_node = self._informer.get(self._identity.node)
                listed = gpu_node or self._informer.current  # or else a missing GpuNode says nothing
                pause = self.reconcile(gpu_node) if listed else self._carry_on()
                if not self._stopping:
                    self._host.clock.wait(self._wake, pause)
        finally:
            self.close()

    def close(self) -> None:
        self._informer.stop()
        self._own_node.stop()
        self._node.close()

    def reconcile(self, gpu_node: Object | None) -> float:
        """Make one pass, and report it. Returns the seconds until the next one is due."""
        if gpu_node is None:
            return self._next_in(self._carry_on())
        self._last_gpu_node, seen = gpu_node, None
        try:
            if self._status is None:
                self._node.recall(GpuNodeView.of(gpu_node).report)
            if "status" not in gpu_node:
                # The controller lets go of a node that has never reported, so say so before touching it.
                starting = Observation(gpu_node["spec"]["intent"], {"HostReady": Reason.STARTING.outcome()})
                gpu_node = self._report(gpu_node, starting)
                self._next_in(0)
            seen = self._observe(gpu_node)
            self._report(gpu_node, seen)
        except ApiError as error:
            if error.code not in (404, 409) and not isinstance(error, HeldBackError):
                _log.warning("could not report: %s", error)
            # The host is looked after at its own pace, however long the report must wait.
            return min(self._reports.seconds_closed or _RETRY_SECONDS, _pause_after(seen) if seen else math.inf)
        self._send_events()
        return self._next_in(_pause_after(seen))

    def _carry_on(self) -> float:
        """A pass with nowhere to report. While GPUs are on offer or in use, they must still be looked after."""
        if self._last_gpu_node is None or (self._status and self._status.phase == "Released"):
            return _NO_GPU_NODE_SECONDS
        return _pause_after(self._observe(self._last_gpu_node))

    def _next_in(self, seconds: float) -> float:
        self._working_until = self._host.clock.monotonic() + seconds + _OVERDUE_SECONDS
        return seconds

    def _observe(self, gpu_node: Object) -> Observation:
        try:
            if self._spec is None or self._spec[0] != gpu_node["spec"]:
                self._spec = gpu_node["spec"], _understood(gpu_node["spec"])
            return self._node.converge(self._spec[1])
        except SpecError as error:
            causes = "; ".join(map(str, error.problems))
            outcome = Reason.SPEC_NOT_UNDERSTOOD.outcome(f"{causes}. Run the image of the SDK's own version.")
        except ApiError:
            raise
        except Exception as error:  # a crash would take the device plugin away, and tell nobody why
            _log.exception("pass failed")
            outcome = Reason.INTERNAL_ERROR.outcome(f"{error!r}; the agent's log has the details")
        return Observation(gpu_node["spec"]["intent"], {"HostReady": outcome})

    def _report(self, gpu_node: Object, seen: Observation) -> Object:
        before, now = gpu_node.get("status", {}), self._host.clock.time()
        self._lost_nvlink = seen.lost_nvlink
        self._status = status_of(
            seen,
            generation=gpu_node["metadata"]["generation"],
            boot_id=self._host.boot_id(),
            revision=self._identity.revision,
            since={(each["type"], each["status"]): each["lastTransitionTime"] for each in before.get("conditions", ())},
            now=timestamps.stamp(now),
        )
        status = self._status.to_data()
        if status == before:
            return gpu_node
        with self._reports.request():
            written = self._api.replace(gpu_node | {"status": status}, "status")
        self._informer.remember(written)
        if any(status[key] != before.get(key) for key in ("phase", "reason", "message")):
            _log.info("%s: %s %s", status["phase"], status["reason"], status["message"])
        for each in news(before, status):
            self._unsent.append(
                events.event(written, each.reason, each.message, names.AGENT, warning=each.warning, now=now)
            )
        return written

    def _send_events(self) -> None:
        """An event that cannot be sent now waits for the next pass."""
        try:
            while self._unsent:
                with self._events.request():
                    self._api.create(self._unsent[0])
                self._unsent.popleft()
        except HeldBackError:
            pass
        except ApiError as error:
            _log.warning("could not send an event: %s", error)
            if error.code in (400, 422):  # it would never be taken
                self._unsent.popleft()

    def _patch_node_status(self, patch: Object) -> None:
        with self._node_patches.request():
            written = self._api.patch(kinds.NODE, self._identity.node, {"status": patch}, "", "status")
        self._own_node.remember(written)

    def _node_status(self) -> Object | None:
        node = self._own_node.get(self._identity.node) if self._own_node.current else None
        return {"capacity": node.capacity, "allocatable": node.allocatable} if node else None

    def _node_uid(self) -> str:
        node = self._own_node.get(self._identity.node)
        return node.uid if node else ""

    def _kubelet_version(self) -> str:
        node = self._own_node.get(self._identity.node)
        return node.kubelet_version if node else ""


class _OwnNode(NamedTuple):
    capacity: Object
    allocatable: Object
    kubelet_version: str
    uid: str


def _own_node(node: Object) -> _OwnNode:
    status = node.get("status", {})
    version = status.get("nodeInfo", {}).get("kubeletVersion", "")
    return _OwnNode(status.get("capacity", {}), status.get("allocatable", {}), version, node["metadata"].get("uid", ""))


def _pause_after(seen: Observation) -> float:
    unsettled = any(known.state and symptoms.is_unsettled(known.symptoms) for known in seen.gpus.values())
    return min(_SECONDS_BY_PHASE[seen.phase], _UNSETTLED_SECONDS if unsettled else math.inf)


def _understood(spec: Object) -> GpuNodeSpec:
    """The controller has applied the rules across keys, and a stored pool outlives a change to them."""
    try:
        return GpuNodeSpec.parse(spec, provisional=True)
    except SpecError:
        if spec["intent"] == "Serve":
            raise
        return GpuNodeSpec.parse(spec | {"pool": bare_pool(spec["pool"]["name"])})

"""The agent's process: it watches its own GpuNode, converges the host, and reports."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.agent.metrics import AgentMetrics
from gpu_fabric.agent.node import Node, Observation
from gpu_fabric.agent.status import status_of
from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNodeStatus, bare_pool
from gpu_fabric.api.reasons import Reason
from gpu_fabric.host import Host
from gpu_fabric.kube import events, kinds, timestamps
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.spec import SpecError, names

_log = logging.getLogger(__name__)

# sysfs cannot be watched, so the host is read again this often.
_SECONDS_BY_PHASE = {"Converging": 0.5, "Blocked": 2.0, "Failed": 3.0, "Idle": 2.0, "Released": 15.0, "Ready": 15.0}
_RETRY_SECONDS = 1.0
_NO_GPU_NODE_SECONDS = 60.0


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
        self._node = Node(host, state_dir, pod=identity.pod, patch_status=self._patch_node_status, wake=self._wake.set)
        self._informer = Informer(api, kinds.GPU_NODE, self._wake.set, fieldSelector=f"metadata.name={identity.node}")
        self.metrics = AgentMetrics(identity.node, lambda: self._status)

    @property
    def ready(self) -> bool:
        return self._informer.current

    def stop(self) -> None:
        """Ends after the pass that is under way, and leaves the host as it is."""
        self._stopping = True
        self._wake.set()

    def run(self, heartbeat: Callable[[], None]) -> None:
        self._informer.start()
        try:
            while not self._stopping:
                heartbeat()
                self._wake.clear()
                pause = self._pass()
                if not self._stopping:
                    self._wake.wait(pause)
        finally:
            self._informer.stop()
            self._node.close()

    def _pass(self) -> float:
        gpu_node = self._informer.get(self._identity.node)
        if gpu_node is None:
            return _NO_GPU_NODE_SECONDS
        try:
            if "status" not in gpu_node:
                # The controller lets go of a node that has never reported, so say so before touching it.
                starting = Observation(gpu_node["spec"]["intent"], {"HostReady": Reason.STARTING.outcome()})
                gpu_node = self._report(gpu_node, starting)
            seen = self._observe(gpu_node)
            self._report(gpu_node, seen)
        except ApiError as error:
            if error.code not in (404, 409):
                _log.warning("could not report: %s", error)
            return _RETRY_SECONDS
        return _SECONDS_BY_PHASE[seen.phase]

    def _observe(self, gpu_node: Object) -> Observation:
        try:
            return self._node.converge(_understood(gpu_node["spec"]))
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
        before = gpu_node.get("status", {})
        self._status = status_of(
            seen,
            generation=gpu_node["metadata"]["generation"],
            boot_id=self._host.boot_id(),
            revision=self._identity.revision,
            since={(each["type"], each["status"]): each["lastTransitionTime"] for each in before.get("conditions", ())},
            now=timestamps.stamp(time.time()),
        )
        status = self._status.to_data()
        if status == before:
            return gpu_node
        written = self._api.replace(gpu_node | {"status": status}, "status")
        self._informer.remember(written)
        if any(status[key] != before.get(key) for key in ("phase", "reason", "message")):
            _log.info("%s: %s %s", status["phase"], status["reason"], status["message"])
            if seen.phase != "Converging":
                warning = seen.phase in ("Failed", "Blocked")
                message = status["message"] or status["phase"]
                self._api.create(events.event(written, status["reason"], message, names.AGENT, warning=warning))
        return written

    def _patch_node_status(self, patch: Object) -> None:
        self._api.patch(kinds.NODE, self._identity.node, {"status": patch}, "", "status")


def _understood(spec: Object) -> GpuNodeSpec:
    """The controller has applied the rules across keys, and a stored pool outlives a change to them."""
    try:
        return GpuNodeSpec.parse(spec, provisional=True)
    except SpecError:
        if spec["intent"] == "Serve":
            raise
        return GpuNodeSpec.parse(spec | {"pool": bare_pool(spec["pool"]["name"])})

"""The device plugin's work between the agent's passes."""

import contextlib

from gpu_fabric.publish.device_plugin.servers import Servers
from gpu_fabric.publish.device_plugin.status_patcher import StatusPatcher
from gpu_fabric.publish.device_plugin.tracker import PodTracker
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.publisher import Services

_POLL_SECONDS = 1.0


class Watcher:
    """A `Worker`'s job: it follows the kubelet, its pod list and the Node, and wakes the agent for a new rival."""

    def __init__(self, services: Services, servers: Servers, tracker: PodTracker, patcher: StatusPatcher) -> None:
        self._services, self._servers, self._tracker, self._patcher = services, servers, tracker, patcher
        self._rivals_stamp: object = None

    def __call__(self) -> float | None:
        self._servers.maintain()
        self._patcher.read_back()
        if (stamp := rivals.stamp(self._services.host)) != self._rivals_stamp:
            self._rivals_stamp = stamp
            self._services.wake()
        if self._services.claims.grants("plugin"):
            with contextlib.suppress(KubeletError):
                self._tracker.poll()
        return _POLL_SECONDS if self._servers.resources or self._services.claims.grants("plugin") else None

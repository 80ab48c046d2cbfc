"""The agent's last step: offering a pool's GPUs to the kubelet, unless someone else does."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_fabric import pci, publish
from gpu_fabric.fabric import Board
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.spec import roles
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.resources import resources

__all__ = ["Publishing"]

_EXPECTED: dict[roles.Publisher, tuple[publish.PublisherKind, ...]] = {
    "nvidia-device-plugin": ("nvidia-device-plugin",),
    "host-device-plugin": ("nvidia-device-plugin",),
    "dra": ("dra",),
    "host-dra": ("dra", "host-dra"),
}
_PUBLISHED_BY: dict[roles.Publisher, str] = {
    "nvidia-device-plugin": "NVIDIA's device plugin",
    "host-device-plugin": "the host's own device plugin",
    "dra": "NVIDIA's DRA driver",
    "host-dra": "the host's own DRA driver",
}
_HOST_FIX = "On Bottlerocket, boot the node with the settings from `gpu-fabric node-image`."


class Publishing:
    """Call it from the agent's loop; `held` and `grants` from any thread.

    `pod` is the agent's own, as namespace/name. `patch_node_status` merges `{"capacity": ..., "allocatable": ...}` into
    the Node's status, and may raise. It and `wake` are called from other threads too.
    """

    def __init__(
        self, host: Host, state_dir: Path, *, pod: str, patch_node_status: publish.PatchStatus, wake: Callable[[], None]
    ) -> None:
        self._host = host
        self._kubelet = publish.PodResources(host.root, pod)
        self._make_plugin = partial(publish.DevicePlugin, host, state_dir, self._kubelet, patch_node_status, wake)
        self._opening = threading.Lock()
        self._plugin: publish.DevicePlugin | None = None
        self._unreadable = Outcome("failed", "GrantRecordUnreadable")
        self._standing_back: Outcome | None = None

    def rivals(self, pool: PoolSpec) -> Outcome:
        """`blocked` while someone else publishes this node's GPUs. Until that ends, nothing new is granted."""
        allocatable = {}
        with contextlib.suppress(publish.KubeletError):
            allocatable = self._kubelet.allocatable()
            self._kubelet.pods()  # starts the clock after which `workloads` believes the list
        found = publish.publishers(self._host, allocatable)
        rivals = [other for other in found if _is_rival(other, pool)]
        if not rivals:
            self._standing_back = None
            others = " and ".join(map(str, found))
            return Outcome("done", "NoRival", f"The GPUs are published by {others}." if found else "")
        named = " and ".join(map(str, rivals))
        fix = _HOST_FIX if any(rival.kind == "host-dra" for rival in rivals) else "Stop it on this node."
        message = f"This node's GPUs are also published by {named}, so gpu-fabric stands back. {fix}"
        self._standing_back = Outcome("blocked", "ForeignPublisher", message)
        if self._plugin is not None:
            self._plugin.stand_back("another publisher runs on it")
        return self._standing_back

    def serve(
        self,
        pool: PoolSpec,
        inventory: pci.Inventory,
        groups: Sequence[pci.UsableGroup],
        board: Board | None,
        *,
        draining: bool = False,
    ) -> Outcome:
        """Offer `groups`, and read them back from the kubelet. While `draining`, nothing new is granted."""
        publisher = roles.publisher(pool)
        if publisher != "device-plugin":
            withdrawn = self.withdraw(board)
            if not withdrawn.done:
                return withdrawn
            if publisher == "none":
                return replace(withdrawn, reason="NothingPublished", message=_why_nothing(pool))
            message = f"The GPUs are left to {_PUBLISHED_BY[publisher]}."
            return replace(withdrawn, reason="PublishedByOther", message=message)
        if (plugin := self._open()) is None:
            return self._unreadable
        closed = "it is being drained" if draining else "another publisher runs on it" if self._standing_back else ""
        outcome = plugin.serve(_terms(pool), inventory, groups, board, closed)
        return outcome if draining else self._standing_back or outcome

    def withdraw(self, board: Board | None = None) -> Outcome:
        """Undo everything, once no pod holds anything. `board` is needed only if `serve` has not had one."""
        plugin = self._open()
        return self._unreadable if plugin is None else plugin.withdraw(board)

    def workloads(self, pool: PoolSpec, inventory: pci.Inventory) -> list[str] | None:
        """Who uses the pool's GPUs, or None while that cannot be known. After a draining `serve` it can only shrink."""
        selection = pci.Selection(pool.devices.ids or (), pool.devices.addresses or (), nvswitches=True)
        plugin = self._open()
        return None if plugin is None else plugin.workloads(inventory, pci.select(inventory, selection).addresses)

    def held(self) -> set[str]:
        return {address for granted in self.grants() for address in granted.addresses}

    def offered(self) -> dict[str, int]:
        return self._plugin.offered() if self._plugin else {}

    def grants(self) -> list[publish.Granted]:
        plugin = self._open()
        return plugin.grants() if plugin else []

    def close(self) -> None:
        """For the agent's shutdown. It releases nothing."""
        if self._plugin is not None:
            self._plugin.close()
        self._kubelet.close()

    def _open(self) -> publish.DevicePlugin | None:
        with self._opening:
            if self._plugin is None:
                try:
                    self._plugin = self._make_plugin()
                except (publish.RecordError, HostError) as error:
                    self._unreadable = replace(self._unreadable, message=str(error))
            return self._plugin


def _terms(pool: PoolSpec) -> publish.Terms:
    names, layout = resources(pool), pool.device_plugin.partitions
    return publish.Terms(
        gpus=names.gpus,
        nvswitches=names.nvswitches,
        audio=names.audio,
        partitions=names.partitions,
        counter=names.counter,
        layout=None if layout == "flexible" else tuple(layout),
        kata=pool.workload == "kata",
    )


def _is_rival(other: publish.Publisher, pool: PoolSpec) -> bool:
    publisher = roles.publisher(pool)
    if publisher == "none":
        # People turn ours off to run their own. That clashes only if theirs needs the GPUs on NVIDIA's driver.
        return roles.binder(pool) == "agent" and other.kind != "vfio-plugin"
    return other.kind not in _EXPECTED.get(publisher, ())


def _why_nothing(pool: PoolSpec) -> str:
    if roles.fabric_mode(pool) == "vgpu":
        return "gpu-fabric publishes nothing in mode vgpu."
    return "gpu-fabric publishes nothing, because devicePlugin.enabled is false and dra.enabled is not true."

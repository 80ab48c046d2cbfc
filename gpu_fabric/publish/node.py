"""The agent's last step: offering a pool's GPUs to the kubelet, unless someone else does."""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_fabric import pci, publish
from gpu_fabric.fabric import Board, FabricError
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.plan.publishers import RunBy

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

    def rivals(self, group: GpuGroup) -> Outcome:
        """`blocked` while someone else publishes this node's GPUs. Until that ends, nothing new is granted."""
        allocatable = {}
        with contextlib.suppress(publish.KubeletError):
            allocatable = self._kubelet.allocatable()
            self._kubelet.pods()  # starts the clock after which `workloads` believes the list
        found = publish.publishers(self._host, allocatable)
        rivals = [other for other in found if _is_rival(other, group)]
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
        group: GpuGroup,
        inventory: pci.Inventory,
        groups: Sequence[pci.UsableGroup],
        board: Board | None,
        *,
        accepting: bool,
    ) -> Outcome:
        """Offer `groups`, and read them back from the kubelet. Unless `accepting`, nothing new is granted."""
        if group.publisher.run_by is not RunBy.AGENT:
            withdrawn = self.withdraw(board)
            if not withdrawn.done:
                return withdrawn
            if group.publisher.run_by is RunBy.USER:
                return replace(withdrawn, reason="NothingPublished", message=_why_nothing(group))
            message = f"The GPUs are left to {group.publisher.title}."
            return replace(withdrawn, reason="PublishedByOther", message=message)
        if (plugin := self._open()) is None:
            return self._unreadable
        closed = (
            "it is being drained" if not accepting else "another publisher runs on it" if self._standing_back else ""
        )
        outcome = plugin.serve(_terms(group), inventory, groups, board, closed)
        return outcome if not accepting else self._standing_back or outcome

    def withdraw(self, board: Board | None = None) -> Outcome:
        """Undo everything, once no pod holds anything. `board` is needed only if `serve` has not had one."""
        plugin = self._open()
        return self._unreadable if plugin is None else plugin.withdraw(board)

    def workloads(self, group: GpuGroup, inventory: pci.Inventory) -> list[str] | None:
        """Who uses the pool's GPUs, or None while that cannot be known. After a draining `serve` it can only shrink."""
        selection = pci.Selection(group.devices.ids or (), group.devices.addresses or (), nvswitches=True)
        plugin = self._open()
        return None if plugin is None else plugin.workloads(inventory, pci.select(inventory, selection).addresses)

    def held(self) -> set[str]:
        return {address for granted in self.grants() for address in granted.addresses}

    def free_leaked(self, board: Board, in_use: Collection[str] | None) -> None:
        board.free_leaked(in_use)

    def free_all(self, board: Board) -> None:
        with contextlib.suppress(FabricError):  # one that is down starts cold, once its record is gone
            for partition in board.table():
                if partition.active:
                    board.deactivate(partition.id)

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


def _terms(group: GpuGroup) -> publish.Terms:
    names = group.resources
    return publish.Terms(
        gpus=names.gpus,
        nvswitches=names.nvswitches,
        audio=names.audio,
        partitions=names.partitions,
        counter=names.counter,
        layout=group.layout,
        kata=group.workload == "kata",
    )


def _is_rival(other: publish.Publisher, group: GpuGroup) -> bool:
    if group.publisher.run_by is RunBy.USER:
        # People turn ours off to run their own. That clashes only if theirs needs the GPUs on NVIDIA's driver.
        return group.binder == "agent" and other.kind != "vfio-plugin"
    return other.kind not in group.publisher.seen_as


def _why_nothing(group: GpuGroup) -> str:
    if group.fabric_mode == "vgpu":
        return "gpu-fabric publishes nothing in mode vgpu."
    return "gpu-fabric publishes nothing, because devicePlugin.enabled is false and dra.enabled is not true."

"""The containers' share as the grant record, the gate and the kubelet show it."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import Board
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.publishers import SHARE_PLUGIN
from gpu_fabric.publish import stock
from gpu_fabric.publish.claims import audit
from gpu_fabric.publish.claims.ledger import holder_of
from gpu_fabric.publish.claims.record import CONTAINERS, Grant
from gpu_fabric.publish.containers.gate import Gate
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.kubelet.pod_resources import PodList
from gpu_fabric.publish.publisher import Services
from gpu_fabric.spec.resources import NVIDIA_GPU


class ShareStatus(NamedTuple):
    gpus: frozenset[str]
    offered: bool


class Share:
    """Call it from the agent's loop. What asks the kubelet raises KubeletError."""

    def __init__(self, services: Services, namespace: str) -> None:
        self.gate = Gate(services.host.root)
        self._services = services
        self._has_chosen = False
        self._plugin_pods = f"{namespace}/{SHARE_PLUGIN.daemon_set_name('')}"

    @property
    def gpus(self) -> frozenset[str]:
        """The GPUs that were chosen, on whichever driver they are now."""
        return self._services.file.record.container_gpus

    @property
    def partition(self) -> frozenset[str]:
        """The GPUs of the partition that is kept for containers. While the split changes, they are the earlier ones."""
        return frozenset(address for grant in self._grants() for address in grant.addresses)

    @property
    def plugin_may_run(self) -> bool:
        return self.gate.is_open or self.gate.is_closing

    def status(self) -> ShareStatus | None:
        """None where nothing of a share is left."""
        return ShareStatus(self.gpus, self.gate.is_open) if self.gpus or self.partition or self.plugin_may_run else None

    def choose(self, gpus: frozenset[str]) -> None:
        """Raises RecordError or StoreError."""
        self._has_chosen = True
        if self.gpus:
            self.gate.reopen_closing()  # containers outlive their plugin, and an empty share would not show them
        with self._services.file.lock:
            self._services.file.commit(replace(self._services.file.record, container_gpus=gpus))

    def recover(self, *, partitioned: bool) -> None:
        """If the grant record has been lost under a running plugin, take the share from the gate."""
        file = self._services.file
        if not (file.restored or self.gpus or self._has_chosen) and (gpus := self.gate.gpus()):
            with file.lock:
                file.update(replace(file.record, container_gpus=gpus))
            if partitioned:
                self._services.claims.adopt(Grant(CONTAINERS, tuple(sorted(gpus)), is_partition=True, activated=True))

    def vms_on(self, gpus: Collection[str]) -> list[str]:
        grants = self._services.claims.grants()
        return sorted({holder_of(grant) for grant in grants if not set(grant.addresses).isdisjoint(gpus)})

    def opened(self, gpus: Collection[str]) -> set[str]:
        """Those that a process works on, through either driver."""
        return {holder.address for holder in self._services.users.of(gpus)}

    def may_go_to_vms(self, gpus: Collection[str]) -> bool:
        """Whether our publisher has yet to take one of these off its offer."""
        return not set(gpus).isdisjoint(self._services.claims.grantable())

    def containers_on(self, gpus: Collection[str]) -> list[str]:
        """The pods and processes that have one of these GPUs through NVIDIA's driver."""
        host, pods = self._services.host, self._settled_pods().pods
        theirs = (replace(each, devices=tuple(d for d in each.devices if d[0] == NVIDIA_GPU)) for each in pods)
        found = {each.pod for each in theirs if rivals.uses(host, each, gpus)}
        opened = (holder for holder in self._services.users.of(gpus) if holder.through != "vfio")
        return sorted(found.union(holder.pod or str(holder) for holder in opened))

    def stop_plugin(self) -> list[str]:
        """Close the gate, at which the controller takes the plugin away. Returns its pods that are still there."""
        self.gate.start_closing()
        if not self.gate.is_closing:
            return []
        return [each.pod for each in self._settled_pods().pods if each.pod.startswith(self._plugin_pods)]

    def keep_partition(self, board: Board | None) -> bool:
        """Have the share's partition activated, and kept so. Whether it is active now."""
        services, addresses = self._services, tuple(sorted(self.gpus))
        services.claims.adopt(Grant(CONTAINERS, addresses, is_partition=True))
        services.partitions.use_board(board)
        services.mender.read_back()
        is_up = board is not None and board.failure is None and not audit.is_cut(board, addresses)
        return is_up and any(grant.activated for grant in self._grants())

    def partition_has_failed(self) -> bool:
        return self._services.partitions.failures.withholds(self.gpus)

    def release_partition(self) -> None:
        self._services.claims.release(CONTAINERS)

    def dissolve(self) -> Outcome:
        """Forget the share of an idle node whose plugin has gone, and deactivate its partition."""
        self.release_partition()
        with self._services.file.lock:
            self._services.file.update(replace(self._services.file.record, container_gpus=frozenset()))
        return stock.finish_partitions(self._services, Reason.WITHDRAWN.outcome())

    def _grants(self) -> tuple[Grant, ...]:
        return self._services.claims.grants("containers")

    def _settled_pods(self) -> PodList:
        pods = self._services.kubelet.pods()
        if not pods.settled:
            raise KubeletError("the kubelet has only just started, and may not list every pod yet")
        return pods

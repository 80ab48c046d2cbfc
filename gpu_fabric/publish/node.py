"""Publishing on one node, as the agent's steps see it. This is where a pool's publisher is chosen."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import Board
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Fault, Outcome
from gpu_fabric.plan import capacity
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import GpuGroup, NodePlan
from gpu_fabric.plan.publishers import SHARE_PLUGIN, Interface, RunBy
from gpu_fabric.publish import stock
from gpu_fabric.publish.claims import audit
from gpu_fabric.publish.claims.ledger import GrantStatus, holder_of
from gpu_fabric.publish.containers.share import Share
from gpu_fabric.publish.device_plugin import plugin
from gpu_fabric.publish.dra.cluster import Cluster
from gpu_fabric.publish.dra.driver import DraDriver
from gpu_fabric.publish.errors import KubeletError, RecordError
from gpu_fabric.publish.external import ExternalPublisher
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.kubelet.pod_resources import PodResourcesClient
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.publish.publisher import NodePublisher, PatchStatus, ReadStatus, Services, Usable
from gpu_fabric.publish.workloads import find_workloads
from gpu_fabric.spec.resources import DRA_DRIVER, PARTITION_SIZES


def _own_publishers(services: Services, cluster: Cluster | None) -> dict[Interface | None, NodePublisher]:
    """The publishers that the agent runs itself. Any other is an `ExternalPublisher`."""
    own: dict[Interface | None, NodePublisher] = {Interface.DEVICE_PLUGIN: plugin.build(services)}
    return own | ({Interface.DRA: DraDriver(services, cluster)} if cluster else {})


class Publishing:
    """A node's publishers and claims. Call it from the agent's loop; `held`, `grants` and `free_*` from any thread.

    `pod` is the agent's own, as namespace/name. The three callables are called from other threads too. Only a
    pool of our DRA driver needs the `cluster`.
    """

    def __init__(
        self,
        host: Host,
        state_dir: Path,
        *,
        pod: str,
        patch_node_status: PatchStatus,
        wake: Callable[[], None],
        read_node_status: ReadStatus = lambda: None,
        cluster: Cluster | None = None,
    ) -> None:
        kubelet = PodResourcesClient(KubeletPaths.of(host), pod, host.clock)
        self._services = Services.build(host, state_dir, kubelet, patch_node_status, wake, read_node_status)
        self._own = _own_publishers(self._services, cluster)
        self.share = Share(self._services, pod.partition("/")[0])
        self._external: NodePublisher = ExternalPublisher()
        self._unclaimed: list[str] = []
        self._stranded: list[pci.Holder] = []

    def use_inventory(self, inventory: pci.Inventory) -> None:
        self._services.users.update(inventory)

    def begin_pass(self, plan: NodePlan) -> bool:
        """Returns whether the node is to have a share for containers, or still has some of one."""
        has_share = not self._record_failure() and (plan.container_gpus > 0 or self.share.status() is not None)
        if has_share:
            self.share.recover(partitioned=plan.primary.fabric_mode == "shared-nvswitch")
        self._services.users.with_containers = has_share
        return has_share

    def rivals(self, group: GpuGroup, gpus: Collection[str]) -> Outcome:
        """Look for other publishers of the group's `gpus`. The outcome is `blocked` while one is in the way."""
        allocatable = {}
        with contextlib.suppress(KubeletError):
            allocatable = self._services.kubelet.allocatable()
            self._services.kubelet.pods()  # starts the time after which `workloads` believes the list
        found = rivals.scan(self._services.host, allocatable)
        in_the_way = [other for other in found if rivals.is_rival(other, group)]
        if in_the_way and group.publisher.run_by is RunBy.AGENT:
            spared = rivals.keeping_off(self._services.host, allocatable, set(gpus) - self.share.gpus)
            # The plugin that has passed our gate is ours, and is stopped before a GPU of its goes to VMs.
            spared.update(SHARE_PLUGIN.seen_as if self.share.plugin_may_run else ())
            in_the_way = [other for other in in_the_way if other.kind not in spared]
        if in_the_way:
            named, fix = " and ".join(map(str, in_the_way)), rivals.how_to_stop(in_the_way)
            message = f"This node's GPUs are also published by {named}, so gpu-fabric has paused. {fix}"
            return Reason.FOREIGN_PUBLISHER.outcome(message)
        return Reason.NO_RIVAL.outcome(f"The GPUs are published by {' and '.join(map(str, found))}." if found else "")

    def serve(self, group: GpuGroup, usable: Usable, *, accepting: bool) -> Outcome:
        """Have the group's publisher make its offer, once our others are withdrawn. It grants only if `accepting`."""
        inventory, board = usable.inventory, usable.board
        chosen = self._own[group.publisher.interface] if group.publisher.run_by is RunBy.AGENT else self._external
        withdrawn = self._withdraw(board, but=chosen)
        if not withdrawn.done:
            return withdrawn
        outcome = chosen.serve(group, usable, accepting=accepting)
        self._unclaimed, self._stranded = self._audit(group, inventory, board) if board else ([], [])
        return replace(outcome, warnings=(*withdrawn.warnings, *outcome.warnings))

    def withdraw(self, board: Board | None = None) -> Outcome:
        """Undo everything, once no pod holds anything. `board` is needed only if `serve` has not had one."""
        self._unclaimed, self._stranded = [], []
        return self._withdraw(board, but=None)

    def faults(self) -> dict[str, Fault]:
        """The GPUs with which no partition can be activated, by address."""
        failed = [] if self._record_failure() else self._services.partitions.failures.examined()
        return {gpus[0]: audit.activation_fault(gpus[0]) for gpus in failed if len(gpus) == 1}

    def warnings(self) -> tuple[str, ...]:
        """What is wrong with the partitions, each as "Reason: message". It holds whichever step has stopped a pass."""
        if self._record_failure():
            return ()
        claims, partitions = self._services.claims, self._services.partitions
        lost = {
            holder_of(grant): grant for grant in (*claims.grants(), *claims.grants("containers")) if grant.link_lost
        }
        return (
            *(audit.link_lost(holder, grant, partitions.board) for holder, grant in sorted(lost.items())),
            *(audit.activation_warning(gpus) for gpus in partitions.failures.examined() if len(gpus) > 1),
            *audit.stranded_warnings(self._stranded),
            *self._unclaimed,
        )

    def lost_nvlink(self) -> set[str]:
        """The pods that `warnings` says have lost NVLink, as namespace/name."""
        granted = [grant.pod for grant in self._services.claims.grants() if grant.link_lost]
        return set(filter(None, (*granted, *(holder.pod for holder in self._stranded))))

    def holders(self) -> dict[str, str]:
        """The pod that has each GPU: from our grants, and from the kubelet's last list for other plugins' GPUs."""
        host, pods = self._services.host, self._services.kubelet.last
        others = {a: each.pod for each in (pods.pods if pods else ()) for a in rivals.named_gpus(host, each)}
        return others | {address: each.pod for each in self.grants() if each.pod for address in each.addresses}

    def workloads(self, group: GpuGroup, inventory: pci.Inventory) -> list[str] | None:
        """Who uses the group's GPUs, or None while that cannot be known. While not accepting, it can only shrink."""
        if self._record_failure():
            return None
        selection = pci.Selection(group.devices.ids or (), group.devices.addresses or (), nvswitches=True)
        return find_workloads(self._services, self._own.values(), inventory, pci.select(inventory, selection).addresses)

    def claimed(self) -> int | None:
        """How many devices of NVIDIA's DRA driver pods have, by the kubelet's last list. None without one."""
        pods = self._services.kubelet.last
        return len({each for pod in pods.pods for each in pod.claimed if each[0] == DRA_DRIVER}) if pods else None

    def kubelet_refuses_get(self) -> bool:
        return self._services.kubelet.refuses_get()

    def held(self) -> set[str]:
        return {address for grant in self.grants() for address in grant.addresses}

    def grants(self) -> list[GrantStatus]:
        return [] if self._record_failure() else self._services.claims.statuses()

    def offered(self) -> dict[str, int]:
        return {resource: count for each in self._own.values() for resource, count in each.offered().items()}

    def free(self, group: GpuGroup, gpus: int) -> Free | None:
        """How many VMs of each size could get GPUs, where the node has so many for them. None if we do not publish."""
        if group.publisher.run_by is not RunBy.AGENT or group.publisher.interface not in self._own:
            return None
        sizes = PARTITION_SIZES if group.partition_sizes else capacity.cut_sizes(gpus)
        return self._own[group.publisher.interface].free(sizes, with_switches=group.whole_board)

    def free_leaked(self, board: Board, in_use: Collection[str] | None) -> None:
        self._services.partitions.free_leaked(board, in_use)

    def free_all(self, board: Board) -> None:
        self._services.partitions.free_all(board)

    def close(self) -> None:
        """Stop serving, for the agent's shutdown. It releases nothing."""
        for publisher in self._own.values():
            publisher.close()
        self._services.mender.close()
        self._services.partitions.close()
        self._services.kubelet.close()

    def _audit(self, group: GpuGroup, inventory: pci.Inventory, board: Board) -> tuple[list[str], list[pci.Holder]]:
        """Warnings about partitions that nobody holds, and the VMs of another publisher that lack theirs."""
        services = self._services
        services.users.update(inventory)
        if group.publisher.run_by is RunBy.AGENT:
            with services.file.lock:  # a partition is in the record from before its activation until after its end
                record = services.file.record
                accounted = set[str]().union(*record.released, *(grant.addresses for grant in record.grants))
                return audit.of_grants(board, services.users, accounted), []
        if group.publisher.interface is not Interface.DRA:
            return [], []  # partitions are activated by hand, before anything holds them
        claimed = self.claimed()
        unclaimed = [] if claimed is None else audit.of_dra_claims(services.host, inventory, board, claimed)
        return unclaimed, audit.stranded(board, services.users)

    def _withdraw(self, board: Board | None, *, but: NodePublisher | None) -> Outcome:
        if failure := self._record_failure():
            return failure
        if board is not None:
            self._services.partitions.use_board(board)
        outcome = Reason.WITHDRAWN.outcome()
        for publisher in (self._external, *self._own.values()):
            if publisher is not but and outcome.done:
                latest = publisher.withdraw()
                outcome = replace(latest, warnings=(*outcome.warnings, *latest.warnings))
        return outcome if but in self._own.values() else stock.finish_partitions(self._services, outcome)

    def _record_failure(self) -> Outcome | None:
        """Load the grant record unless that has been done. The outcome to report if it cannot be."""
        try:
            self._services.file.load()
        except (RecordError, HostError) as error:
            return Reason.GRANT_RECORD_UNREADABLE.outcome(str(error))
        return None

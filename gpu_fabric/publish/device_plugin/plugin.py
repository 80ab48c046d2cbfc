"""Our device plugin as a `NodePublisher`."""

from collections.abc import Collection
from dataclasses import dataclass

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import FabricError
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.publish import stock
from gpu_fabric.publish.claims import cdi
from gpu_fabric.publish.claims.ledger import holder_of
from gpu_fabric.publish.claims.offerable import OfferablePartitions
from gpu_fabric.publish.device_plugin import kata
from gpu_fabric.publish.device_plugin.allocator import Allocator
from gpu_fabric.publish.device_plugin.offer import Offer, Pause, ResourceNames, passthrough_warnings
from gpu_fabric.publish.device_plugin.servers import Servers
from gpu_fabric.publish.device_plugin.status_patcher import StatusPatcher
from gpu_fabric.publish.device_plugin.tracker import PodTracker
from gpu_fabric.publish.device_plugin.watcher import Watcher
from gpu_fabric.publish.errors import CHECK_THE_API, KubeletError, NodeStatusError, RecordError, caught
from gpu_fabric.publish.kubelet.pod_resources import PodList
from gpu_fabric.publish.publisher import Services, Usable
from gpu_fabric.publish.worker import Worker

_PAUSED, _UNWRITABLE = Pause(stock.PAUSED), Pause(stock.UNWRITABLE)


@dataclass(frozen=True)
class PluginSettings:
    """What a pool asks of the plugin. With a `layout`, only partitions of those sizes are offered."""

    names: ResourceNames
    layout: tuple[int, ...] | None
    kata: bool
    numa_hints: bool = False


class DevicePlugin:
    """Our device plugin. Call it from one thread; it serves the kubelet on threads of its own. `build` makes one."""

    def __init__(
        self,
        services: Services,
        tracker: PodTracker,
        allocator: Allocator,
        servers: Servers,
        patcher: StatusPatcher,
        watcher: Worker,
    ) -> None:
        self._services, self._tracker, self._allocator = services, tracker, allocator
        self._servers, self._patcher, self._watcher = servers, patcher, watcher

    def serve(self, group: GpuGroup, usable: Usable, *, accepting: bool) -> Outcome:
        given = group.resources
        names = ResourceNames(given.gpus, given.nvswitches, given.audio, given.partitions, given.counter)
        settings = PluginSettings(names, group.layout, kata=group.workload == "kata", numa_hints=group.numa_hints)
        return self.publish(settings, usable, None if accepting else _PAUSED)

    def publish(self, settings: PluginSettings, usable: Usable, pause: Pause | None) -> Outcome:
        """Offer the usable devices, and read them back from the kubelet."""
        services, names = self._services, settings.names
        record_error = caught(RecordError, services.file.read_back)
        pause = pause or (_UNWRITABLE if record_error else None)
        if pause:
            self._allocator.pause(pause)
        else:
            services.partitions.resume_serving()
        services.users.update(usable.inventory)
        services.partitions.use_board(usable.board)
        self._tracker.look_for(names)
        kubelet_error = caught(KubeletError, self._tracker.poll)
        devices, kept = stock.hand_to_claims(services, usable, set(names.partitions.values()), by_cdev=settings.kata)
        services.mender.read_back()
        if kubelet_error and not (services.file.restored or self._tracker.has_looked):
            return stock.waiting_for_kubelet(kubelet_error)  # nobody knows yet what pods hold

        fabric_error = None
        try:
            offerable = stock.partitions(services, devices, names.partitions.keys(), settings.layout)
        except FabricError as error:
            offerable, fabric_error = OfferablePartitions(), error
        granted, outsiders = stock.granted(services), stock.outsiders(services, devices)
        # A GPU that has left the bus can no longer say what came with it.
        before = self._allocator.state()[0]
        kept = {a: device for a, device in {**before.devices, **before.kept, **kept}.items() if a in granted}
        offer = Offer(names, devices, offerable.table, pause, settings.kata, kept, settings.numa_hints)
        self._allocator.set_offer(offer, frozenset(holder.address for holder in outsiders))
        try:
            cdi.write(services.host.root, kata.cdi_specs(*self._allocator.state()))
        except OSError as error:
            self.pause(Pause("its CDI files cannot be written"))
            message = f"Cannot write to /{cdi.FOLDER} ({error.strerror}). Kata needs the files there; make it writable."
            return Reason.CDI_NOT_WRITABLE.outcome(message)
        if kubelet_error := caught(KubeletError, self._register) or kubelet_error:
            return stock.waiting_for_kubelet(kubelet_error)

        keys = frozenset(filter(None, (*names.served, names.counter)))
        removal_error = caught(NodeStatusError, lambda: self._patcher.remove_keys(keep=keys))
        patch_error = caught(NodeStatusError, self._patcher.write)
        warnings = (
            *offerable.warnings,
            *passthrough_warnings(offer),
            *map(stock.outsider_warning, outsiders),
            *(f"The agent {each}." for each in (services.partitions.error, removal_error, patch_error) if each),
            *self._patcher.warnings(),
        )
        if record_error:
            return stock.unrecordable(record_error, warnings)
        if pause:
            return Reason.NOT_GRANTING.outcome(f"Nothing new is granted: {pause.why}.", warnings)
        if fabric_error:
            return stock.unlisted(fabric_error, warnings)
        if settings.layout and offerable.room_for is not None:
            message = f"devicePlugin.partitions is {list(settings.layout)}, and this board has room for"
            message = f"{message} {offerable.room_for}. Choose a smaller layout."
            return Reason.LAYOUT_DOES_NOT_FIT.outcome(message, warnings)
        if not any(map(offer.members, names.exclusive)):
            return stock.nothing(warnings, partitioned=bool(names.partitions))
        if patch_error and names.counter:
            message = f"No pod can be scheduled: the agent {patch_error}. {CHECK_THE_API}."
            return Reason.COUNTER_NOT_PUBLISHED.outcome(message)
        return Reason.PUBLISHED.outcome(f"The kubelet has {', '.join(sorted(self._servers.resources))}.", warnings)

    def pause(self, pause: Pause) -> None:
        """Grant nothing new until the next `serve`."""
        self._allocator.pause(pause)
        self._servers.refresh()
        self._patcher.write_soon()

    def withdraw(self) -> Outcome:
        claims = self._services.claims
        if self._servers.resources or claims.grants("plugin"):
            self.pause(Pause("its GPUs are being withdrawn"))
        if claims.grants("plugin") and (kubelet_error := caught(KubeletError, self._tracker.poll)):
            return stock.waiting_for_kubelet(kubelet_error)
        if holders := sorted(set(map(holder_of, claims.grants("plugin")))):
            self._watcher.run_soon()
            return Reason.GPUS_IN_USE.outcome(f"Waiting for {', '.join(holders)} to end.")

        self._servers.retire(self._servers.resources)
        self._allocator.set_offer(Offer(pause=Pause("its GPUs have been withdrawn")))
        self._tracker.look_for(ResourceNames())
        try:
            cdi.write(self._services.host.root, ())
        except OSError as error:
            message = f"Cannot remove our files from /{cdi.FOLDER} ({error.strerror}). Make it writable."
            return Reason.CDI_NOT_WRITABLE.outcome(message)
        try:
            self._patcher.remove_keys()
        except NodeStatusError as error:
            return Reason.NODE_STATUS_NOT_CLEARED.outcome(f"The agent {error}. {CHECK_THE_API}.")
        return Reason.WITHDRAWN.outcome("Our device plugin offers nothing.", tuple(self._patcher.warnings()))

    def follow(self, pods: PodList) -> None:
        self._tracker.follow(pods)

    def offered(self) -> dict[str, int]:
        return {resource: len(ids) for resource, ids in self._servers.healthy().items()}

    def free(self, sizes: Collection[int], *, with_switches: bool) -> Free:
        offer, usage = self._allocator.state()
        return offer.free(sizes, usage, with_switches=with_switches)

    def close(self) -> None:
        self._patcher.close()
        self._watcher.close()
        self._servers.stop()

    def _register(self) -> None:
        """Serve the current offer, and see it arrive at the kubelet. Raises KubeletError."""
        self._servers.arrange()
        self._servers.maintain()
        self._watcher.run_soon()
        self._services.partitions.deactivate_released_soon()
        self._servers.read_back(self._services.kubelet)


def build(services: Services) -> DevicePlugin:
    """A plugin that has no socket and no thread until it is told to serve."""

    def grants_changed() -> None:
        servers.refresh()
        patcher.write_soon()
        services.wake()

    def stream_changed() -> None:
        watcher.run_soon()
        patcher.write_soon()
        services.wake()

    clock = services.host.clock
    tracker = PodTracker(services.claims, services.users, services.kubelet, clock, grants_changed)
    allocator = Allocator(services.claims, tracker, clock, grants_changed)
    servers = Servers(services.host, allocator, stream_changed)
    patcher = StatusPatcher(services.file, servers.counts, services.patch_status, services.read_status, clock)
    watcher = Worker("device plugin", clock, Watcher(services, servers, tracker, patcher))
    return DevicePlugin(services, tracker, allocator, servers, patcher, watcher)

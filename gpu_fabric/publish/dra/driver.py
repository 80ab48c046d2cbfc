"""Our DRA driver as a `NodePublisher`."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from gpu_fabric.api.reasons import Reason
from gpu_fabric.fabric import FabricError
from gpu_fabric.outcome import Outcome
from gpu_fabric.pci.inventory import root_complex
from gpu_fabric.plan.capacity import Free
from gpu_fabric.plan.node_plan import GpuGroup
from gpu_fabric.publish import stock
from gpu_fabric.publish.claims.devices import Device, shared_group_warnings
from gpu_fabric.publish.claims.offerable import OfferablePartitions
from gpu_fabric.publish.dra.claim_ids import ClaimId
from gpu_fabric.publish.dra.cluster import Cluster
from gpu_fabric.publish.dra.files import ClaimFiles
from gpu_fabric.publish.dra.offer import Attributes, Offer, attributes_of
from gpu_fabric.publish.dra.preparer import Preparer
from gpu_fabric.publish.dra.slice_writer import SliceWriter
from gpu_fabric.publish.dra.tracker import ClaimTracker
from gpu_fabric.publish.errors import CHECK_THE_API, ClusterError, KubeletError, RecordError, caught
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.kubelet.dra_server import DraServer
from gpu_fabric.publish.kubelet.pod_resources import PodList
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.publish.publisher import Services, Usable
from gpu_fabric.publish.worker import Worker
from gpu_fabric.spec import own_dra

_POLL_SECONDS = 1.0


class DraDriver:
    """Call it from one thread. It has no socket, thread or watch until it is told to serve."""

    def __init__(self, services: Services, cluster: Cluster) -> None:
        host, paths = services.host, KubeletPaths.of(services.host)
        self._services, self._cluster = services, cluster
        self._files, self._tracker = ClaimFiles(paths), ClaimTracker(services)
        self._preparer = Preparer(services, cluster, self._tracker, self._files, self._changed)
        self._server = DraServer(paths, own_dra.DRIVER, cluster.node, self._preparer, host.clock, self._changed)
        self._slice = SliceWriter(cluster, host.clock, self._preparer.slice_devices, lambda: self._server.registered)
        self._watcher = Worker("DRA driver", host.clock, self._watch)
        self._device_class = ""
        self._rivals_stamp: object = None

    def serve(self, group: GpuGroup, usable: Usable, *, accepting: bool) -> Outcome:
        services, partitioned = self._services, bool(group.partition_sizes)
        record_error = caught(RecordError, services.file.read_back)
        pause = stock.PAUSED if not accepting else stock.UNWRITABLE if record_error else None
        if pause:
            self._preparer.set_offer(replace(self._preparer.offer, pause=pause))
        else:
            services.partitions.resume_serving()
        services.users.update(usable.inventory)
        services.partitions.use_board(usable.board)
        kubelet_error = caught(KubeletError, lambda: self._read_pods(partitioned=partitioned))
        devices, _ = stock.hand_to_claims(services, usable, {own_dra.DRIVER} if partitioned else (), by_cdev=False)
        services.mender.read_back()
        if kubelet_error and not (services.file.restored or self._tracker.has_looked):
            return stock.waiting_for_kubelet(kubelet_error)  # nobody knows yet what pods hold

        fabric_error = None
        try:
            offerable = stock.partitions(services, devices, group.partition_sizes)
        except FabricError as error:
            offerable, fabric_error = OfferablePartitions(), error
        outsiders = stock.outsiders(services, devices)
        offer = Offer(
            pool=group.pool,
            devices=devices,
            attributes={address: self._attributes(device, usable) for address, device in devices.items()},
            table=offerable.table if partitioned else None,
            occupied=frozenset(holder.address for holder in outsiders),
            pause=pause,
        )
        self._device_class = group.device_class or ""
        files_error = caught(OSError, self._tidy_files)
        self._preparer.set_offer(replace(offer, pause="its CDI files cannot be written") if files_error else offer)
        self._server.set_health(
            {
                own_dra.device_name(a): a not in usable.faulty
                for a in (*devices, *usable.faulty, *stock.granted(services))
            }
        )
        self._listen()
        self._cluster.watch_slices(self._slice.write_soon)
        slice_error = caught(ClusterError, self._slice.write)
        services.partitions.deactivate_released_soon()

        warnings = (
            *offerable.warnings,
            *(() if partitioned else shared_group_warnings(devices)),
            *map(stock.outsider_warning, outsiders),
            *([f"The agent {services.partitions.error}."] if services.partitions.error else ()),
        )
        if files_error:
            return _unwritable(files_error)
        if slice_error:
            return _slice_failed(slice_error)
        if kubelet_error := kubelet_error or self._server.error:
            return stock.waiting_for_kubelet(kubelet_error)
        if record_error:
            return stock.unrecordable(record_error, warnings)
        if pause:
            return Reason.NOT_GRANTING.outcome(f"Nothing new is granted: {pause}.", warnings)
        if fabric_error:
            return stock.unlisted(fabric_error, warnings)
        if not (offer.table if partitioned else devices):
            return stock.nothing(warnings, partitioned=partitioned)
        return Reason.PUBLISHED.outcome(f"The node's ResourceSlice has {', '.join(self.offered())}.", warnings)

    def withdraw(self) -> Outcome:
        # The folder is made before the first slice and goes after the last, so other pools need no request.
        if not (self._server.listening or self._files.exist() or self._tracker.pods()):
            return Reason.WITHDRAWN.outcome()
        self._preparer.set_offer(Offer(pause="its GPUs are being withdrawn"))
        if slice_error := caught(ClusterError, self._slice.write):
            return _slice_failed(slice_error)
        if self._tracker.pods():
            self._listen()
            with contextlib.suppress(KubeletError):
                self.follow(self._services.kubelet.pods())
        if pods := self._tracker.pods():
            return Reason.GPUS_IN_USE.outcome(f"Waiting for {', '.join(pods)} to end. Delete a pod that cannot start.")
        self._server.stop()
        self._cluster.stop_watching()
        if files_error := caught(OSError, self._files.remove_all):
            return _unwritable(files_error)
        return Reason.WITHDRAWN.outcome("Our DRA driver offers nothing.")

    def follow(self, pods: PodList) -> None:
        self._tracker.follow(pods)

    def offered(self) -> dict[str, int]:
        counts = self._preparer.offer.counts(stock.granted(self._services)) if self._server.registered else {}
        return {own_dra.class_beside(self._device_class, each): count for each, count in counts.items() if count}

    def free(self, sizes: Collection[int], *, with_switches: bool) -> Free:
        return self._preparer.offer.free(sizes, stock.granted(self._services), with_switches=with_switches)

    def close(self) -> None:
        self._watcher.close()
        self._server.stop()
        self._cluster.stop_watching()
        self._slice.close()

    def _read_pods(self, *, partitioned: bool) -> None:
        pods = self._services.kubelet.pods()
        self._tracker.adopt(pods, partitioned=partitioned)
        self._tracker.follow(pods)

    def _attributes(self, device: Device, usable: Usable) -> Attributes:
        address = device.address
        root = root_complex(self._services.host, address)
        return attributes_of(device, usable.inventory.functions[address].id, root, usable.uuids.get(address))

    def _tidy_files(self) -> None:
        self._files.make_folders()
        self._files.keep_only(lambda: {ClaimId.of(grant.owner).uid for grant in self._services.claims.grants("claim")})

    def _listen(self) -> None:
        self._server.start()
        self._watcher.run_soon()

    def _watch(self) -> float | None:
        self._server.maintain()
        if (stamp := rivals.stamp(self._services.host)) != self._rivals_stamp:
            self._rivals_stamp = stamp
            self._services.wake()
        return _POLL_SECONDS if self._server.listening else None

    def _changed(self) -> None:
        self._slice.write_soon()
        self._services.wake()


def _unwritable(error: OSError) -> Outcome:
    message = f"Cannot change {error.filename} ({error.strerror}). Claims need their files there; make it writable."
    return Reason.CDI_NOT_WRITABLE.outcome(message)


def _slice_failed(error: ClusterError) -> Outcome:
    return Reason.SLICE_NOT_WRITTEN.outcome(f"The agent {error}. {CHECK_THE_API}.")

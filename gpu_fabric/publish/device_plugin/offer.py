"""What a node offers, and the rules for handing it out. Nothing here has state or touches the host."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.pci import Kind
from gpu_fabric.plan import capacity
from gpu_fabric.publish.claims import packing
from gpu_fabric.publish.claims.devices import Device, has_every_switch, shared_group_warnings, vms_in
from gpu_fabric.publish.claims.record import Grant
from gpu_fabric.publish.errors import RefusedError


@dataclass(frozen=True)
class ResourceNames:
    """A pool's extended resources. `partitions` is by size, and `counter` counts GPUs across sizes."""

    gpus: str | None = None
    nvswitches: str | None = None
    audio: str | None = None
    partitions: Mapping[int, str] = field(default_factory=dict)
    counter: str | None = None

    @property
    def exclusive(self) -> list[str]:
        """The resources whose devices are granted. Audio functions come with their card, so theirs only counts."""
        return [name for name in (self.gpus, self.nvswitches, *self.partitions.values()) if name]

    @property
    def served(self) -> list[str]:
        """The resources that have a plugin, which the counter has not."""
        return [*self.exclusive, *filter(None, [self.audio])]

    def size_of(self, resource: str) -> int | None:
        return next((size for size, name in self.partitions.items() if name == resource), None)


@dataclass(frozen=True)
class Usage:
    """The devices that are in use. `occupied` addresses are open in a process that has no grant."""

    grants: Sequence[Grant] = ()
    occupied: frozenset[str] = frozenset()

    @property
    def of_pods(self) -> frozenset[str]:
        return frozenset(address for grant in self.grants for address in grant.addresses)

    @property
    def taken(self) -> frozenset[str]:
        return self.occupied | self.of_pods

    def without(self, resource: str, freed: Collection[str]) -> "Usage":
        """The usage without the grants of `freed`: the kubelet offers a device again only once its pod has ended."""
        kept = [g for g in self.grants if g.resource != resource or set(g.addresses).isdisjoint(freed)]
        return Usage(kept, self.occupied)


@dataclass(frozen=True)
class Pause:
    """A stop to new grants. Pods that have their devices are still served."""

    why: str  # a clause about the node, for messages


@dataclass(frozen=True)
class Offer:
    """The devices and partitions that the plugin hands out, and under which names."""

    names: ResourceNames = field(default_factory=ResourceNames)
    devices: Mapping[str, Device] = field(default_factory=dict)
    table: packing.Table = field(default_factory=dict)
    pause: Pause | None = None
    kata: bool = False
    kept: Mapping[str, Device] = field(default_factory=dict)
    """Devices that pods hold, and that go to nobody new."""
    numa_hints: bool = False

    def members(self, resource: str) -> list[str]:
        """The addresses that are listed under a resource."""
        if size := self.names.size_of(resource):
            return sorted({a for members in self.table.values() if len(members) == size for a in members})
        if resource == self.names.audio:
            return [audio for device in self.devices.values() for audio in device.audio]
        if resource == self.names.gpus:
            return [address for address, device in self.devices.items() if device.kind is Kind.GPU]
        if resource == self.names.nvswitches:
            # Beside a GPU, a switch would be granted twice over, and the kubelet does not say whether to the same pod.
            switches = {address for address, device in self.devices.items() if device.kind is Kind.NVSWITCH}
            return sorted(address for address in switches if self.devices[address].bundle <= switches)
        return []

    def health(self, resource: str, usage: Usage) -> dict[str, bool]:
        """Each listed address, and whether it is healthy.

        The kubelet counts each resource alone, so what another resource has taken is called unhealthy here. A held
        device stays healthy even if it is out of service: the scheduler subtracts it already, and would do so twice.
        """
        members = self.members(resource)
        own = {address for grant in usage.grants if grant.resource == resource for address in grant.addresses}
        if resource == self.names.audio:
            own = {audio for address in usage.of_pods & self.kept.keys() for audio in self.kept[address].audio}
        healthy = set() if self.pause or resource not in self.names.served else self._free(resource, usage.taken) | own
        return {address: address in healthy for address in sorted(own.union(members))}

    def hints(self, resource: str) -> dict[str, tuple[int, ...]]:
        """The NUMA nodes to tell the kubelet of, by GPU.

        It picks among the GPUs on the nodes that it has chosen. So each GPU gets the nodes of its whole partition or
        bundle, and no choice of nodes splits one. A GPU with no node would fit no choice, so then none has a hint.
        """
        if not self.numa_hints:
            return {}
        size = self.names.size_of(resource)
        together = [members for members in self.table.values() if len(members) == size]
        if resource == self.names.gpus:
            together = [self.devices[address].bundle for address in self.members(resource)]
        known = {address: device.numa for address, device in self.devices.items() if device.numa is not None}
        if not all(members <= known.keys() for members in together):
            return {}
        return {a: tuple(sorted({known[each] for each in members})) for members in together for a in members}

    def slots(self, usage: Usage) -> int:
        """The shared counter. A restarting kubelet would reject running pods if it fell below what they hold."""
        free = {} if self.pause else self._free_partitions(usage.taken)
        return len(usage.of_pods) + packing.safe_slots(free)

    def free(self, sizes: Collection[int], usage: Usage, *, with_switches: bool) -> capacity.Free:
        """How many requests of each size would be granted one after another."""
        if self.pause or not (self.names.gpus or self.names.partitions):
            return {}
        if not self.names.gpus:
            return capacity.in_partitions(self.table.values(), self.devices.keys() - usage.taken)
        gpus = self._free(self.names.gpus, usage.taken)
        if with_switches and not has_every_switch(self.devices, usage.taken):
            return {}
        return {
            size: vms_in(self.devices, gpus, size, lambda left, count: self._whole_bundles_first(left, (), count))
            for size in sizes
        }

    def choose(
        self, resource: str, available: Collection[str], required: Collection[str], count: int, usage: Usage
    ) -> list[str]:
        self._check_request(resource, count)
        # Devices that their last VM may still have open come second: the new pod would have to wait for it.
        for taken in (usage.taken, usage.without(resource, available).taken):
            if self.names.size_of(resource):
                free = self._free_partitions(taken)
                fitting = (n for n in free if len(free[n]) == count and set(required) <= free[n] <= set(available))
                if (number := packing.best_fit(fitting, free)) is not None:
                    return sorted(free[number])
            else:
                chosen = self._whole_bundles_first(self._free(resource, taken) & set(available), required, count)
                if len(chosen) == count:
                    return sorted(chosen)
        raise RefusedError(
            f"another pod has just taken the devices that {resource}: {count} needs; start the pod again"
        )

    def check(self, resource: str, addresses: Collection[str], usage: Usage) -> None:
        """Raise RefusedError unless these can be granted. The kubelet's choice need not be the preferred one."""
        self._check_request(resource, len(addresses))
        listed = ", ".join(sorted(addresses))
        if not set(addresses) <= set(self.members(resource)):
            raise RefusedError(f"{listed} cannot be used any more; start the pod again")
        if self.names.size_of(resource) and frozenset(addresses) not in self.table.values():
            raise RefusedError(f"the kubelet chose {listed}, which is no NVLink partition; start the pod again")
        taken = usage.without(resource, addresses).taken
        if any(self.devices[address].bundle & taken for address in addresses):
            raise RefusedError(f"{listed} is in use by another pod or process, wholly or in part; start the pod again")

    def _check_request(self, resource: str, count: int) -> None:
        if self.pause:
            raise RefusedError(f"this node grants no devices now: {self.pause.why}")
        size = self.names.size_of(resource)
        if size and count != size:
            sizes = ", ".join(f"{name}: {n}" for n, name in self.names.partitions.items())
            raise RefusedError(f"a container gets one whole partition, not {resource}: {count}; ask for one of {sizes}")

    def _free_partitions(self, taken: Collection[str]) -> dict[int, frozenset[str]]:
        return packing.without(self.table, taken)

    def _free(self, resource: str, taken: frozenset[str]) -> set[str]:
        if size := self.names.size_of(resource):
            return {a for members in self._free_partitions(taken).values() if len(members) == size for a in members}
        if resource == self.names.audio:
            return set(self.members(resource))
        return {address for address in self.members(resource) if self.devices[address].bundle.isdisjoint(taken)}

    def _whole_bundles_first(self, free: set[str], required: Collection[str], count: int) -> list[str]:
        """Up to `count` free devices. Part of a bundle is a last resort, since the rest of it then lies idle."""
        bundles = sorted({tuple(sorted(self.devices[address].bundle & free)) for address in free})
        chosen = list(required)
        chosen += [a for bundle in bundles if set(bundle) & set(required) for a in bundle if a not in required]
        rest = [bundle for bundle in bundles if set(bundle).isdisjoint(chosen)]
        for bundle in sorted(rest, key=len, reverse=True):
            if len(chosen) + len(bundle) <= count:
                chosen += bundle
                rest.remove(bundle)
        return [*chosen, *min(rest, key=len, default=())][:count]


def passthrough_warnings(offer: Offer) -> list[str]:
    """Warnings about IOMMU groups and audio functions that would surprise a tenant outside shared mode."""
    if not (offer.names.gpus and offer.names.nvswitches):
        return []
    gpus = [offer.devices[address] for address in offer.members(offer.names.gpus)]
    switches = {address for address, device in offer.devices.items() if device.kind is Kind.NVSWITCH}
    found = shared_group_warnings(offer.devices)
    if withheld := sorted(switches - set(offer.members(offer.names.nvswitches))):
        found.append(f"NVSwitches {', '.join(withheld)} are not offered, because they share an IOMMU group with a GPU.")
    if not offer.kata and len({bool(gpu.audio) for gpu in gpus}) > 1:
        found.append("Only some cards have an audio function, so a VM that asks for one may get a card without.")
    return found

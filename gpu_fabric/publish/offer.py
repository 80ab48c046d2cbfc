"""What a node offers, and the rules for handing it out. Nothing here has state or touches the host."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gpu_fabric.pci import Kind
from gpu_fabric.publish import partitions
from gpu_fabric.publish.devices import Device
from gpu_fabric.publish.endpoint import RefusedError
from gpu_fabric.publish.record import Grant


@dataclass(frozen=True)
class Terms:
    """A pool's resource names. `partitions` is by size; with `layout`, only those partitions are offered."""

    gpus: str | None = None
    nvswitches: str | None = None
    audio: str | None = None
    partitions: Mapping[int, str] = field(default_factory=dict)
    counter: str | None = None
    layout: tuple[int, ...] | None = None
    kata: bool = False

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
class Holdings:
    """`occupied` addresses are open in a process that has no grant."""

    grants: Sequence[Grant] = ()
    occupied: frozenset[str] = frozenset()

    @property
    def of_pods(self) -> frozenset[str]:
        return frozenset(address for grant in self.grants for address in grant.addresses)

    @property
    def taken(self) -> frozenset[str]:
        return self.occupied | self.of_pods

    def without(self, resource: str, freed: Collection[str]) -> "Holdings":
        """The kubelet hands a resource's devices out again only once their pod has ended, which is news to us."""
        kept = [g for g in self.grants if g.resource != resource or set(g.addresses).isdisjoint(freed)]
        return Holdings(kept, self.occupied)


@dataclass(frozen=True)
class Offer:
    """`table` holds the partitions on offer. While `closed` gives a reason, nothing new is granted."""

    terms: Terms = field(default_factory=Terms)
    devices: Mapping[str, Device] = field(default_factory=dict)
    table: partitions.Table = field(default_factory=dict)
    closed: str = ""

    def members(self, resource: str) -> list[str]:
        """The addresses that are listed under a resource."""
        if size := self.terms.size_of(resource):
            return sorted({a for members in self.table.values() if len(members) == size for a in members})
        if resource == self.terms.audio:
            return [audio for device in self.devices.values() for audio in device.audio]
        if resource == self.terms.gpus:
            return [address for address, device in self.devices.items() if device.kind is Kind.GPU]
        if resource == self.terms.nvswitches:
            # Beside a GPU, a switch would be granted twice over, and the kubelet does not say whether to the same pod.
            switches = {address for address, device in self.devices.items() if device.kind is Kind.NVSWITCH}
            return sorted(address for address in switches if self.devices[address].bundle <= switches)
        return []

    def health(self, resource: str, holdings: Holdings) -> dict[str, bool]:
        """The kubelet counts each resource alone, so what another resource has taken is called unhealthy here."""
        members = self.members(resource)
        own = {address for grant in holdings.grants if grant.resource == resource for address in grant.addresses}
        healthy = set() if self.closed else self._free(resource, holdings.taken) | (own & set(members))
        return {address: address in healthy for address in sorted(own.union(members))}

    def slots(self, holdings: Holdings) -> int:
        """The shared counter. A restarting kubelet would reject running pods if it fell below what they hold."""
        free = {} if self.closed else self._free_partitions(holdings.taken)
        return len(holdings.of_pods) + partitions.safe_slots(free)

    def choose(
        self, resource: str, available: Collection[str], required: Collection[str], count: int, holdings: Holdings
    ) -> list[str]:
        self._check_request(resource, count)
        # Devices that their last VM may still have open come second: the new pod would have to wait for it.
        for taken in (holdings.taken, holdings.without(resource, available).taken):
            if self.terms.size_of(resource):
                free = self._free_partitions(taken)
                fitting = (n for n in free if len(free[n]) == count and set(required) <= free[n] <= set(available))
                if (number := partitions.best_fit(fitting, free)) is not None:
                    return sorted(free[number])
            else:
                chosen = self._whole_bundles_first(self._free(resource, taken) & set(available), required, count)
                if len(chosen) == count:
                    return sorted(chosen)
        raise RefusedError(
            f"another pod has just taken the devices that {resource}: {count} needs; start the pod again"
        )

    def check(self, resource: str, addresses: Collection[str], holdings: Holdings) -> None:
        """The kubelet's choice need not be the preferred one."""
        self._check_request(resource, len(addresses))
        listed = ", ".join(sorted(addresses))
        if not set(addresses) <= set(self.members(resource)):
            raise RefusedError(f"{listed} cannot be used any more; start the pod again")
        if self.terms.size_of(resource) and frozenset(addresses) not in self.table.values():
            raise RefusedError(f"the kubelet chose {listed}, which is no NVLink partition; start the pod again")
        taken = holdings.without(resource, addresses).taken
        if any(self.devices[address].bundle & taken for address in addresses):
            raise RefusedError(f"{listed} is in use by another pod or process, wholly or in part; start the pod again")

    def nodes(self, addresses: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({node for address in addresses for node in self.devices[address].nodes}))

    def _check_request(self, resource: str, count: int) -> None:
        if self.closed:
            raise RefusedError(f"this node grants no devices now: {self.closed}")
        size = self.terms.size_of(resource)
        if size and count != size:
            sizes = ", ".join(f"{name}: {n}" for n, name in self.terms.partitions.items())
            raise RefusedError(f"a container gets one whole partition, not {resource}: {count}; ask for one of {sizes}")

    def _free_partitions(self, taken: Collection[str]) -> dict[int, frozenset[str]]:
        return partitions.without(self.table, taken)

    def _free(self, resource: str, taken: frozenset[str]) -> set[str]:
        if size := self.terms.size_of(resource):
            return {a for members in self._free_partitions(taken).values() if len(members) == size for a in members}
        if resource == self.terms.audio:
            return set(self.members(resource))
        return {address for address in self.members(resource) if self.devices[address].bundle.isdisjoint(taken)}

    def _whole_bundles_first(self, free: set[str], required: Collection[str], count: int) -> list[str]:
        """Part of a bundle is given only as a last resort, since the rest of it then lies idle."""
        bundles = sorted({tuple(sorted(self.devices[address].bundle & free)) for address in free})
        chosen = list(required)
        chosen += [a for bundle in bundles if set(bundle) & set(required) for a in bundle if a not in required]
        rest = [bundle for bundle in bundles if set(bundle).isdisjoint(chosen)]
        for bundle in sorted(rest, key=len, reverse=True):
            if len(chosen) + len(bundle) <= count:
                chosen += bundle
                rest.remove(bundle)
        return [*chosen, *min(rest, key=len, default=())][:count]

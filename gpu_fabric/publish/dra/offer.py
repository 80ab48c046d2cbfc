"""What a node lists in its slice, and which allocations it honours. Nothing here has state or touches the host."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpu_fabric import hardware
from gpu_fabric.pci import Kind
from gpu_fabric.plan import capacity
from gpu_fabric.publish.claims import packing
from gpu_fabric.publish.claims.devices import Device, has_every_switch, vms_in
from gpu_fabric.publish.dra.cluster import Object
from gpu_fabric.publish.errors import RefusedError
from gpu_fabric.spec import own_dra

_LONGEST_VALUE = 64

Attributes = Mapping[str, str | int]


def attributes_of(device: Device, pci_id: str, root: str | None, uuid: str | None) -> Attributes:
    """What a claim can select a GPU or NVSwitch by, besides its partitions. What is not known is left out."""
    found = {
        own_dra.MODEL: hardware.model_name(pci_id),
        own_dra.PCI_ID: pci_id,
        own_dra.UUID: uuid,
        own_dra.NUMA_NODE: device.numa,
        own_dra.PCIE_ROOT: root,
    }
    return {name: value for name, value in found.items() if value is not None}


@dataclass(frozen=True)
class Offer:
    """The devices that claims may be given. There is a `table` in shared mode."""

    pool: str = ""
    devices: Mapping[str, Device] = field(default_factory=dict)
    attributes: Mapping[str, Attributes] = field(default_factory=dict)
    table: packing.Table | None = None
    occupied: frozenset[str] = frozenset()
    """The devices that a process with no grant has open."""
    pause: str | None = None
    """Why nothing new is granted, as a clause about the node."""

    def listed(self, held: Collection[str]) -> list[str]:
        """The GPUs and NVSwitches of the slice. The scheduler takes the first that fit, so the order packs them.

        A held one stays, since the scheduler knows that it is taken. It knows nothing of its IOMMU group.
        """
        if self.pause:
            return []
        taken = self.occupied.union(held)
        ordered = self._by_groups() if self.table is None else packing.first_fit_order(self.table, taken)
        return [address for address in ordered if address in held or self.devices[address].bundle.isdisjoint(taken)]

    def slice_devices(self, held: Collection[str]) -> list[Object]:
        entries = []
        for address in self.listed(held):
            device = self.devices[address]
            own = {**self.attributes.get(address, {}), **self._seats(address)}
            entries.append(self._entry(address, "gpu" if device.kind is Kind.GPU else "nvswitch", address, own))
            entries += (self._entry(each, "audio", address, {}) for each in device.audio if self.table is None)
        return entries

    def counts(self, held: Collection[str]) -> dict[own_dra.DeviceType, int]:
        kinds = [self.devices[address].kind for address in self.listed(held)]
        return {"gpu": kinds.count(Kind.GPU), "nvswitch": kinds.count(Kind.NVSWITCH)}

    def free(self, sizes: Collection[int], held: Collection[str], *, with_switches: bool) -> capacity.Free:
        """How many claims of each size the scheduler would allocate one after another."""
        gpus = [each for each in self.listed(held) if each not in held and self.devices[each].kind is Kind.GPU]
        if self.table is not None:
            return capacity.in_partitions(self.table.values(), gpus)
        if with_switches and not has_every_switch(self.devices, self.occupied.union(held)):
            return {}
        return {
            size: vms_in(self.devices, set(gpus), size, lambda left, count: [a for a in gpus if a in left][:count])
            for size in sizes
        }

    def check(self, addresses: frozenset[str]) -> None:
        """Raise RefusedError unless a new claim can have these GPUs and NVSwitches now."""
        listed = ", ".join(sorted(addresses))
        if self.pause:
            raise RefusedError(f"this node grants no devices now: {self.pause}")
        if not addresses <= self.devices.keys() or (self.table is not None and addresses not in self.table.values()):
            raise RefusedError(
                f"{listed} is not in service now; see this node's GpuNode, or delete the pod to get other GPUs"
            )

    def _by_groups(self) -> list[str]:
        """One device of each IOMMU group comes before a second of any, as two claims of a burst cannot share one."""

        def rank(address: str) -> tuple[int, int, str]:
            bundle = sorted(self.devices[address].bundle)
            return bundle.index(address), len(bundle), address

        return sorted(self.devices, key=rank)

    def _seats(self, address: str) -> Attributes:
        found = {}
        for number, members in (self.table or {}).items():
            if address in members:
                found[own_dra.partition(len(members))] = number
                if len(members) > 1:
                    found[own_dra.seat(len(members))] = sorted(members).index(address)
        return found

    def _entry(self, address: str, device_type: own_dra.DeviceType, card: str, own: Attributes) -> Object:
        values = {own_dra.TYPE: device_type, own_dra.POOL: self.pool, own_dra.CARD: card, own_dra.PCI_BUS_ID: address}
        typed = {
            name: {"int": value} if isinstance(value, int) else {"string": value[:_LONGEST_VALUE]}
            for name, value in {**values, **own}.items()
        }
        return {"name": own_dra.device_name(address), "attributes": typed}

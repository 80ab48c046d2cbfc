"""How a node really stands, read from the simulators and never from our own reports."""

from gpu_fabric.api import cordons
from gpu_fabric.kube import kinds
from gpu_fabric.publish.kubelet.device_ids import address_of, device_id
from gpu_fabric.spec import names, own_dra
from gpu_fabric.spec.resources import PARTITION_SIZES
from tests.storm.cluster import claims
from tests.storm.cluster.admission import User, may

BY_CLAIM = "claim"  # stands for a resource's name where our DRA driver publishes


class Truth:
    """One reading. The host's part is taken over from the reading `before` if the host has not changed."""

    def __init__(self, machine, before=None):
        self.machine, self.stamp = machine, machine.stamp()
        if before and before.stamp == self.stamp:
            self._host = before._host
        else:
            host, nvidia = machine.host, machine.nvidia
            self._host = host.drivers(), host.unplug_requests(), nvidia.active(), nvidia.disturbed(), nvidia.mode()
        self.drivers, self.unplug_requests, self.routed, self.cuts, self._fabric_mode = self._host
        self.node = machine.world.server.find(kinds.NODE, machine.name)
        self.held = {address: vm for vm in machine.vms for address in vm.addresses}
        # What the kubelet has as healthy, held or free, by resource.
        self.healthy = machine.kubelet.devices.healthy() | self._in_slice() if machine.powered else {}
        ours = {resource: set(map(address_of, ids)) for resource, ids in self.healthy.items()}
        self.offer = {resource: gpus for resource, gpus in ours.items() if not gpus.isdisjoint(machine.gpus)}

    def _in_slice(self):
        """A slice gives nothing while its agent cannot read claims, which is also when that cannot change it."""
        machine, server = self.machine, self.machine.world.server
        listed = claims.listed(server, machine.name)
        reaches = (
            listed and server.up and machine.connected and may(server, User(names.AGENT), "get", kinds.RESOURCE_CLAIM)
        )
        if not (reaches and machine.dra.health(own_dra.DRIVER)):
            return {}
        if not machine.partitions:
            return {BY_CLAIM: list(map(device_id, listed))}
        sized = {n: [device_id(a) for a in listed if own_dra.partition(n) in listed[a]] for n in PARTITION_SIZES}
        return {f"{BY_CLAIM}-x{n}": ids for n, ids in sized.items() if ids}

    @property
    def lost_by_vms(self):
        """The GPUs that left the bus under a VM. Ours lists each for that VM alone. It comes back on nvidia."""
        return {a for vm in self.machine.vms if not vm.is_container for a in vm.addresses if a not in vm.drivers}

    @property
    def for_containers(self):
        """The GPUs that our pod of NVIDIA's plugin has found."""
        pods = self.machine.kubelet.containers("device-plugin") if self.machine.powered else ()
        return {gpu for pod in pods for gpu in pod.gpus}

    @property
    def agent_runs(self):
        return self.machine.powered and any(each.agent for each in self.machine.kubelet.containers("agent"))

    @property
    def fabric_answers(self):
        return not self.machine.partitions or (self._fabric_mode is not None and not self.machine.fabric_hangs)

    @property
    def cordoned(self):
        annotations = self.node["metadata"].get("annotations", {}) if self.node else {}
        return cordons.read(names.CORDON_ANNOTATION_PREFIX, annotations).reasons if annotations else {}

    def publishers(self):
        """Those that we have started: our plugin under each base name, and the pods of NVIDIA's."""
        pods = self.machine.kubelet.containers("device-plugin") if self.machine.powered else ()
        ours = {_base_and_size(resource)[0] for resource in self.offer}
        if self.machine.world.is_split and len(pods) == 1:
            # Then it is judged by GPU. One that it has found is its own until it stops, on whichever driver.
            taken = set().union(*self.offer.values()) - self.lost_by_vms
            return sorted(ours | ({pods[0].process.name} if taken & self.for_containers else set()))
        return sorted({*ours, *(pod.process.name for pod in pods)})

    def offers(self, gpu):
        """Whether the kubelet could give out this GPU, or another one for a partition that holds it."""
        for resource, gpus in self.offer.items():
            size = _base_and_size(resource)[1]
            mates = {a for each in self.machine.partitions.values() if gpu in each and len(each) == size for a in each}
            if gpus & {gpu, *mates} - self.held.keys():
                return True
        return False

    def obstacles(self):
        """Each reason why no VM could start here now, or once a running one has ended."""
        machine = self.machine
        if not (machine.powered and machine.kubelet.running):
            return ["its kubelet is down"]
        tenants = machine.world.tenants[machine]
        smallest = next(iter(tenants.limits().get(1, ())), None)
        listed = self.healthy.get(smallest, ())
        found = {
            "its agent does not run": not self.agent_runs,
            "Fabric Manager does not answer": not self.fabric_answers,
            "the kubelet has no GPU": not listed and not machine.vms,
            "the scheduler sees no room": self.offer.get(smallest, set()) - self.held.keys() and not tenants.fits(1),
        }
        return [obstacle for obstacle, holds in found.items() if holds]


def _base_and_size(resource):
    base, _, size = resource.rpartition("-x")
    return (base, int(size)) if size.isdecimal() else (resource, 1)

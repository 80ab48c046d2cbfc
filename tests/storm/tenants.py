"""VMs that start and end all through a storm, by way of the scheduler's count, the kubelet and the kernel."""

import collections
import itertools

from gpu_fabric.kube import kinds
from gpu_fabric.lab.device_manager import AdmissionError, PreStartError
from gpu_fabric.lab.dra_manager import ClaimError
from gpu_fabric.spec import PoolSpec, roles
from gpu_fabric.spec.resources import NVIDIA_GPU, PARTITION_SIZES, resources
from tests.storm.cluster import claims
from tests.storm.cluster.controllers import is_ready
from tests.storm.node.kubelet import TENANT
from tests.storm.node.machine import Vm
from tests.storm.truth import BY_CLAIM

_MEAN_ARRIVAL_SECONDS = 35
_RETRY_SECONDS = 8
_LIFETIMES = ((1, 10), (20, 90), (90, 240))


class StartError(Exception):
    """`addresses` are those that the kubelet had chosen, if it got so far."""

    def __init__(self, cause, addresses=()):
        super().__init__(cause)
        self.addresses = addresses


class Tenants:
    """One node's tenants. After a start has failed they try the smallest VM until one runs; `failure` says why."""

    kind = "vm"

    def __init__(self, machine):
        self._machine, self._scheduler, self._server = machine, machine.scheduler, machine.world.server
        self._serial, self._limits = itertools.count(1), (None, {})
        self.arriving, self.failure = False, None
        self.counts = collections.Counter()
        self._scheduler.spawn(self._arrive)

    def limits(self):
        """What a VM of each size asks for, by the pool that the node has now."""
        gpu_node = self._server.find(kinds.GPU_NODE, self._machine.name)
        if gpu_node and (stored := gpu_node["spec"]["pool"]) != self._limits[0]:
            self._limits = stored, self._limits_in(PoolSpec.parse(stored, provisional=True))
        return self._limits[1]

    def _limits_in(self, pool):
        offered, room = resources(pool), len(self._machine.gpus) - (pool.container_gpus or 0)
        named = offered.partitions or dict.fromkeys((1, 2), offered.gpus or NVIDIA_GPU)
        if roles.publisher(pool) == "gpu-fabric-dra":
            named = (
                {n: f"{BY_CLAIM}-x{n}" for n in PARTITION_SIZES}
                if self._machine.partitions
                else dict.fromkeys((1, 2), BY_CLAIM)
            )
        return {n: dict.fromkeys(filter(None, (name, offered.counter)), n) for n, name in named.items() if n <= room}

    def _is_by_claim(self, size):
        return any(name.startswith(BY_CLAIM) for name in self.limits()[size])

    def _first_fit(self, size):
        machine = self._machine
        taken = {address for addresses in machine.claims.values() for address in addresses}
        listed = claims.listed(self._server, machine.name)
        return claims.first_fit(listed, size, taken, partitioned=bool(machine.partitions))

    def fits(self, size):
        """Whether the scheduler would place such a VM here."""
        node, limits = self._server.find(kinds.NODE, self._machine.name), self.limits().get(size)
        if not (node and limits and is_ready(node)) or node["spec"].get("taints"):
            return False
        if self._is_by_claim(size):
            return self._first_fit(size) is not None
        taken = [vm.pod["spec"]["containers"][0]["resources"]["limits"] for vm in self._machine.vms]
        return all(
            count + sum(each.get(name, 0) for each in taken) <= int(node["status"]["allocatable"].get(name, 0))
            for name, count in limits.items()
        )

    def start(self, size):
        """Raises StartError."""
        machine, devices = self._machine, self._machine.kubelet.devices
        metadata = {"name": f"{machine.name}-{self.kind}-{next(self._serial)}", "namespace": TENANT, "labels": {}}
        container = {"name": "compute", "resources": {"limits": self.limits()[size]}}
        spec = {"nodeName": machine.name, "containers": [container]}
        pod, addresses, boot = (
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
            (),
            machine.boots,
        )
        began = self._scheduler.now
        try:
            if self._is_by_claim(size):
                addresses = machine.claims[metadata["name"]] = tuple(self._first_fit(size) or ())
                devices.admit(pod, [claims.allocate(self._server, pod, machine.name, addresses)])
                admission = devices.prepare(pod)
            else:
                admission = devices.admit(pod)
            addresses = admission.addresses or tuple(filter(None, admission.env.get("GPUS", "").split(",")))
            devices.pre_start(pod)
            self._scheduler.lag(2)  # the container starts
            if boot != machine.boots or not addresses:
                raise OSError("it got no devices")
            partition = self._partition_of(addresses)
            hold = machine.host.hold(addresses, pod="{namespace}/{name}".format(**metadata))
        except (AdmissionError, PreStartError, ClaimError, OSError) as error:
            machine.end_pod(pod, devices)
            if "NVLINK_ERROR" in str(error) and len(addresses) == 1 and addresses[0] in machine.nvidia.failing():
                machine.broken.setdefault(addresses[0], "failed activation")
            raise StartError(str(error), addresses) from error
        drivers = machine.host.drivers()
        machine.vms.append(vm := Vm(pod, hold, addresses, {a: drivers[a] for a in addresses}, partition, began))
        return vm

    def _partition_of(self, addresses):
        return next((number for number, gpus in self._machine.partitions.items() if gpus == addresses), None)

    def _arrive(self):
        chance, machine = self._scheduler.random, self._machine
        while True:
            self._scheduler.sleep(_RETRY_SECONDS if self.failure else chance.expovariate(1 / _MEAN_ARRIVAL_SECONDS))
            sizes = [size for size in self.limits() if self.fits(size)]
            sizes = [size for size in sizes if self._server.up or not self._is_by_claim(size)]
            if not (self.arriving and sizes and machine.powered and machine.kubelet.running):
                self.failure = None
                continue
            size = min(sizes) if self.failure else chance.choices(sizes, [1 / size for size in sizes])[0]
            try:
                vm = self.start(size)
            except StartError as error:
                self.failure = error
                self.counts["failed"] += 1
                machine.world.note(f"{machine.name}: a VM of {size} did not start: {error}")
                continue
            self.failure = None
            self.counts["started"] += 1
            machine.world.note(f"{machine.name}: {vm.name} runs on {', '.join(vm.drivers)}")
            self._scheduler.spawn(lambda vm=vm: self._end(vm, chance.uniform(*chance.choice(_LIFETIMES))))

    def _end(self, vm, lifetime):
        self._scheduler.sleep(lifetime)
        if vm in self._machine.vms:
            self._machine.end_vm(vm)
            self._machine.world.note(f"{self._machine.name}: {vm.name} has ended")


class Containers(Tenants):
    """The ordinary pods of a node that has `containerGpus`."""

    kind = "job"

    def _limits_in(self, pool):
        return {1: {NVIDIA_GPU: 1}} if pool.container_gpus else {}

    def _partition_of(self, addresses):
        table = self._machine.partitions
        routed = (
            next((number for number in self._machine.nvidia.active() if addresses[0] in table[number]), None)
            if table
            else None
        )
        if table and routed is None:
            raise OSError("CUDA error 802: its GPU is in no active partition")
        return routed

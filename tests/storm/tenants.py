"""VMs that start and end all through a storm, by way of the scheduler's count, the kubelet and the kernel."""

import collections
import itertools

from gpu_fabric.kube import kinds
from gpu_fabric.lab.device_manager import AdmissionError, PreStartError
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.resources import NVIDIA_GPU, resources
from tests.storm.cluster.controllers import is_ready
from tests.storm.node.kubelet import TENANT
from tests.storm.node.machine import Vm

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
            offered = resources(PoolSpec.parse(stored, provisional=True))
            named = offered.partitions or dict.fromkeys((1, 2), offered.gpus or NVIDIA_GPU)
            self._limits = (
                stored,
                {n: dict.fromkeys(filter(None, (name, offered.counter)), n) for n, name in named.items()},
            )
        return self._limits[1]

    def fits(self, size):
        """Whether the scheduler would place such a VM here."""
        node, limits = self._server.find(kinds.NODE, self._machine.name), self.limits().get(size)
        if not (node and limits and is_ready(node)) or node["spec"].get("taints"):
            return False
        taken = [vm.pod["spec"]["containers"][0]["resources"]["limits"] for vm in self._machine.vms]
        return all(
            count + sum(each.get(name, 0) for each in taken) <= int(node["status"]["allocatable"].get(name, 0))
            for name, count in limits.items()
        )

    def start(self, size):
        """Raises StartError."""
        machine, devices = self._machine, self._machine.kubelet.devices
        metadata = {"name": f"{machine.name}-vm-{next(self._serial)}", "namespace": TENANT, "labels": {}}
        container = {"name": "compute", "resources": {"limits": self.limits()[size]}}
        spec = {"nodeName": machine.name, "containers": [container]}
        pod, addresses, boot = (
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec},
            (),
            machine.boots,
        )
        began = self._scheduler.now
        try:
            admission = devices.admit(pod)
            addresses = admission.addresses or tuple(filter(None, admission.env.get("GPUS", "").split(",")))
            devices.pre_start(pod)
            self._scheduler.lag(2)  # the container starts
            if boot != machine.boots or not addresses:
                raise OSError("it got no devices")
            hold = machine.host.hold(addresses, pod="{namespace}/{name}".format(**metadata))
        except (AdmissionError, PreStartError, OSError) as error:
            devices.remove(pod)
            if "NVLINK_ERROR" in str(error) and len(addresses) == 1 and addresses[0] in machine.nvidia.failing():
                machine.broken.setdefault(addresses[0], "failed activation")
            raise StartError(str(error), addresses) from error
        drivers = machine.host.drivers()
        partition = next((number for number, gpus in machine.partitions.items() if gpus == addresses), None)
        machine.vms.append(vm := Vm(pod, hold, addresses, {a: drivers[a] for a in addresses}, partition, began))
        return vm

    def _arrive(self):
        chance, machine = self._scheduler.random, self._machine
        while True:
            self._scheduler.sleep(_RETRY_SECONDS if self.failure else chance.expovariate(1 / _MEAN_ARRIVAL_SECONDS))
            sizes = [size for size in self.limits() if self.fits(size)]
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

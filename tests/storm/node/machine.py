"""One node of a storm: its simulated host, its kubelet and its VMs."""

import collections
import math
from dataclasses import dataclass

from gpu_fabric.fabric import files
from gpu_fabric.host import LAB_FOLDER
from gpu_fabric.kube import kinds
from gpu_fabric.lab.dra_manager import ClaimError, DraManager
from gpu_fabric.lab.hardware import Hold
from gpu_fabric.lab.hardware.nvidia.state import locked
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.storm.node.host import StormHost
from tests.storm.node.kubelet import TENANT, Kubelet
from tests.storm.runtime.scheduler import Process

_OUTLAST_A_REBOOT = ("refused", "no partition")


@dataclass(eq=False)
class Vm:
    """A tenant that has its devices open."""

    pod: dict
    hold: Hold
    addresses: tuple
    drivers: dict  # of those that are still on the bus, as it opened them
    partition: int | None
    asked_at: float
    cut: bool = False

    @property
    def is_container(self):
        return "-job-" in self.name

    @property
    def name(self):
        return "{namespace}/{name}".format(**self.pod["metadata"])


class Machine:
    """Faults act on its host, and leave their marks here for the witness. `skew` is how far its clock is ahead."""

    def __init__(self, world, name, pool, model, *, nvidia_driver=True):
        self.world, self.name, self.pool = world, name, pool
        scheduler = self.scheduler = world.scheduler
        host = self.host = StormHost.create(world.folder / name, model, nvidia_driver=nvidia_driver)
        host.node, host.clock = self, scheduler.clock
        self.nvidia = SimulatedNvidia(host)
        self.gpus = [gpu.address for gpu in host.layout.gpus]
        self.partitions = self.nvidia.partitions() if host.layout.nvswitches else {}
        self.first_drivers = host.drivers()
        self.state_dir = host.path("var/lib/gpu-fabric")
        self.vms = []
        self.claims = {}  # the GPUs that the scheduler has given to each pod of our DRA driver's
        self.dra = DraManager(
            KubeletPaths.of(host), scheduler.clock, self._wipe_slices
        )  # with a checkpoint that outlasts a boot
        self.checkpoint = {}  # the resources that its kubelet has known, each with a count of 0
        self.broken = {}  # the kind of each GPU's fault
        self.troubled = collections.defaultdict(lambda: -math.inf)  # until when each GPU had one
        self.unbound = []  # the functions that our binder has taken from a driver, until they have one again
        self.exposed = {}  # when each GPU last was, and why
        self.skew, self.rival, self.faults_thrown = 0.0, None, 0
        self.connected, self.agent_crashes, self.fabric_hangs, self.disk_full = True, False, False, False
        self.boots, self._processes = 0, []
        self._truth_files = [
            host.path(f"{LAB_FOLDER}/{each}") for each in ("state.json", "nvidia.json", "writes.jsonl")
        ]
        self._truth_files.append(host.path("sys/bus/pci/devices"))
        self.kubelet = Kubelet(self)

    @property
    def powered(self):
        return self.kubelet is not None

    def changed(self):
        self.world.on_change(self)

    def stamp(self):
        """A value that changes whenever the simulated kernel or NVIDIA's software does."""
        return list(map(files.stamp, self._truth_files))

    def listed_as_active(self):
        """The partitions that Fabric Manager believes to be routed."""
        with locked(self.host) as state:
            return state.active

    def new_process(self, name):
        process = Process(f"{self.name}/{name}", lambda: self.skew)
        self._processes = [*(each for each in self._processes if each.alive), process]
        return process

    def end_vm(self, vm):
        if vm in self.vms:
            self.vms.remove(vm)
            vm.hold.release()
            self.end_pod(vm.pod, self.kubelet.devices)

    def end_pod(self, pod, devices):
        """One with a claim keeps that until it has been unprepared."""
        if pod["metadata"]["name"] in self.claims:
            self.scheduler.spawn(lambda: self._unprepare(pod, devices))
        else:
            devices.remove(pod)

    def _unprepare(self, pod, devices):
        while self.powered and self.kubelet.devices is devices:
            try:
                devices.unprepare(pod)
                break
            except ClaimError:
                self.scheduler.sleep(5)
        devices.remove(pod)
        self._delete_claim(pod["metadata"]["name"])

    def _delete_claim(self, name):
        self.claims.pop(name, None)
        self.world.server.delete(kinds.RESOURCE_CLAIM, name, TENANT)

    def _wipe_slices(self, _driver):
        server = self.world.server
        for each in server.all(kinds.RESOURCE_SLICE) if server.up and self.connected else ():
            if each["spec"]["nodeName"] == self.name:
                server.delete(kinds.RESOURCE_SLICE, each["metadata"]["name"])
        return server.up and self.connected

    def remove_from_bus(self, gpu):
        """A VM that has the card lives on without it."""
        self.host.remove_from_bus(gpu)
        self.unbound = [address for address in self.unbound if self.host.on_bus(address)]
        for vm in self.vms:
            vm.drivers = {address: driver for address, driver in vm.drivers.items() if self.host.on_bus(address)}

    def expose(self, *gpus, why="Fabric Manager drops the partitions of a bad GPU as it starts"):
        """A VM that has one of these now, or is being given it, may lose NVLink through no act of ours."""
        self.exposed |= dict.fromkeys(gpus, (self.scheduler.now, why))

    def forget(self):
        """The state folder has been damaged. Only it knew how wide a narrowed link had been."""
        self.broken = {gpu: kind for gpu, kind in self.broken.items() if kind != "narrowed link"}

    def kill_processes(self):
        for process in self._processes:
            process.kill()

    def power_off(self):
        self.kill_processes()
        self.dra.stop()
        self.dra.forget_pods()
        for name in list(self.claims):
            self._delete_claim(name)
        self.kubelet, self.rival, self.vms = None, None, []
        self.boots, self.unbound = self.boots + 1, []
        self.broken = {gpu: kind for gpu, kind in self.broken.items() if kind in _OUTLAST_A_REBOOT}
        self.host.reboot()

    def power_on(self):
        self.kubelet = Kubelet(self)

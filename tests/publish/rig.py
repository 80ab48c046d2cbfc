"""A simulated host, kubelet and Fabric Manager around the real `Publishing`, all in this process."""

import threading
import time

from gpu_fabric import pci
from gpu_fabric.fabric import FabricError, Partition
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.publish.node import Publishing
from gpu_fabric.spec import roles
from gpu_fabric.spec.pool import PoolSpec

BASE = "gpu-fabric.io/hgx"
SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}
H100_MODULES = [range(1, 9), range(1, 5), range(5, 9), (1, 3), (2, 4), (5, 7), (6, 8), *((n,) for n in range(1, 9))]
# The place of each module in PCI order, which on a real board has nothing to do with its number.
_PLACES = (4, 6, 5, 7, 0, 2, 1, 3)


def pool(**keys):
    return PoolSpec.parse({"name": "hgx", "nodeSelector": {"pool": "hgx"}, **keys})


def pod(name, limits=None, namespace="tenant", **spec):
    container = {"name": "main", "resources": {"limits": limits or {}}}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": {"containers": [container], **spec}}


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


class StrictBoard:
    """An H100 board that refuses overlapping partitions and logs every change."""

    def __init__(self, gpus):
        self.table = {n: tuple(sorted(gpus[_PLACES[m - 1]] for m in modules)) for n, modules in enumerate(H100_MODULES)}
        self.active, self.log, self.questions = set(), [], 0
        self.down = False
        self.gate = threading.Event()
        self.gate.set()

    def partitions(self):
        self._answer()
        self.questions += 1
        return [Partition(number, gpus, number in self.active) for number, gpus in self.table.items()]

    def activate(self, number):
        self._answer()
        self.gate.wait()
        if any(set(self.table[number]) & set(self.table[other]) for other in self.active - {number}):
            raise FabricError("overlaps an active partition", "PartitionInUse")
        self.active.add(number)
        self.log.append(("activate", number))

    def deactivate(self, number):
        self._answer()
        self.active.discard(number)
        self.log.append(("deactivate", number))

    def active_sets(self):
        return {self.table[number] for number in set(self.active)}

    def _answer(self):
        if self.down:
            raise FabricError("Fabric Manager is not running", "WaitingForFabricManager")


class Rig:
    """`status` is the Node's, as far as the agent's patches go."""

    def __init__(self, folder, machine, keys):
        self.host = SimulatedHost.create(folder / "host", machine)
        self.state_dir = folder / "state"
        self.pool = pool(**keys)
        self.gpus = [gpu.address for gpu in self.host.layout.gpus]
        self.board = StrictBoard(self.gpus) if len(self.gpus) == 8 else None
        self.status, self.patches, self.patch_error = {"capacity": {}, "allocatable": {}}, [], None
        self.kubelet = DeviceManager(self.host.root)
        self.kubelet.start()
        self.own_pod = pod("agent", namespace="gpu-fabric")
        self.kubelet.admit(self.own_pod)
        if roles.binder(self.pool) == "agent":
            self.bind()
        self.start_agent()

    def start_agent(self):
        self.publishing = Publishing(
            self.host, self.state_dir, pod="gpu-fabric/agent", patch_node_status=self._patch, wake=lambda: None
        )

    def restart_agent(self):
        self.publishing.close()
        until(lambda: not any(self.kubelet.allocatable().values()))
        self.start_agent()

    def close(self):
        self.publishing.close()
        self.kubelet.stop()

    def bind(self):
        report = pci.Binder(self.host, self.state_dir).bind(self._selection())
        assert not report.refusals

    def serve_once(self, *, without=(), draining=False):
        inventory = pci.scan(self.host)
        selected = [a for a in pci.select(inventory, self._selection()).addresses if a not in without]
        groups = pci.usable_groups(self.host, inventory, selected)
        return self.publishing.serve(resolve(self.pool).primary, inventory, groups, self.board, accepting=not draining)

    def serve(self, **options):
        return until(lambda: (outcome := self.serve_once(**options)).reason != "WaitingForKubelet" and outcome)

    def workloads(self):
        return until(lambda: (found := self.workloads_now()) is not None and [found])[0]

    def workloads_now(self):
        return self.publishing.workloads(resolve(self.pool).primary, pci.scan(self.host))

    def admit(self, name, limits):
        """Like a scheduler, wait until the kubelet has our latest lists."""
        until(lambda: self.publishing.offered().items() <= self.kubelet.allocatable().items())
        return self.kubelet.admit(pod(name, limits))

    def run(self, name, limits):
        admission = self.admit(name, limits)
        self.kubelet.pre_start(pod(name))
        until(lambda: f"tenant/{name}" in {granted.pod for granted in self.publishing.grants()})
        return admission

    def run_partition(self, name, size):
        return self.run(name, {f"{BASE}-x{size}": size})

    def end(self, name):
        self.kubelet.remove(pod(name))
        until(lambda: f"tenant/{name}" not in {granted.pod for granted in self.publishing.grants()})

    def _selection(self):
        return pci.Selection(nvswitches=roles.fabric_mode(self.pool) == "full-passthrough")

    def _patch(self, patch):
        if self.patch_error:
            raise self.patch_error
        self.patches.append(patch)
        for part, values in patch.items():
            self.status[part] = {k: v for k, v in (self.status[part] | values).items() if v is not None}

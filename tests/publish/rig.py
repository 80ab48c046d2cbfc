"""The agent's real pass, as the tests of publishing steer it."""

import json
import threading
import time

import pytest

from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNote
from gpu_fabric.publish.device_plugin.servers import socket_name
from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2, deviceplugin_pb2_methods
from gpu_fabric.publish.kubelet.device_ids import device_id
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.agent import rig
from tests.agent.rig import BASE, eventually, pod

SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}


def pool(**keys):
    return rig.pool(None, keys)


class FabricManagerTap:
    """Sits between the agent and the simulated Fabric Manager, and logs every request.

    While `gate` is clear, Fabric Manager hangs. It leaves the partitions in `unlisted` out of its answers.
    """

    def __init__(self, host, nvidia):
        self.table, self._nvidia = nvidia.partitions() if host.layout.nvswitches else {}, nvidia
        self.requests, self.unlisted, self.gate = [], set(), threading.Event()
        self.gate.set()
        self._run_helper, host.run_helper = host.run_helper, self._relay

    @property
    def log(self):
        return [(verb, int(rest[0])) for verb, *rest in list(self.requests) if verb in ("activate", "deactivate")]

    @property
    def active(self):
        return set(self._nvidia.active())

    def active_sets(self):
        return {self.table[number] for number in self.active}

    def _relay(self, script, arguments, *, timeout):
        self.gate.wait()
        self.requests.append(arguments[2:])
        done = self._run_helper(script, arguments, timeout=timeout)
        if self.unlisted and "partitions" in (answer := json.loads(done.stdout)):
            answer["partitions"] = [each for each in answer["partitions"] if each["id"] not in self.unlisted]
            done.stdout = json.dumps(answer)
        return done


class PoolRig(rig.Rig):
    """A node in the pool `pool`, with the GPUs in `cordoned` cordoned. A test may replace both."""

    def __init__(self, machine, keys):
        super().__init__(machine)
        self.pool, self.cordoned = pool(**keys), []
        self.gpus = [gpu.address for gpu in self.host.layout.gpus]
        self.board = FabricManagerTap(self.host, self.nvidia)

    @property
    def publishing(self):
        return self.agent.publishing

    def close(self):
        self.board.gate.set()
        super().close()

    def until(self, condition):
        """Wait for something that takes the agent time, with the clock running fast."""
        return eventually(lambda: condition() or self.clock.skip(0.25))

    def step(self, condition, intent="Serve"):
        """One pass. Returns the outcome of one of its steps, or None if it did not get there."""
        cordons = tuple(GpuNote(address=address) for address in self.cordoned)
        self.seen = self.agent.converge(GpuNodeSpec(pool=self.pool, intent=intent, cordons=cordons))
        return self.seen.steps.get(condition)

    def outcome(self, condition, intent="Serve"):
        """Passes, until a step has heard from the kubelet. Returns its outcome."""

        def heard():
            outcome = self.step(condition, intent)
            assert outcome or self.seen.obstacle.state == "working", self.seen.obstacle
            return outcome and outcome.reason not in ("WaitingForKubelet", "AskingKubelet") and outcome

        return self.until(heard)

    def publish(self):
        return self.outcome("Published")

    def passes_until(self, condition, seconds):
        """Passes, 15 s apart as on an idle node, until a condition holds. Fails if that takes more than `seconds`."""
        for _ in range(seconds // 15):
            self.clock.skip(15)
            self.publish()
            if any(condition() or time.sleep(0.02) for _ in range(10)):  # the agent's other threads need real time
                return
        pytest.fail(f"not within {seconds} s: {self.seen.obstacle}, {self.seen.warnings}")

    def cdevs(self, *addresses):
        """The iommufd nodes of these functions, sorted."""
        names = (name for a in addresses for name in self.host.names(f"sys/bus/pci/devices/{a}/vfio-dev"))
        return tuple(sorted(f"/dev/vfio/devices/{name}" for name in names))

    def warnings(self, reason):
        return [warning for warning in self.seen.warnings if warning.startswith(f"{reason}: ")]

    def run_vm(self, name, size):
        """A pod whose VM has its partition open."""
        addresses = self.run_partition(name, size).addresses
        return self.host.hold(addresses, pod=f"tenant/{name}")

    def workloads(self, intent="Observe"):
        self.outcome("Drained", intent)
        return self.seen.workloads

    def run(self, name, limits):
        admission = self.admit(name, limits)
        self.kubelet.pre_start(pod(name))
        self.until(lambda: f"tenant/{name}" in self._pods())
        return admission

    def run_partition(self, name, size):
        return self.run(name, {f"{BASE}-x{size}": size})

    def end(self, name):
        self.kubelet.remove(pod(name))
        self.until(lambda: f"tenant/{name}" not in self._pods())

    def refusal_of(self, resource):
        """Why the plugin refuses an Allocate that the kubelet had sent before it saw the latest list."""
        request = deviceplugin_pb2.AllocateRequest(container_requests=[{"devices_ids": [device_id(self.gpus[0])]}])
        socket = KubeletPaths.of(self.host).device_plugins / socket_name(resource)
        with rpc.connect(socket) as channel, pytest.raises(Exception, match="FAILED_PRECONDITION") as refusal:
            deviceplugin_pb2_methods.ALLOCATE.call(channel, request, timeout=30)
        return refusal.value.details()

    def activate_by_hand(self, partition):
        self.agent.fabric.board().activate(partition)
        self.board.requests.clear()

    def break_gpu(self, address):
        """Take a GPU off vfio-pci, which then fails to take it back."""
        self.host.fail_probe(address, "vfio-pci")
        self.host.write("sys/bus/pci/drivers/vfio-pci/unbind", address)

    def _pods(self):
        return {grant.pod for grant in self.publishing.grants()}

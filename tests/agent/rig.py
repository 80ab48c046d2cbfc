"""The agent's real pass, on a simulated host with NVIDIA's software and the lab's kubelet, all in this process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu_fabric.agent.node import Node
from gpu_fabric.api.gpu_node import GpuNodeSpec
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.clock import SkippingClock

BASE = "gpu-fabric.io/hgx"
CONFIG = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
IMAGE = {"version": "595.91.07", "os": "ubuntu24.04"}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def pool(mode="shared-nvswitch", keys=None, **settings):
    fabric_manager = {"fabricManager": {"mode": mode} | settings} if mode else {}
    return PoolSpec.parse({"name": "hgx", "nodeSelector": {"pool": "hgx"}} | fabric_manager | (keys or {}))


def pod(name, limits=None, namespace="tenant", **spec):
    container = {"name": "main", "resources": {"limits": limits or {}}}
    return {"metadata": {"name": name, "namespace": namespace}, "spec": {"containers": [container], **spec}}


AGENT_POD = pod("agent", namespace="gpu-fabric")


def container_of(spec):
    daemon_set = driver_objects(spec.name, spec.fabric_manager, DeploymentOptions())["daemonset"]
    return daemon_set["spec"]["template"]["spec"]["containers"][0]


def environment_of(spec):
    return {entry["name"]: entry["value"] for entry in container_of(spec)["env"] if "value" in entry}


def _scratch_folder():
    """A folder whose path is short enough for sockets, in memory where possible: a host is thousands of files."""
    in_memory = os.access("/dev/shm", os.W_OK) and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC
    return tempfile.TemporaryDirectory(prefix="gfa-", dir="/dev/shm" if in_memory else "/tmp")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.003)
    return result


class Rig:
    """One node. `agent` is the real thing, and `seen` what its last pass came to.

    `status` is the Node's, as far as the agent's `patches` go. A `patch_error` is raised in place of the next ones.
    """

    cluster = None

    def __init__(self, machine="hgx-h100", **options):
        self._folder = _scratch_folder()
        self.host = SimulatedHost.create(Path(self._folder.name, "host"), machine, **options)
        self.clock = self.host.clock = SkippingClock()
        self.nvidia = SimulatedNvidia(self.host)
        self.state_dir = self.host.path("var/lib/gpu-fabric")
        self.driver_pod = None
        self.status, self.patches, self.patch_error = {"capacity": {}, "allocatable": {}}, [], None
        self._start_kubelet()
        self.start_agent()

    def close(self):
        self.kill_pod()
        self.agent.close()
        self.kubelet.stop()
        self._folder.cleanup()

    def restart_agent(self):
        self.agent.close()
        eventually(lambda: not any(self.kubelet.allocatable().values()))
        self.start_agent()

    def reboot(self):
        self.kill_pod()
        self.agent.close()
        self.kubelet.stop()
        self.host.reboot()
        self._start_kubelet()
        self.start_agent()

    def run_pass(self, spec, intent="Serve"):
        """One pass. Returns what stopped it, or else how the driver and Fabric Manager stand."""
        self.seen = self.agent.converge(GpuNodeSpec(pool=spec, intent=intent))
        return self.seen.obstacle or self.seen.steps.get("FabricReady")

    def settle(self, spec, intent="Serve"):
        """Passes, with the clock put on between them, until nothing is under way."""

        def settled():
            self.run_pass(spec, intent)
            self.clock.skip(0.5)  # as the agent's loop waits
            return all(outcome.state != "working" for outcome in self.seen.steps.values()) and self.seen

        return eventually(settled)

    def serve(self, spec):
        assert self.settle(spec).phase == "Ready", self.seen.obstacle
        self._served = spec
        return self.seen.steps["FabricReady"]

    def release(self, spec=None):
        assert self.settle(spec or self._served, "Release").phase == "Released", self.seen.obstacle
        assert self.seen.steps["FabricReleased"].warnings == ()

    def admit(self, name, limits):
        """Admit a pod once the kubelet has the agent's latest lists, as a scheduler would."""
        eventually(lambda: self.agent.publishing.offered().items() <= self.kubelet.allocatable().items())
        return self.kubelet.admit(pod(name, limits))

    def grant(self, name, size):
        """Start a pod that has a partition but has not opened it yet. Returns the partition's ID."""
        addresses = self.admit(name, {f"{BASE}-x{size}": size}).addresses
        self.kubelet.pre_start(pod(name))
        return next(number for number, members in self.nvidia.partitions().items() if members == addresses)

    def start_vm(self, partition, name="tenant/vm"):
        """A VM on a partition of the test's choice, which no pod was granted."""
        self.agent.fabric.board().activate(partition)
        return self.host.hold(self.nvidia.partitions()[partition], pod=name)

    def start_pod(self, spec):
        variables = {"LAB_HOST_ROOT": str(self.host.root), "LAB_IMAGE": container_of(spec)["image"]}
        command = [sys.executable, "-m", "gpu_fabric.lab.nvidia.driver_pod"]
        environment = os.environ | variables | environment_of(spec)
        self.driver_pod = subprocess.Popen(command, env=environment, start_new_session=True)

    def delete_pod(self):
        self.driver_pod.terminate()
        self.driver_pod.wait()
        self.kill_pod()

    def kill_pod(self):
        if self.driver_pod:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.driver_pod.pid, signal.SIGKILL)
            self.driver_pod.wait()
            self.driver_pod = None

    def gpu_drivers(self):
        drivers = self.host.drivers()
        return {drivers[gpu.address] for gpu in self.host.layout.gpus}

    def switch_drivers(self):
        drivers = self.host.drivers()
        return {drivers[switch.address] for switch in self.host.layout.nvswitches}

    def reported_modules(self):
        return {module.id: module.address for module in self.seen.fabric.modules}

    def reported_active(self):
        return [partition.id for partition in self.seen.fabric.partitions if partition.active]

    def _start_kubelet(self):
        self.kubelet = DeviceManager(self.host.root, clock=self.clock, dra=self._dra_manager())
        self.kubelet.start()
        self.kubelet.admit(AGENT_POD)

    def _dra_manager(self):
        return None

    def start_agent(self):
        self.agent = Node(
            self.host,
            self.state_dir,
            pod="gpu-fabric/agent",
            patch_status=self._patch,
            read_status=lambda: self.status,
            wake=lambda: None,
            cluster=self.cluster,
        )

    def _patch(self, patch):
        if self.patch_error:
            raise self.patch_error
        self.patches.append(patch)
        for part, values in patch.items():
            self.status[part] = {k: v for k, v in (self.status[part] | values).items() if v is not None}

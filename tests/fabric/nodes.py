"""A simulated HGX node with the agent's fabric steps and binder, driven pass by pass."""

import contextlib
import os
import signal
import subprocess
import sys
import time

from gpu_fabric.agent.fabric import FabricSteps
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.pci import Binder, Selection
from gpu_fabric.spec import PoolSpec, roles
from gpu_fabric.spec.cluster import Placement

CONFIG = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
IMAGE = {"version": "595.91.07", "os": "ubuntu24.04"}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def pool(mode="shared-nvswitch", keys=None, **settings):
    fabric_manager = {"fabricManager": {"mode": mode} | settings} if mode else {}
    return PoolSpec.parse({"name": "hgx", "nodeSelector": {"pool": "hgx"}} | fabric_manager | (keys or {}))


def container_of(spec):
    daemon_set = driver_objects(spec.name, spec.fabric_manager, Placement())["daemonset"]
    return daemon_set["spec"]["template"]["spec"]["containers"][0]


def environment_of(spec):
    return {entry["name"]: entry["value"] for entry in container_of(spec)["env"] if "value" in entry}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Node:
    def __init__(self, folder, machine="hgx-h100", **options):
        self.host = SimulatedHost.create(folder / "host", machine, **options)
        self.nvidia = SimulatedNvidia(self.host)
        self.state_dir = self.host.path("var/lib/gpu-fabric")
        self.granted = set()
        self.pod = None
        self.restart_agent()

    def restart_agent(self):
        self.binder = Binder(self.host, self.state_dir)
        self.steps = FabricSteps(self.host, self.state_dir, self.binder, lambda: self.granted)

    def run_pass(self, spec):
        """One pass of the agent's loop."""
        prepared = self.steps.prepare(spec)
        if not prepared.done:
            return prepared
        selection = Selection(nvswitches=roles.fabric_mode(spec) == "full-passthrough")
        assert self.binder.converge(selection if roles.binder(spec) == "agent" else None).refusals == ()
        validated = self.steps.validate(spec)
        return prepared if validated.done else validated

    def serve(self, spec):
        outcome = eventually(lambda: (outcome := self.run_pass(spec)).state != "working" and outcome)
        assert outcome.done, outcome
        return outcome

    def release(self):
        assert self.binder.converge(None).ok
        outcome = self.steps.release()
        assert outcome.done, outcome
        assert outcome.warnings == ()

    def start_vm(self, partition, name="tenant/vm"):
        self.steps.board().activate(partition)
        return self.host.hold(self.nvidia.partitions()[partition], pod=name)

    def start_pod(self, spec):
        variables = {"LAB_HOST_ROOT": str(self.host.root), "LAB_IMAGE": container_of(spec)["image"]}
        command = [sys.executable, "-m", "gpu_fabric.lab.nvidia.driver_pod"]
        self.pod = subprocess.Popen(command, env=os.environ | variables | environment_of(spec), start_new_session=True)

    def delete_pod(self):
        self.pod.terminate()
        self.pod.wait()
        self.kill_pod()

    def kill_pod(self):
        if self.pod:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pod.pid, signal.SIGKILL)
            self.pod.wait()
            self.pod = None

    def reboot(self):
        self.kill_pod()
        self.host.reboot()
        self.restart_agent()

    def gpu_drivers(self):
        drivers = self.host.drivers()
        return {drivers[gpu.address] for gpu in self.host.layout.gpus}

    def switch_drivers(self):
        drivers = self.host.drivers()
        return {drivers[switch.address] for switch in self.host.layout.nvswitches}

    def reported_modules(self):
        return {module.id: module.address for module in self.steps.status().modules}

    def reported_active(self):
        return [partition.id for partition in self.steps.status().partitions if partition.active]

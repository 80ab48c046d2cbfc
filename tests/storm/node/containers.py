"""What runs in our pods: the real agent, our real scripts around NVIDIA's simulated driver, and NVIDIA's plugin."""

import os

from gpu_fabric.agent.loop import Agent, Identity
from gpu_fabric.fabric import paths
from gpu_fabric.lab.nvidia import container as nvidia_image
from gpu_fabric.lab.publishers.slices import gpu_uuid
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.publish.kubelet.plugin_server import PluginServer, allocate_response
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec import names
from gpu_fabric.spec.resources import NVIDIA_GPU
from tests.storm.cluster.admission import User
from tests.storm.cluster.client import Client
from tests.storm.node import shell

_BUILD_SECONDS = 20
_RETRY_SECONDS = 10


class _Container:
    """It runs `_main` in a process of its own. `terminate` is SIGTERM."""

    def __init__(self, machine, pod):
        self._machine, self._pod, self._scheduler = machine, pod, machine.scheduler
        self.process = machine.new_process(pod["metadata"]["name"])
        self._terminated = self._scheduler.threading.Event()
        self._scheduler.spawn(lambda: (self._main(), self.process.kill()), self.process)

    def probe(self):
        return True

    def terminate(self):
        self._terminated.set()


class AgentContainer(_Container):
    agent = None

    def probe(self):
        return self.agent is not None and self.agent.ready

    def terminate(self):
        self.agent.stop() if self.agent else self.process.kill()

    def _main(self):
        machine, metadata = self._machine, self._pod["metadata"]
        self._scheduler.lag(2)  # Python starts
        if machine.agent_crashes:
            return
        api = Client(self._scheduler, machine.world.server, User(names.AGENT, machine.name), lambda: machine.connected)
        identity = Identity(machine.name, f"{metadata['namespace']}/{metadata['name']}", revision_of(self._pod))
        self.agent = Agent(api, machine.host, machine.state_dir, identity)
        self.agent.run(lambda: None)


class DriverContainer(_Container):
    """The commands are those of its manifest. One is run again only if what it looks at has changed."""

    _in_entry_point = False

    def __init__(self, machine, pod):
        self._spec, self._probed, self._shells = pod["spec"]["containers"][0], (None, False), []
        self._environment = {each["name"]: each["value"] for each in self._spec["env"] if "value" in each} | {
            "GPU_FABRIC_ROOT": str(machine.host.root),
            "PATH": f"{machine.world.programs}:{os.defpath}",
            "ENVIRONMENT": str(machine.world.programs / "environment"),
        }
        super().__init__(machine, pod)
        self.process.at_exit.append(self._end_programs)

    def probe(self):
        if (seen := self._observed()) != self._probed[0]:
            self._probed = seen, self._run(self._spec["readinessProbe"]["exec"]["command"], self._environment) == 0
        return self._probed[1]

    def terminate(self):
        self._run(self._spec["lifecycle"]["preStop"]["exec"]["command"], self._environment)
        super().terminate() if self._in_entry_point else self.process.kill()

    def _main(self):
        for each in self._pod["spec"].get("initContainers", ()):
            self._run(each["command"], self._environment)
        script = self._start(self._spec["command"], self._environment)
        call = self._serve(script, script.next_call(), lambda call: script.in_background or call == [shell.ENTRY_POINT])
        (in_background,) = (each for each in (call, script.next_call()) if each != [shell.ENTRY_POINT])
        self._in_entry_point = True
        self._scheduler.spawn(lambda: self._serve(script, in_background, lambda call: not call))
        given = shell.entry_points_environment(self._environment)
        driver = nvidia_image.DriverContainer(
            self._machine.host, self._spec["image"], given, lambda argv: self._run(argv, given)
        )
        pause = self._scheduler.random.uniform(1, _BUILD_SECONDS)
        while not self._terminated.wait(pause):
            pause = _RETRY_SECONDS if driver.start() else None
        driver.stop()

    def _serve(self, script, call, is_last):
        seen = None
        while not is_last(call):
            status = self._answer(call)
            while call[0] == "sleep" and seen == self._observed():
                self._answer(call)
            seen = self._observed() if call[0] == "sleep" else None
            script.answer(status)
            call = script.next_call()
        return call

    def _observed(self):
        host = self._machine.host
        runs = host.exists(f"proc/{host.read(paths.PID_FILE)}")
        awaited = not self._in_entry_point and self._machine.stamp()
        return runs, host.read(paths.DAEMONS_STATUS), host.is_loaded("nvidia"), awaited

    def _answer(self, call):
        if call[0] == "sleep":
            self._scheduler.sleep(float(call[1]))
            return 0
        return nvidia_image.run_program(self._machine.host, call)

    def _start(self, command, environment):
        self._shells.append(shell.Shell(command, environment))
        return self._shells[-1]

    def _run(self, command, environment):
        started = self._start(command, environment)
        status = started.finish(self._answer)
        self._shells.remove(started)
        return status

    def _end_programs(self):
        for each in self._shells:
            each.kill()
        if self._machine.nvidia.mode() is not None:
            self._machine.nvidia.crash_fabric_manager()


class _AnyDevices:
    def __init__(self, nodes):
        self._nodes = nodes

    def prefer(self, _resource, available, _required, size):
        return available[:size]

    def allocate(self, _resource, ids):
        return allocate_response(envs={"GPUS": ",".join(self._nodes[each] for each in ids)})

    def pre_start(self, _resource, _ids):
        pass


class ForeignPlugin(_Container):
    """NVIDIA's device plugin, which offers the GPUs that are on NVIDIA's driver as it starts."""

    socket, resource = "nvidia-gpu.sock", NVIDIA_GPU
    gpus = frozenset()

    def _devices(self):
        host = self._machine.host
        return {gpu_uuid(host, a): a for a in self._machine.gpus if host.drivers()[a] == "nvidia"}

    def _main(self):
        host, devices = self._machine.host, self._devices()
        self.gpus = frozenset(devices.values())
        server = PluginServer(KubeletPaths.of(host), self.socket, self.resource, _AnyDevices(devices), host.clock)
        server.offer(dict.fromkeys(devices, True))
        server.maintain()
        while not self._terminated.wait(1):
            server.maintain()
        server.stop()


class RivalPlugin(ForeignPlugin):
    """A passthrough plugin that somebody else has installed."""

    socket, resource = "kubevirt-GH100.sock", "nvidia.com/GH100"

    def _devices(self):
        return {address: address for address in self._machine.gpus}


CONTAINERS = {"agent": AgentContainer, "driver": DriverContainer, "device-plugin": ForeignPlugin}

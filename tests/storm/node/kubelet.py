"""A kubelet around the lab's device manager: it runs its node's pods, probes them and reports."""

import collections
import contextlib

from gpu_fabric.kube import kinds, timestamps
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.spec import names
from tests.storm.node.containers import CONTAINERS

POOL_LABEL = "example.com/pool"
TENANT = "tenant"  # the namespace of the VMs

_STATUS_SECONDS = 10
_BACK_OFF_SECONDS = (10, 300)
_HEALTHY_SECONDS = 600


class _Devices(DeviceManager):
    """It shows the witness what it knows."""

    def healthy(self):
        return {name: ids for name, health in self._health.items() if (ids := [i for i, ok in health.items() if ok])}

    def holders(self):
        """The pods that have each GPU of our plugin's."""
        holders = collections.defaultdict(list)
        for name, admitted in self._pods.items():
            for device in (device for ids in admitted.ids.values() for device in ids):
                holders[device].append(name)
        return holders


class _Pod:
    def __init__(self, obj):
        self.obj, self.component = obj, obj["metadata"]["labels"][names.COMPONENT_LABEL]
        self.container, self.stopping, self.mounted = None, False, False
        self.back_off, self.start_at, self.probe_at = 0, 0.0, 0.0
        self.started, self.ready, self.failures = False, False, 0


class Kubelet:
    """One boot's kubelet. Containers and VMs go on while it is stopped. `healthy` is what it says of its Node."""

    def __init__(self, machine):
        self._machine, self._scheduler, self._server = machine, machine.scheduler, machine.world.server
        self._process = machine.new_process("kubelet")
        self._wake = self._scheduler.threading.Event()
        self._pods, self._status_at = {}, 0.0
        self.running, self.healthy, self._registered = False, True, False
        self.devices = _Devices(machine.host.root, machine.changed, self._scheduler.clock, machine.dra)
        self.start()
        self._scheduler.spawn(self._run, self._process)

    def start(self):
        with self._scheduler.acting_as(self._process):
            self.devices.start()
        self.running = True
        self.register()

    def register(self):
        """Make its Node again if that has gone, which a kubelet does only as it starts."""
        self._registered = False
        self.report_soon()

    def stop(self):
        self.running = False
        self.devices.stop()

    def notice(self):
        self._wake.set()

    def report_soon(self):
        self._status_at = 0.0
        self._wake.set()

    def containers(self, component):
        found = (pod.container for pod in self._pods.values() if pod.component == component)
        return [container for container in found if container and container.process.alive]

    def _run(self):
        while True:
            if self._wake.wait(1):
                self._scheduler.lag(0.1)
            self._wake.clear()
            if not self.running:
                continue
            self.devices.dra.sync()
            for pod in list(self._pods.values()):
                if not pod.stopping:
                    self._tend(pod)
            if self._server.up and self._machine.connected:
                with contextlib.suppress(ApiError):
                    self._report_node()
                    self._follow_pods()

    def _report_node(self):
        machine, now = self._machine, self._scheduler.now
        machine.world.controllers.heartbeats[machine.name] = now
        if now < self._status_at:
            return
        self._status_at = now + _STATUS_SECONDS
        node = self._server.find(kinds.NODE, machine.name)
        if node is None and self._registered:
            return
        self._registered = True
        if node is None:
            metadata = {"name": machine.name, "labels": {"kubernetes.io/os": "linux", POOL_LABEL: machine.pool}}
            status = {
                "capacity": {"cpu": "64"},
                "allocatable": {"cpu": "64"},
                "conditions": [{"type": "Ready", "status": "Unknown"}],
            }
            new = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {}, "status": status}
            node = self._server.create(new)
        old = node["status"]
        machine.checkpoint |= dict.fromkeys(self.devices.capacity(), 0)
        status = {
            part: {
                name: str(count)
                for name, count in (machine.checkpoint | counts).items()
                if old[part].get(name, "0") != str(count)
            }
            for part, counts in (("capacity", self.devices.capacity()), ("allocatable", self.devices.allocatable()))
        }
        if old["conditions"][0]["status"] != str(self.healthy):
            since = timestamps.stamp(self._scheduler.clock.time())
            status["conditions"] = [{"type": "Ready", "status": str(self.healthy), "lastTransitionTime": since}]
        if old.get("nodeInfo") != (info := {"bootID": machine.host.boot_id()}):
            status["nodeInfo"] = info
        if any(status.values()):
            self._server.patch(kinds.NODE, machine.name, {"status": status}, "", "status")

    def _follow_pods(self):
        name = self._machine.name
        bound = {obj["metadata"]["uid"]: obj for obj in self._server.all(kinds.POD) if obj["spec"]["nodeName"] == name}
        self._list_vms([bound.pop(uid) for uid, obj in list(bound.items()) if obj["metadata"]["namespace"] == TENANT])
        for uid, obj in bound.items():
            metadata = obj["metadata"]
            if uid not in self._pods and "deletionTimestamp" in metadata:
                self._server.delete(kinds.POD, metadata["name"], metadata["namespace"], gracePeriodSeconds=0)
            elif uid not in self._pods:
                self.devices.admit(obj)
                self._pods[uid] = _Pod(obj)
            elif obj.get("status") != (status := self._status_of(self._pods[uid])):
                self._server.replace(obj | {"status": status}, "status")
        for uid, pod in self._pods.items():
            if not pod.stopping and (uid not in bound or "deletionTimestamp" in bound[uid]["metadata"]):
                pod.stopping = True
                self._scheduler.spawn(lambda uid=uid: self._end(uid))

    def _list_vms(self, listed):
        """A VM's pod is in the API server for as long as the VM runs, so that only our own acts can end one."""
        running = {vm.pod["metadata"]["name"]: vm.pod for vm in self._machine.vms}
        for name in (obj["metadata"]["name"] for obj in listed):
            if running.pop(name, None) is None:
                self._server.delete(kinds.POD, name, TENANT, gracePeriodSeconds=0)
        for pod in running.values():
            self._server.create(pod)

    def _end(self, uid):
        pod = self._pods[uid]
        if (container := pod.container) and container.process.alive:
            self._scheduler.spawn(container.terminate, container.process)
            grace = pod.obj["spec"].get("terminationGracePeriodSeconds", 30)
            self._scheduler.wait_for(lambda: not container.process.alive, grace, every=0.1)
            container.process.kill()
        self.devices.remove(pod.obj)
        del self._pods[uid]
        self._wake.set()

    def _tend(self, pod):
        now, container = self._scheduler.now, pod.container
        if container and not container.process.alive:
            first, longest = _BACK_OFF_SECONDS
            back_off = 0 if now - pod.start_at > _HEALTHY_SECONDS else pod.back_off
            pod.container, pod.started, pod.ready = None, False, False
            pod.start_at, pod.back_off = now + back_off + 1, min(max(first, 2 * back_off), longest)
        elif container is None and now >= pod.start_at and self._mount(pod):
            pod.container, pod.probe_at = CONTAINERS[pod.component](self._machine, pod.obj), now + 1
        elif container and now >= pod.probe_at:
            spec, passes = pod.obj["spec"]["containers"][0], container.probe()
            pod.started |= passes
            probe = spec.get("readinessProbe" if pod.started else "startupProbe", {})
            pod.failures = 0 if passes else pod.failures + 1
            pod.ready = passes or (pod.ready and pod.failures < probe.get("failureThreshold", 3))
            pod.probe_at = now + probe.get("periodSeconds", 10)

    def _mount(self, pod):
        """The type of a host path is checked once for each pod."""
        paths = (volume.get("hostPath", {}) for volume in pod.obj["spec"].get("volumes", ()))
        files = [each["path"].removeprefix("/var/") for each in paths if each.get("type") == "File"]
        pod.mounted = pod.mounted or all(map(self._machine.host.exists, files))
        return pod.mounted

    def _status_of(self, pod):
        container = pod.obj["spec"]["containers"][0]
        backing_off = pod.container is None and pod.back_off > _BACK_OFF_SECONDS[0]
        state = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off"}} if backing_off else {"running": {}}
        return {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": str(pod.ready)}],
            "containerStatuses": [{"name": container["name"], "image": container["image"], "state": state}],
        }

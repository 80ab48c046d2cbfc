"""The whole agent, pass by pass, on a rig's node. Its GpuNode and its events are kept in memory."""

import copy
from collections import Counter

from gpu_fabric.agent.loop import Agent, Identity
from gpu_fabric.api.gpu_node import GpuNodeStatus
from gpu_fabric.kube.api import ApiError
from tests.agent.rig import BASE, eventually

GPU, OTHER, THIRD = "0000:1b:00.0", "0000:43:00.0", "0000:52:00.0"


class ReportingNode:
    """It stands for the API server too. `writes` counts every request, and `refused` has the verbs that fail.

    They fail with the status `refusal`, and `failures` counts them by verb.
    """

    def __init__(self, rig, pool):
        rig.agent.close()
        self.rig, self.host, self.clock = rig, rig.host, rig.clock
        self.events, self.writes, self.refused = [], 0, set()
        self.refusal, self.failures = 403, Counter()
        metadata = {"name": "node", "uid": "1", "generation": 1, "resourceVersion": "1"}
        spec = {"pool": pool.to_data(), "intent": "Serve"}
        self.gpu_node = {"apiVersion": "gpu-fabric.io/v1alpha1", "kind": "GpuNode", "metadata": metadata, "spec": spec}
        self._start()

    @property
    def status(self):
        return self.gpu_node["status"]

    @property
    def phase(self):
        return self.status["phase"], self.status["reason"]

    @property
    def warnings(self):
        return [each for each in self.status.get("warnings", ()) if not each.startswith("PartOfABoard")]

    def device(self, address):
        return next((device for device in self.status["devices"] if device["address"] == address), {})

    def out_of_service(self):
        devices = self.status["devices"]
        return {each["address"]: (each["state"], each["reason"]) for each in devices if "reason" in each}

    def offered(self, suffix=""):
        return self.status.get("offered", {}).get(BASE + suffix, 0)

    def events_about(self, address):
        return [(event["type"], event["reason"]) for event in self.events if address in event["message"]]

    def declare(self, pool=None, intent=None, **notes):
        spec = self.gpu_node["spec"]
        spec |= {"pool": pool.to_data() if pool else spec["pool"], "intent": intent or spec["intent"]}
        spec |= {key: [{"address": a, "reason": words} for a, words in each.items()] for key, each in notes.items()}
        self.gpu_node["metadata"]["generation"] += 1
        return self.settle()

    def one_pass(self):
        """A pass, and then the pause that the agent asks for."""
        self.clock.skip(self.agent.reconcile(copy.deepcopy(self.gpu_node)))

    def settle(self):
        eventually(lambda: self.one_pass() or self.status["phase"] != "Converging")
        return self.status["phase"]

    def watch(self, seconds):
        """The phases that it goes through, each with its reason."""
        end, phases = self.clock.monotonic() + seconds, []
        while self.clock.monotonic() < end:
            self.one_pass()
            phases += [self.phase] * (phases[-1:] != [self.phase])
        return phases

    def seconds_until(self, condition, at_most=1200):
        """How long it is until the end of the pass after which the condition holds."""
        start = self.clock.monotonic()
        while True:
            pause = self.agent.reconcile(copy.deepcopy(self.gpu_node))
            elapsed = self.clock.monotonic() - start
            self.clock.skip(pause)
            if condition():
                return elapsed
            assert elapsed < at_most, self.status

    def restart(self, meanwhile=lambda: None):
        self.agent.close()
        eventually(lambda: not any(self.rig.kubelet.allocatable().values()))
        meanwhile()
        self._start()
        return self.settle()

    def reboot(self, meanwhile=lambda: None):
        self.agent.close()
        self.rig.reboot()
        self.rig.agent.close()
        meanwhile()
        self._start()
        return self.settle()

    def admit(self, name, limits):
        eventually(lambda: self.status["offered"].items() <= self.rig.kubelet.allocatable().items())
        return self.rig.admit(name, limits)

    def replace(self, obj, subresource):
        self._count("replace")
        GpuNodeStatus.parse(obj[subresource])
        self.gpu_node[subresource] = copy.deepcopy(obj[subresource])
        return copy.deepcopy(self.gpu_node)

    def create(self, event):
        self._count("create")
        self.events.append(event)

    def patch(self, kind, name, body, namespace, subresource):
        self._count("patch")
        return {"metadata": {"name": name, "resourceVersion": str(self.writes)}} | body

    def _count(self, verb):
        if verb in self.refused:
            self.failures[verb] += 1
            raise ApiError(self.refusal, "refused")
        self.writes += 1

    def _start(self):
        self.agent = Agent(self, self.host, self.rig.state_dir, Identity("node", "gpu-fabric/agent", "1"))

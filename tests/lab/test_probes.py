"""The lab's kubelet probes by the manifest, and the agent's manifest notices a silent agent in time."""

import threading
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from gpu_fabric.agent import loop
from gpu_fabric.daemon.serving import ProbeServer
from gpu_fabric.kube import informer
from gpu_fabric.kube.api import WATCH_GRACE_SECONDS
from gpu_fabric.lab.probes import Prober
from gpu_fabric.manifests.installation.workloads import agent_daemon_set
from gpu_fabric.spec.cluster import Installation

# The longest that an agent goes on passing its probe: with a loop that hangs, and with a server that says nothing.
STILL_READY = (
    max(loop._SECONDS_BY_PHASE.values()) + loop._OVERDUE_SECONDS,
    max(informer._WATCH_SECONDS) + WATCH_GRACE_SECONDS,
)


class Container:
    def __init__(self):
        self.now, self.loop = 0, SimpleNamespace(ready=False)
        self.server = ProbeServer("127.0.0.1", 0, self.loop, CollectorRegistry())
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        (spec,) = agent_daemon_set(Installation.parse({"image": "i"}))["spec"]["template"]["spec"]["containers"]
        spec["ports"][0]["containerPort"] = self.server.server_address[1]
        self.prober = Prober(spec, "127.0.0.1", SimpleNamespace(monotonic=lambda: self.now))

    def seconds_until(self, condition):
        began = self.now
        while not condition(self.prober) and self.now - began < 1000:
            self.now += 1
            self.prober.probe()
        return self.now - began


@pytest.fixture
def container():
    running = Container()
    running.loop.ready = True
    assert running.seconds_until(lambda prober: prober.ready) == 1
    yield running
    running.server.shutdown()
    running.server.server_close()


def test_a_silent_agents_pod_is_unready_within_a_minute_but_not_for_one_failed_probe(container):
    container.loop.ready = False
    assert 5 < container.seconds_until(lambda prober: not prober.ready) < 60 - max(STILL_READY)
    container.loop.ready = True
    assert container.seconds_until(lambda prober: prober.ready) == 5


def test_a_container_is_killed_after_three_failed_liveness_probes(container):
    container.server.last_heartbeat -= 3600
    assert container.seconds_until(lambda prober: not prober.alive) == 180

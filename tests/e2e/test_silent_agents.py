"""Agents that cannot work, each in its own way, on nodes that stay Ready."""

import contextlib
import json
import os
import select
import signal
import socket
import socketserver
import threading
import time

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import apply_cluster, pool, pool_status, settled

pytestmark = pytest.mark.lab


class Relay(socketserver.ThreadingTCPServer):
    """It passes bytes to the API server while `open` is set. Otherwise it holds them, and closes nothing."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.open = port, threading.Event()
        self.open.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)) as server:
            other = {client: server, server: client}
            while data := (source := select.select(other, [], [])[0][0]).recv(65536):
                self.open.wait()
                other[source].sendall(data)


@contextlib.contextmanager
def hung(lab, node):
    """Its loop blocks in a read, while its other threads live on."""
    path = lab.nodes[node].host.path("proc/sys/kernel/random/boot_id")
    real, pipe = path.with_name("real"), path.with_name("pipe")
    os.link(path, real)
    os.mkfifo(pipe)
    writer = os.open(pipe, os.O_RDWR)
    pipe.rename(path)
    yield
    real.rename(path)
    os.write(writer, path.read_bytes())
    os.close(writer)


@contextlib.contextmanager
def cut_off(relay):
    relay.open.clear()
    yield
    relay.open.set()


def restart(lab, node, change):
    """Starts the agent's container again, with a `change` to its kubeconfig."""
    (agent,) = lab.pods("agent", node)
    path = agent.log.with_suffix(".kubeconfig")
    before, process = path.read_text(), agent.process
    config = json.loads(before)
    change(config["clusters"][0]["cluster"], config["users"][0]["user"])
    path.write_text(json.dumps(config))
    agent.signal(signal.SIGKILL)
    wait_for(lambda: agent.process not in (None, process), "a new process")
    return json.loads(before)


@contextlib.contextmanager
def refused(lab, node):
    before = restart(lab, node, lambda _, user: user.update(token="revoked"))
    yield
    restart(lab, node, lambda _, user: user.update(before["users"][0]["user"]))


def test_each_node_stops_being_ready_with_no_write_of_its_agents_and_recovers(lab):
    nodes = ("stopped", "hung", "cut-off", "refused", "sound")
    for node in nodes:
        lab.add_node(node, "workstation", {"example.com/pool": node})
    apply_cluster(lab, [pool(node) for node in nodes])
    for node in nodes:
        settled(lab, node, ready=1)
    relay = Relay(lab.plane.port)
    restart(lab, "cut-off", lambda cluster, _: cluster.update(server=f"https://127.0.0.1:{relay.server_address[1]}"))
    wait_for(lambda: pool_status(lab, "cut-off")["phase"] != "Ready", "the restart to show")
    settled(lab, "cut-off", ready=1)

    def versions():
        return [each["metadata"]["resourceVersion"] for each in lab.api.items(kinds.GPU_NODE)]

    def all_noticed():
        for node in nodes:
            if pool_status(lab, node)["nodes"]["ready"] == 0:
                noticed.setdefault(node, round(time.monotonic() - began))
        return noticed.keys() >= set(nodes[:-1])

    before, noticed, began = versions(), {}, time.monotonic()
    with lab.pods("agent", "stopped")[0].frozen(), hung(lab, "hung"), cut_off(relay), refused(lab, "refused"):
        wait_for(all_noticed, "every silent agent to be noticed", 75)  # tests/lab/test_probes.py has the exact limit
        assert ("sound" in noticed, versions()) == (False, before)
    print(f"seconds until each node stopped being ready: {noticed}")
    for node in nodes:
        settled(lab, node, ready=1)
    relay.shutdown()

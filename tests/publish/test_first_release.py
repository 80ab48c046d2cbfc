"""Programs written against the first release's `gpu_fabric.publish`."""

import contextlib
import subprocess
import sys

import pytest

from gpu_fabric import pci, publish
from gpu_fabric.lab.device_manager import AdmissionError
from tests.agent.rig import eventually, pod
from tests.publish.rig import SHARED


class OneEach:
    def __init__(self):
        self.started = []

    def prefer(self, resource, available, required, size):
        return available[-size:]

    def allocate(self, resource, ids):
        if len(ids) > 1:
            raise publish.RefusedError("one each")
        return publish.Edits({"GOT": ids[0]}, ["/dev/null"], [f"{resource}={ids[0]}"])

    def pre_start(self, resource, ids):
        self.started += ids


def test_an_endpoint_serves_an_allocator(rig):
    desk, allocator = rig("workstation"), OneEach()
    endpoint = publish.Endpoint(desk.host.root, "nvidia.com/gpu", allocator)
    endpoint.offer({"a": True, "b": True, "c": False})
    desk.kubelet.stop()
    endpoint.maintain()
    assert endpoint.problem == "the kubelet does not answer"
    desk.kubelet.start()
    endpoint.maintain()
    eventually(lambda: desk.kubelet.allocatable() == {"nvidia.com/gpu": 2})
    assert (endpoint.problem, endpoint.connected, endpoint.streams_opened) == ("", True, 1)

    with pytest.raises(AdmissionError, match="one each"):
        desk.kubelet.admit(pod("greedy", {"nvidia.com/gpu": 2}))
    got = desk.kubelet.admit(pod("a", {"nvidia.com/gpu": 1}))
    desk.kubelet.pre_start(pod("a"))
    assert (got.env, got.device_paths, got.cdi_devices) == ({"GOT": "b"}, ("/dev/null",), ("nvidia.com/gpu=b",))
    assert allocator.started == ["b"]
    with contextlib.closing(publish.PodResources(desk.host.root, "tenant/nobody")) as client:
        found = publish.publishers(desk.host, client.allocatable())
        assert found == [publish.Publisher("nvidia-device-plugin", "it offers nvidia.com/gpu")]
        with pytest.raises(publish.KubeletError):
            client.pods()
    endpoint.stop()


@pytest.mark.slow
def test_a_device_plugin_grants_a_partition_and_withdraws(rig, tmp_path, monkeypatch):
    node = rig(**SHARED)
    monkeypatch.setattr("gpu_fabric.compat.publish.Clock", lambda: node.clock)
    node.publish()
    node.agent.close()
    inventory, board = pci.scan(node.host), node.agent.fabric.board()
    groups = pci.usable_groups(node.host, inventory, node.gpus)
    terms = publish.Terms(partitions={4: "example.com/x4"}, layout=(4,))
    client = publish.PodResources(node.host.root, "gpu-fabric/agent")
    plugin = publish.DevicePlugin(node.host, tmp_path, client, lambda patch: None, lambda: None)
    with contextlib.closing(client), contextlib.closing(plugin):
        eventually(lambda: plugin.serve(terms, inventory, groups, board).reason == "Published")
        assert plugin.offered() == {"example.com/x4": 4}
        node.kubelet.admit(pod("vm", {"example.com/x4": 4}))
        node.kubelet.pre_start(pod("vm"))
        assert node.until(lambda: plugin.workloads(inventory, node.gpus)) == ["tenant/vm"]
        assert plugin.grants() == [publish.Granted("example.com/x4", node.board.table[1], "tenant/vm", 1)]
        assert plugin.serve(terms, inventory, groups, board, "a test").message == "Nothing new is granted: a test."
        plugin.serve(terms, inventory, groups, board)
        plugin.stand_back("a test")
        assert plugin.offered() == {"example.com/x4": 0}
        assert (plugin.withdraw().reason, node.board.active) == ("GpusInUse", {1})
        node.kubelet.remove(pod("vm"))
        eventually(lambda: plugin.withdraw().done)
        assert not node.board.active

    (tmp_path / "grants.json").write_text('{"version": 2}')
    with pytest.raises(publish.RecordError):
        publish.DevicePlugin(node.host, tmp_path, client, lambda patch: None, lambda: None)


@pytest.mark.slow
def test_the_agent_and_the_lab_do_not_load_these_names():
    ours = "gpu_fabric.agent.loop, gpu_fabric.lab.device_manager, gpu_fabric.lab.publishers.plugin_pod"
    program = f"import sys, {ours}; print('gpu_fabric.compat.publish' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"

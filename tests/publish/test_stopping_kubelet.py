"""A kubelet that stops or starts at the worst moment."""

import contextlib
import socketserver
import tempfile
import threading
from pathlib import Path

import pytest

from gpu_fabric.clock import Clock
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rpc
from gpu_fabric.publish.kubelet.plugin_server import PluginServer
from gpu_fabric.publish.kubelet.pod_resources import PodResourcesClient
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.agent.rig import eventually

_HEADERS, _SETTINGS, _GOAWAY = 1, 4, 7
_PREFACE_BYTES = 24


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket
        yield Path(folder)


def frame(kind, payload=b"", flags=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload


class GoingAway(socketserver.StreamRequestHandler):
    """Answers a request with GOAWAY for it and all others, as an HTTP/2 server does that is shutting down."""

    def handle(self):
        with contextlib.suppress(OSError):
            self.rfile.read(_PREFACE_BYTES)
            self.wfile.write(frame(_SETTINGS) + frame(_SETTINGS, flags=1))
            while header := self.rfile.read(9):
                self.rfile.read(int.from_bytes(header[:3]))
                if header[3] == _HEADERS:
                    self.server.requests += 1
                    self.wfile.write(frame(_GOAWAY, bytes(8)))


def test_a_call_that_the_kubelet_turns_away_is_not_repeated_by_grpc(root):
    path = KubeletPaths(root).pod_resources
    path.parent.mkdir(parents=True)
    with socketserver.ThreadingUnixStreamServer(str(path), GoingAway) as server:
        server.requests, server.daemon_threads = 0, True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with pytest.raises(KubeletError, match="does not answer"):
                PodResourcesClient(KubeletPaths(root), "gpu-fabric/agent", Clock()).allocatable()
        finally:
            server.shutdown()
    assert server.requests == 1


def test_a_socket_that_the_kubelet_removes_as_it_is_made_is_made_again(root, monkeypatch):
    kubelet, listen = DeviceManager(root), rpc.listen
    kubelet.start()
    plugin = PluginServer(KubeletPaths(root), "ours.sock", "example.com/gpu", None, Clock())
    plugin.offer({"a": True})
    try:
        with monkeypatch.context() as patch:
            patch.setattr(rpc, "listen", lambda path, handlers: (listen(path, handlers), path.unlink())[0])
            plugin.maintain()
        assert "failed to dial" in str(plugin.error)
        plugin.maintain()
        assert plugin.error is None
        eventually(lambda: kubelet.allocatable() == {"example.com/gpu": 1})
    finally:
        plugin.stop()
        kubelet.stop()

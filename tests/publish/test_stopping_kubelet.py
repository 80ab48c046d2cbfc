"""A kubelet that stops or starts at the worst moment."""

import contextlib
import socket
import tempfile
import threading
from pathlib import Path

import pytest

from gpu_fabric.clock import Clock
from gpu_fabric.lab.device_manager import DeviceManager
from gpu_fabric.publish.errors import KubeletError
from gpu_fabric.publish.kubelet import rpc, sockets
from gpu_fabric.publish.kubelet.plugin_server import PluginServer
from gpu_fabric.publish.kubelet.pod_resources import PodResourcesClient
from tests.agent.rig import eventually

_HEADERS, _RST_STREAM, _SETTINGS, _REFUSED_STREAM = 1, 3, 4, 7
_PREFACE_BYTES = 24


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for a socket
        yield Path(folder)


def frame(kind, stream=0, payload=b"", flags=0):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def refuse_every_stream(listener, streams):
    """An HTTP/2 server that says of each request that it has not looked at it, as one that is shutting down does."""
    connection, _ = listener.accept()
    with connection, connection.makefile("rb") as incoming, contextlib.suppress(OSError):
        incoming.read(_PREFACE_BYTES)
        connection.sendall(frame(_SETTINGS) + frame(_SETTINGS, flags=1))
        while header := incoming.read(9):
            incoming.read(int.from_bytes(header[:3]))
            if header[3] == _HEADERS:
                streams.append(int.from_bytes(header[5:]))
                connection.sendall(frame(_RST_STREAM, streams[-1], _REFUSED_STREAM.to_bytes(4)))


def test_a_call_that_the_kubelet_turns_away_is_not_repeated_by_grpc(root):
    path, streams = root / sockets.POD_RESOURCES, []
    path.parent.mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        server = threading.Thread(target=refuse_every_stream, args=[listener, streams], daemon=True)
        server.start()
        with pytest.raises(KubeletError, match="does not answer"):
            PodResourcesClient(root, "gpu-fabric/agent", Clock()).allocatable()
        server.join(10)
    assert streams == [1]


def test_a_socket_that_the_kubelet_removes_as_it_is_made_is_made_again(root, monkeypatch):
    kubelet, listen = DeviceManager(root), rpc.listen
    kubelet.start()
    plugin = PluginServer(root, "ours.sock", "example.com/gpu", None, Clock())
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

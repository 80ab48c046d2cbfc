"""NVIDIA's DRA driver, as far as publishing goes. It refuses a claim that it could not prepare, and binds nothing."""

import os
import select
import signal
import socket
import sys
import time
from pathlib import Path

from gpu_fabric.fabric import Driver, FabricError
from gpu_fabric.fabric.client import Client
from gpu_fabric.fabric.module_map import parse_query
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.publishers.dra_process import SOCKET, DraProcess
from gpu_fabric.lab.publishers.slices import resource_slice
from gpu_fabric.spec import versions
from gpu_fabric.spec.resources import DRA_DRIVER

_RESYNC_SECONDS = 2.0


def _sockets() -> tuple[str, str]:
    registry, plugins = (os.environ[f"KUBELET_{name}_DIRECTORY_PATH"] for name in ("REGISTRAR", "PLUGINS"))
    return f"{registry}/{DRA_DRIVER}-reg.sock", f"{plugins}/{SOCKET}"


def _fabric(host: SimulatedHost, driver: Driver) -> tuple[dict[str, int], dict[int, tuple[int, ...]]]:
    """Read once, at start. On a board with NVSwitches the real driver cannot start without them either."""
    if not host.layout.nvswitches:
        return {}, {}
    daemon = driver.daemon()
    if daemon is None:
        raise FabricError("Fabric Manager is not running")
    partitions = {row.id: row.modules for row in Client(driver, daemon).table()}
    return parse_query(driver.run("nvidia-smi", "-q").stdout), partitions


def _listen(path: Path) -> socket.socket:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.chdir(path.parent)  # a socket's path holds 108 bytes
    server = socket.socket(socket.AF_UNIX)
    server.bind(path.name)
    server.listen()
    return server


def _publish(api: Api, wanted: Object) -> None:
    selector = f"spec.nodeName={wanted['spec']['nodeName']},spec.driver={DRA_DRIVER}"
    present = api.items(kinds.RESOURCE_SLICE, fieldSelector=selector)
    if not present:
        api.create(wanted)
    elif present[0]["spec"]["devices"] != wanted["spec"]["devices"]:
        api.replace(wanted | {"metadata": present[0]["metadata"]})


def _serve(host: SimulatedHost) -> None:
    driver = Driver(host, os.environ["NVIDIA_DRIVER_ROOT"])
    while driver.why_not_ready():  # the init container
        time.sleep(0.2)
    settings = os.environ.get("FEATURE_GATES", "").split(",")
    gates = [setting.removesuffix("=true") for setting in settings if setting.endswith("=true")]
    if versions.PASSTHROUGH_GATE in gates and not host.names("sys/kernel/iommu_groups"):
        sys.exit("passthrough needs an IOMMU")
    module_ids, partitions = _fabric(host, driver) if versions.PARTITION_GATE in gates else ({}, {})
    api = Api(manager="gpu-kubelet-plugin")
    node = api.get(kinds.NODE, os.environ["NODE_NAME"])
    if node is None:
        sys.exit("the node has gone")
    servers = [_listen(host.path(path)) for path in _sockets()]
    passthrough = versions.PASSTHROUGH_GATE in gates
    with DraProcess(host, driver.root, os.environ["LAB_POD_UID"], passthrough=passthrough) as process:
        while True:
            _publish(api, resource_slice(node, host, gates, module_ids, partitions))
            due = time.monotonic() + _RESYNC_SECONDS
            while (left := due - time.monotonic()) > 0:
                for server in select.select(servers, [], [], left)[0]:
                    process.answer(server.accept()[0])


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    host = SimulatedHost(os.environ["LAB_HOST_ROOT"])
    try:
        _serve(host)
    except (ApiError, FabricError) as error:
        sys.exit(str(error))
    finally:
        # Like the real driver, it takes its sockets away and leaves its slice.
        for path in _sockets():
            host.path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    main()

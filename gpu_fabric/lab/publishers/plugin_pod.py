"""NVIDIA's device plugin: offers each GPU that is on NVIDIA's driver as nvidia.com/gpu."""

import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence

from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.publishers import operands
from gpu_fabric.lab.publishers.slices import gpu_uuid
from gpu_fabric.publish.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from gpu_fabric.publish.kubelet.plugin_server import PluginServer, allocate_response
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec.resources import NVIDIA_GPU


class _AnyGpus:
    def __init__(self, minors: Mapping[str, int]) -> None:
        self._minors = minors

    def prefer(self, resource: str, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
        return list(dict.fromkeys([*required, *available]))[:size]

    def allocate(self, resource: str, ids: Sequence[str]) -> ContainerAllocateResponse:
        if "cdi-cri" in os.environ.get("DEVICE_LIST_STRATEGY", ""):
            return allocate_response(cdi_devices=[f"k8s.device-plugin.nvidia.com/gpu={gpu}" for gpu in ids])
        nodes = [f"/dev/nvidia{self._minors[gpu]}" for gpu in ids if os.environ.get("PASS_DEVICE_SPECS") == "true"]
        return allocate_response(envs={"NVIDIA_VISIBLE_DEVICES": ",".join(ids)}, nodes=nodes)

    def pre_start(self, resource: str, ids: Sequence[str]) -> None:
        """The real plugin has no such step."""


def main() -> None:
    stopped = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    host = SimulatedHost(os.environ["LAB_HOST_ROOT"])
    if not host.is_loaded("nvidia"):
        sys.exit("NVML cannot start: NVIDIA's driver is not loaded")
    if operands.has_toolkit(host) and not os.environ["LAB_RUNTIME_CLASS"]:
        sys.exit("NVML is not in this container: NVIDIA's runtime is not the default")
    drivers = host.drivers()
    minors = {
        gpu_uuid(host, gpu.address): minor
        for minor, gpu in enumerate(host.layout.gpus)
        if drivers[gpu.address] == "nvidia"
    }
    server = PluginServer(KubeletPaths.of(host), "nvidia-gpu.sock", NVIDIA_GPU, _AnyGpus(minors), host.clock)
    server.offer(dict.fromkeys(minors, True))
    server.maintain()
    with host.holding_gpus("nvidia-device-plugin"):  # it keeps NVML open, to hear of errors
        while not stopped.wait(1):
            server.maintain()
    server.stop()


if __name__ == "__main__":
    main()

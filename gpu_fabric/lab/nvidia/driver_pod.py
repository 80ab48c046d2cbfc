"""The driver pod in the lab: our real start-up scripts around simulated stand-ins for the image's programs.

With no arguments it is the pod. With a program's name and arguments it is that program.
"""

import os
import shlex
import signal
import subprocess
import sys

from gpu_fabric.fabric import scripts
from gpu_fabric.host import LAB_FOLDER
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.hardware.nvidia.state import put
from gpu_fabric.lab.nvidia import container
from gpu_fabric.lab.processes import PYTHON

_PROGRAMS = (
    "nvidia-driver",
    "nv-fabricmanager",
    "nvidia-fabricmanager-start.sh",
    "nvidia-persistenced",
    "nvidia-smi",
    "rmmod",
)
_RETRY_SECONDS = 0.2
_STOP = {signal.SIGTERM, signal.SIGINT}


def _run_pod(host: SimulatedHost) -> None:
    folder = host.path(f"{LAB_FOLDER}/driver-image")
    for name in _PROGRAMS:
        put(folder / name, f'#!/bin/sh\nexec {shlex.join(PYTHON)} -m {__package__}.driver_pod {name} "$@"\n')
        (folder / name).chmod(0o755)
    environment = {**os.environ, "GPU_FABRIC_ROOT": str(host.root), "PATH": f"{folder}:{os.defpath}"}
    subprocess.run(["/bin/sh", "-c", scripts.CONTAINER_INIT], env=environment, check=True)
    os.execve("/bin/sh", ["sh", "-c", scripts.CONTAINER_START], environment)


def _run_entry_point(host: SimulatedHost) -> int:
    """Tries again where the real one would exit and the kubelet restart it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP)
    driver = container.DriverContainer(host, os.environ.get("LAB_IMAGE", ""), os.environ, subprocess.call)
    reported = None
    while waiting := driver.start():
        if waiting != reported:
            print(reported := waiting, flush=True)
        if signal.sigtimedwait(_STOP, _RETRY_SECONDS):
            break
    else:
        print("ready", flush=True)
        signal.sigwait(_STOP)
    subprocess.run(["sh", "-c", scripts.CONTAINER_STOP], check=False)  # the kubelet's preStop hook
    error = driver.stop()
    print(error or "stopped", flush=True)
    return 1 if error else 0


def _main(arguments: list[str]) -> int:
    host = SimulatedHost(os.environ["LAB_HOST_ROOT"])
    if not arguments:
        _run_pod(host)
    return _run_entry_point(host) if arguments[0] == "nvidia-driver" else container.run_program(host, arguments)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))

"""How the inventory and the holder scan grow, beside `lspci` and `fuser` where those are installed.

Usage, from the repository: python -m benchmarks.scan [--processes 10000]

The PCI functions are a simulated tree. The processes are real ones, seen through this machine's /proc, which is only
read; one of them holds a file that stands in for a GPU's device node.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from gpu_fabric.host import Host
from gpu_fabric.lab.hardware import Device, Machine, SimulatedHost
from gpu_fabric.pci import Binder, Selection, holders, scan


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _best(action: Callable[[], object]) -> float:
    return min(timeit.repeat(action, timer=_cpu_seconds, number=1, repeat=3)) * 1000


def _peak_mib(action: Callable[[], object]) -> float:
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def _peer(*argv: str) -> str:
    if not shutil.which(argv[0]):
        return "absent"
    return f"{_best(lambda: subprocess.run(argv, capture_output=True, check=True)):.0f}"


def _inventory(folder: Path, count: int) -> None:
    """One function in eight is a GPU."""
    devices = []
    for n in range(count):
        pci_id, class_code = ("8086:09a2", "088000") if n % 8 else ("10de:2330", "030200")
        devices.append(Device(f"{n // 256:04x}:{n % 256:02x}:00.0", pci_id, class_code, group=n))
    host = Host(SimulatedHost.create(folder / str(count), Machine("large", tuple(devices))).root)
    for device in devices:  # lspci wants these too
        files = host.path(f"sys/bus/pci/devices/{device.address}")
        for name, content in (("config", bytes(256)), ("irq", b"0\n"), ("resource", b"")):
            (files / name).write_bytes(content)
    assert len(scan(host).functions) == count
    ours = _best(lambda: scan(host))
    lspci = _peer("lspci", "-n", "-O", f"sysfs.path={host.path('sys/bus/pci')}", "-A", "linux-sysfs")
    print(f"{count:9} {ours:8.1f} {ours / count * 1000:8.0f} {_peak_mib(lambda: scan(host)):9.2f} {lspci:>9}")


def _holders(folder: Path, most: int) -> None:
    simulated = SimulatedHost.create(folder / "held", "gh200")
    Binder(simulated, folder / "state").bind(Selection())
    inventory, node = scan(simulated), simulated.path("dev/vfio/19")
    shutil.rmtree(simulated.path("proc"))
    simulated.path("proc").symlink_to("/proc")
    host = Host(simulated.root)
    children: list[subprocess.Popen[bytes]] = []

    def find() -> None:
        assert [holder.pid for holder in holders(host, inventory, inventory.functions)] == [children[0].pid]

    try:
        with node.open() as file:
            children.append(subprocess.Popen(["sleep", "900"], stdin=file))
        for count in (most // 8, most // 4, most // 2, most):
            present = sum(map(str.isdecimal, os.listdir("/proc")))
            children += (subprocess.Popen(["sleep", "900"]) for _ in range(count - present))
            ours, fuser = _best(find), _peer("fuser", str(node))
            print(f"{count:9} {ours:8.1f} {ours / count * 1000:8.0f} {_peak_mib(find):9.2f} {fuser:>9}")
    finally:
        for child in children:
            child.kill()
        for child in children:
            child.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=10_000, help="each takes about 0.3 MiB")
    options = parser.parse_args()
    print(f"CPU time, best of 3; load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        print("functions       ms  µs each  peak MiB  lspci ms")
        for count in (250, 500, 1000, 2000):
            _inventory(Path(folder), count)
        print("processes       ms  µs each  peak MiB  fuser ms")
        _holders(Path(folder), options.processes)


if __name__ == "__main__":
    main()

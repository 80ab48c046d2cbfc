"""Bind 8 GPUs whose driver takes 1 s to let go, in the emulated host, beside driverctl and the bare writes.

Usage, from the repository: python -m benchmarks.bind [--kernel 6.1] [--rounds 5]

Each round runs every contender in turn from the same state, with vfio-pci loaded, and reads the drivers back. A first
round fills the page cache and is left out. driverctl runs with --nosave. Figures are medians of wall-clock seconds.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

PCI = Path("/sys/bus/pci")
GPUS = [f"0000:0{bus}:00.0" for bus in range(1, 9)]
STATE_DIR = Path("/var/lib/gpu-fabric")
AS_A_REAL_HOST = "sysctl.kernel.randomize_va_space=2 init_on_alloc=1"  # the tests turn both off, for speed

DRIVERCTL = "driverctl set-override, card by card"
COMMAND = "gpu-fabric bind --all, the whole command"
BARE = "bare writes, a thread for each card"
APPLY = "gpu-fabric's apply step"
CALL = "Binder.bind: scan, checks and apply"
HELD_ON_NVIDIA = "gpu-fabric bind --all, one GPU held on nvidia"
HELD_ON_VFIO = "gpu-fabric restore --all, one GPU held on vfio"


def _let_go_after(milliseconds: int) -> None:
    Path("/sys/module/nvidia/parameters/remove_ms").write_text(str(milliseconds))


def _drivers() -> list[str]:
    return [(PCI / "devices" / gpu / "driver").resolve().name for gpu in GPUS]


def _move(gpu: str, source: str, target: str) -> None:
    (PCI / "devices" / gpu / "driver_override").write_text(target)
    (PCI / "drivers" / source / "unbind").write_text(gpu)
    (PCI / "drivers" / target / "bind").write_text(gpu)


def _reset() -> None:
    for gpu, driver in zip(GPUS, _drivers(), strict=True):
        if driver != "nvidia":
            _move(gpu, driver, "nvidia")
        (PCI / "devices" / gpu / "driver_override").write_text("\n")
    shutil.rmtree(STATE_DIR, ignore_errors=True)


def _timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _bare_writes() -> None:
    threads = [threading.Thread(target=_move, args=(gpu, "nvidia", "vfio-pci")) for gpu in GPUS]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _install(folder: Path) -> str:
    """The command in a virtual environment of Debian's Python, which runs no start-up hook of the system's packages."""
    subprocess.run(["/usr/bin/python3", "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "gpu-fabric.pth").write_text(f"{Path.cwd()}\n{sysconfig.get_path('purelib')}\n")
    program = folder / "bin/gpu-fabric"
    program.write_text(f"#!{folder}/bin/python\nfrom gpu_fabric.cli import main\nmain()\n")
    program.chmod(0o755)
    return str(program)


def _command(program: str, verb: str, status: int) -> None:
    done = subprocess.run([program, verb, "--all"], capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert done.returncode == status, done.stderr


def one_round(driverctl: str, program: str) -> dict[str, float]:
    """Runs in the guest."""
    from unittest import mock

    from gpu_fabric.pci import Binder, Selection
    from gpu_fabric.pci.run import Run
    from tests.pci.rigs import RealRig

    rig = RealRig()  # refuses to run anywhere else
    rig.modprobe("vfio_pci")
    _let_go_after(1000)
    seconds, apply = {}, Run.apply

    def timed_apply(run: Run, jobs: list) -> None:
        seconds[APPLY] = _timed(lambda: apply(run, jobs))

    def card_by_card() -> None:
        for gpu in GPUS:
            subprocess.run([driverctl, "--nosave", "set-override", gpu, "vfio-pci"], check=True)

    contenders = {
        DRIVERCTL: card_by_card,
        COMMAND: lambda: _command(program, "bind", 0),
        BARE: _bare_writes,
        CALL: lambda: Binder(rig.host, STATE_DIR).bind(Selection()),
    }
    with mock.patch.object(Run, "apply", timed_apply):
        for name, action in contenders.items():
            _reset()
            seconds[name] = _timed(action)
            assert _drivers() == ["vfio-pci"] * 8, name

    with rig.hold(GPUS[0]):
        seconds[HELD_ON_VFIO] = _timed(lambda: _command(program, "restore", 1))
    assert _drivers() == ["vfio-pci"] + ["nvidia"] * 7
    _reset()
    with rig.hold(GPUS[0]):
        seconds[HELD_ON_NVIDIA] = _timed(lambda: _command(program, "bind", 1))
    assert _drivers() == ["nvidia"] + ["vfio-pci"] * 7
    return seconds


def main() -> None:
    from tests import vmlab

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", default="6.1", choices=list(vmlab.KERNELS))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if reason := vmlab.missing():
        raise SystemExit(reason)
    package, load = vmlab.unpacked("driverctl"), os.getloadavg()[0]
    driverctl = str(next(package.glob("**/sbin/driverctl")))
    with tempfile.TemporaryDirectory() as folder:
        program = _install(Path(folder))
        with vmlab.boot("gpu*8", kernel=options.kernel, append=AS_A_REAL_HOST, shares=[package, folder]) as guest:
            rounds = [guest.call("benchmarks.bind", "one_round", driverctl, program) for _ in range(options.rounds + 1)]
    del rounds[0]  # it fills the guest's page cache
    print(f"Linux {guest.release}; {options.rounds} rounds; load {load:.1f} before, {os.getloadavg()[0]:.1f} after")
    median = {}
    for name in (DRIVERCTL, COMMAND, BARE, APPLY, CALL, HELD_ON_NVIDIA, HELD_ON_VFIO):
        times = [seconds[name] for seconds in rounds]
        median[name] = statistics.median(times)
        print(f"{name:50} {median[name]:6.2f} s  ({min(times):.2f} to {max(times):.2f})")
    print(f"The command is {median[DRIVERCTL] / median[COMMAND]:.1f} times as fast as driverctl.")
    print(f"The apply step takes {median[APPLY] / median[BARE]:.2f} times as long as the bare writes.")


if __name__ == "__main__":
    main()

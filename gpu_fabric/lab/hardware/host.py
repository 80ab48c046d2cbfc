"""A simulated host: its kernel, and the programs that are installed on it."""

import json
import subprocess
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Self

from gpu_fabric.host import LAB_FOLDER, HostError
from gpu_fabric.lab.hardware import programs, tree
from gpu_fabric.lab.hardware.faults import BreakableHost
from gpu_fabric.lab.hardware.kernel import MODULES, State
from gpu_fabric.lab.hardware.kernel_host import Hold, Write
from gpu_fabric.lab.hardware.machines import MACHINES, Machine
from gpu_fabric.lab.hardware.nvidia import fabric_manager

__all__ = ["Hold", "SimulatedHost", "Write"]


class SimulatedHost(BreakableHost):
    """A `Host` in a directory tree, which any number of processes can share."""

    @classmethod
    def create(
        cls,
        root: Path | str,
        machine: str | Machine,
        iommu: bool = True,
        nvidia_driver: bool = True,
        *,
        vfio_ids: Sequence[str] = (),
    ) -> Self:
        """Build and boot a host. `nvidia_driver`: installed, and loaded at boot. `vfio_ids`: as `vfio_pci.ids=`."""
        if isinstance(machine, str):
            if machine not in MACHINES:
                raise HostError(f"The lab has no machine {machine!r}. Choose from {', '.join(MACHINES)}.")
            machine = MACHINES[machine]
        root = Path(root)
        if not (root / LAB_FOLDER).exists() and any((root / name).exists() for name in ("sys", "proc", "dev")):
            raise HostError(f"{root} already holds a host's files. Give the simulated host an empty directory.")
        tree.put(root / LAB_FOLDER / "machine.json", json.dumps(asdict(machine)))
        tree.put(root / LAB_FOLDER / "state.json", json.dumps(vars(State(iommu, nvidia_driver, list(vfio_ids)))))
        tree.put(root / LAB_FOLDER / "writes.jsonl")
        tree.install(root, [module for module in MODULES if nvidia_driver or module != "nvidia"])
        tree.put(root / "usr/bin/fuser")
        host = cls(root)
        host.reboot()
        return host

    def reboot(self, iommu: bool | None = None) -> None:
        """Boot the kernel anew, and start the host's services."""
        super().reboot(iommu)
        programs.boot(self)

    def run(self, argv: Sequence[str], *, root: str = "/", timeout: float = 60) -> subprocess.CompletedProcess[str]:
        return programs.run(self, list(argv), root)

    def run_helper(self, script: Path, arguments: Sequence[str], *, timeout: float) -> subprocess.CompletedProcess[str]:
        fabric_manager.wait_while_hung(self, timeout)
        return programs.run(self, [script.name, *arguments], "/")

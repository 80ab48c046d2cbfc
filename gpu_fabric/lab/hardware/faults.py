"""Breaking and mending the PCI functions of a simulated host. Each fault shows in the tree as the kernel shows it."""

from gpu_fabric.host import HostError
from gpu_fabric.lab.hardware import tree
from gpu_fabric.lab.hardware.kernel import Kernel
from gpu_fabric.lab.hardware.kernel_host import KernelHost
from gpu_fabric.lab.hardware.machines import Device

_REGION_KINDS = ("direct", "direct-relaxable")


class BreakableHost(KernelHost):
    """A card's functions fail together. A reboot ends every fault but the firmware's and a lasting removal.

    Every method raises HostError for an address that the machine lacks.
    """

    def make_unreachable(self, address: str) -> None:
        """Its configuration space reads as all ones. It keeps its driver, and vfio still opens it."""
        with self._kernel() as kernel:
            for device in self._card_on_bus(kernel, address):
                kernel.set_answering(device, False)

    def remove_from_bus(self, address: str, *, lasting: bool = False, holder_lets_go: bool = True) -> None:
        """The kernel asks a holder to let go, as QEMU does while its VM lives on. Until then the function lingers."""
        with self._kernel() as kernel:
            for device in self._card_on_bus(kernel, address):
                kernel.remove(device, holder_lets_go=holder_lets_go)
                if lasting:
                    kernel.state.absent.append(device.address)

    def count_fatal_error(self, address: str) -> None:
        """A function or a bridge sends a fatal AER error. Its root port counts that, and a bridge counts its own."""
        with self._kernel() as kernel:
            self._card_on_bus(kernel, address)
            port = address
            while above := self.layout.bridge_of(port):
                port = above
            total = self.path(f"{tree.DEVICES}/{port}/aer_rootport_total_err_fatal")
            if not total.exists():
                raise HostError(f"The simulated {self.machine} has no root port above {address}. Use a server.")
            tree.replace(total, f"{int(total.read_text()) + 1}\n".encode())
            if kernel.devices[address].class_code.startswith("0604"):
                own = self.path(f"{tree.DEVICES}/{address}/aer_dev_fatal")
                tree.replace(own, tree.fatal_errors(int(own.read_text().split()[-1]) + 1).encode())

    def narrow_link(self, address: str, width: int = 4) -> None:
        with self._kernel() as kernel:
            for device in self._card_on_bus(kernel, address):
                kernel.state.widths[device.address] = width
                kernel.show_link(device)

    def cut_power(self, address: str) -> None:
        """D3cold, as some platforms give a function that sleeps. It is sound, and a read of `config` wakes it."""
        with self._kernel() as kernel:
            for device in self._card_on_bus(kernel, address):
                folder = self.path(f"{tree.DEVICES}/{device.address}")
                if (folder / "power/runtime_status").read_text() != "suspended\n":
                    raise HostError(f"{device.address} is awake. Only an idle function on vfio sleeps.")
                tree.put(folder / "power_state", "D3cold\n")

    def reserve_region(self, address: str, kind: str = "direct") -> None:
        """The firmware demands a one-to-one mapping for it. The kernel waives a "direct-relaxable" one."""
        assert kind in _REGION_KINDS
        with self._kernel() as kernel:
            self._card_on_bus(kernel, address)
            kernel.state.regions[address] = kind
            kernel.show_platform()

    def claim_memory(self, address: str, name: str = "BOOTFB") -> None:
        """Something on the host keeps part of its memory: by default the firmware's framebuffer."""
        with self._kernel() as kernel:
            self._card_on_bus(kernel, address)
            kernel.state.claims[address] = name
            kernel.show_platform()

    def set_interrupt_remapping(self, on: bool) -> None:
        with self._kernel() as kernel:
            kernel.state.remapping = on
            kernel.show_platform()

    def mend(self, address: str) -> None:
        """End a card's faults. One that was removed is found by a rescan, and goes to whichever driver wants it."""
        with self._kernel() as kernel:
            state, card = kernel.state, self._card(address)
            if lingering := [device.address for device in card if device.address in state.leaving]:
                raise HostError(f"{lingering[0]} cannot come back while a process holds it. End that process first.")
            for device in card:
                for by_address in (state.widths, state.regions, state.claims):
                    by_address.pop(device.address, None)
                if device.address in state.absent:
                    state.absent.remove(device.address)
                if kernel.on_bus(device.address):
                    kernel.set_answering(device, True)
                else:
                    kernel.rescan(device)
            kernel.show_platform()

    def wakes(self) -> list[str]:
        """The functions that a read has powered up in this boot, once for each time."""
        with self._kernel() as kernel:
            return kernel.state.wakes

    def read_register(self, relative: str, offset: int, size: int, *, timeout: float) -> bytes | None:
        folder = relative.rpartition("/")[0]
        if self.read(f"{folder}/power_state") == "D3cold":
            with self._kernel() as kernel:
                kernel.state.wakes.append(folder.rpartition("/")[2])
        return super().read_register(relative, offset, size, timeout=timeout)

    def _card(self, address: str) -> list[Device]:
        devices = {device.address: device for device in self.layout.devices}
        if address not in devices:
            gpus = ", ".join(gpu.address for gpu in self.layout.gpus)
            raise HostError(f"The simulated {self.machine} has no function {address}. Its GPUs are {gpus}.")
        return [device for device in self.layout.devices if device.address[:-1] == address[:-1]]

    def _card_on_bus(self, kernel: Kernel, address: str) -> list[Device]:
        card = self._card(address)
        if not kernel.on_bus(address) or address in kernel.state.leaving:
            raise HostError(f"{address} has left the bus. Mend it first.")
        return card

"""Who holds each GPU, as far as that can be known on every pass."""

from collections.abc import Mapping

from gpu_fabric import pci
from gpu_fabric.host import Host
from gpu_fabric.pci.holders import open_in_vm
from gpu_fabric.publish.node import Publishing

_SEARCH_SECONDS = 60  # finding a process means reading them all


class Holders:
    def __init__(self, host: Host, publishing: Publishing) -> None:
        self._host, self._publishing = host, publishing
        self._found: dict[str, str] = {}
        self._found_until = 0.0

    def of(self, inventory: pci.Inventory, selected: pci.Selected) -> Mapping[str, str]:
        """The held functions, each with its pod, or a few words for a holder that has no name."""
        granted = dict.fromkeys(self._publishing.held(), "a starting pod") | self._publishing.holders()
        now = self._host.clock.monotonic()
        others = [card.primary for card in selected.cards if card.address not in granted]
        opened = {gpu.address for gpu in others if gpu.on_vfio and open_in_vm(self._host, gpu.address)}
        if opened != self._found.keys() or now >= self._found_until:
            pods = {holder.address: holder.pod for holder in pci.holders(self._host, inventory, opened) if holder.pod}
            self._found = {address: pods.get(address, "a process outside any pod") for address in opened}
            self._found_until = now + _SEARCH_SECONDS
        return {**self._found, **granted}

"""The sysfs writes that take one card from one set of drivers to another, and back if a write fails."""

import contextlib
import errno
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from gpu_fabric.host import BlockedError, Host
from gpu_fabric.pci import checks
from gpu_fabric.pci.groups import usable_groups
from gpu_fabric.pci.holders import holders, open_in_vm
from gpu_fabric.pci.inventory import DEVICES, DRIVERS, Inventory, Kind, is_vfio, scan
from gpu_fabric.pci.journal import DriverState, Transit
from gpu_fabric.pci.report import Notice, Reason

_Targets = Mapping[str, DriverState]


class Sysfs(NamedTuple):
    """The sysfs files that choose a function's driver, with a deadline on whatever waits for the device's lock."""

    host: Host
    markers: Path
    timeout: float

    def driver(self, address: str) -> str | None:
        return self.host.link(f"{DEVICES}/{address}/driver")

    def driver_state(self, address: str) -> DriverState:
        """The driver and override. Raises BlockedError if the function is stuck in someone else's unbind."""
        path, driver = f"{DEVICES}/{address}/driver_override", self.driver(address)
        text = None
        if driver:
            text = self.host.read(path)
        else:  # A function stuck in unbind looks just like this, and before Linux 6.12 the read waits for it.
            with contextlib.suppress(FileNotFoundError):
                text = self.host.read_in_child(path, marker=self.markers / address, timeout=min(self.timeout, 5))
        return DriverState(driver, None if text in ("", "(null)") else text)

    def set_override(self, address: str, override: str | None) -> None:
        self.host.write(f"{DEVICES}/{address}/driver_override", f"{override or ''}\n")

    def ask_driver(self, driver: str, verb: str, address: str) -> None:
        path = f"{DRIVERS}/{driver}/{verb}"
        self.host.write_in_child(path, address, marker=self.markers / address, timeout=self.timeout)


class MoveResult(NamedTuple):
    """Where a move left its functions."""

    reached: Literal["goal", "start"] | None  # None: somewhere between
    refusals: list[Notice]


class _MoveError(Exception):
    def __init__(self, address: str, reason: Reason, message: str) -> None:
        self.address, self.reason, self.message = address, reason, message


class Mover:
    """The move of one card, or of the cards that share an IOMMU group. GPUs come first in `transits`."""

    def __init__(self, sysfs: Sysfs, inventory: Inventory, transits: Mapping[str, Transit], now: _Targets) -> None:
        self._sysfs, self._inventory = sysfs, inventory
        self._start = {address: transit.start for address, transit in transits.items()}
        self._goal = {address: transit.goal for address, transit in transits.items()}
        self._overrides = {address: state.override for address, state in now.items()}
        self._stuck = {address for address in transits if inventory.functions[address].stuck}

    def advance(self, *, for_vm: bool) -> MoveResult:
        """Reach the goal or else the start. With `for_vm`, the goal includes a usable IOMMU group."""
        try:
            self._drive(self._goal)
            if for_vm:
                self._verify_groups()
        except _MoveError as error:
            result = self.retreat()
            if error.reason is not Reason.STUCK:
                undone = " The card is as it was." if result.reached else ""
                result.refusals.insert(0, Notice(error.address, error.reason, error.message + undone))
            return result
        return MoveResult("goal", [])

    def retreat(self) -> MoveResult:
        """Go back to the start. Failing that, give every function some driver, and take none off one."""
        problem = None
        if not self._stuck:
            try:
                self._require_free(self._start)
                self._drive(self._start)
            except _MoveError as error:
                problem = error
            else:
                return MoveResult("start", [])
        self._rescue()
        refusals = [checks.stuck(address) for address in sorted(self._stuck)]
        if problem and problem.reason is not Reason.STUCK:
            state = ", ".join(f"{address} on {self._sysfs.driver(address) or 'no driver'}" for address in self._start)
            message = f"{problem.message} That leaves {state}. The next run tries again."
            refusals.append(Notice(problem.address, Reason.UNDO_FAILED, message))
        return MoveResult(None, refusals)

    def _drive(self, targets: _Targets) -> None:
        moving = [address for address in targets if self._sysfs.driver(address) != targets[address].driver]
        # The override first, so that no other driver can take the function while it has none.
        for address in moving:
            self._override(address, targets[address].driver or targets[address].override)
        # The GPU leaves first, being the likeliest to block. It reaches vfio first, or a host driver last.
        for address in moving:
            self._unbind(address)
        for address in moving if moving and is_vfio(targets[moving[0]].driver) else reversed(moving):
            if driver := targets[address].driver:
                self._bind(address, driver)
        for address, target in targets.items():
            self._override(address, target.override)

    def _rescue(self) -> None:
        for address in reversed(self._start):
            for targets in (self._start, self._goal):
                target, driver = targets[address], self._sysfs.driver(address)
                if address in self._stuck or driver not in (None, target.driver):
                    continue
                with contextlib.suppress(_MoveError):
                    if driver is None and target.driver:
                        if self._would_mix(address, targets):
                            continue
                        self._override(address, target.driver)
                        self._bind(address, target.driver)
                    self._override(address, target.override)
                    break

    def _would_mix(self, address: str, targets: _Targets) -> bool:
        """Whether binding one function would put audio on vfio beside a GPU on nvidia, unless that is the aim."""
        card = self._inventory.card_of(address)
        if card is None:
            return False

        def possible(other: str) -> set[str | None]:
            if other == address:
                return {targets[other].driver}
            if other in self._stuck:
                return {self._start[other].driver, self._goal[other].driver}
            return {self._sysfs.driver(other)}

        def aim(other: str) -> str | None:
            return targets[other].driver if other in targets else self._sysfs.driver(other)

        return any(
            address in (card.address, audio.address)
            and "nvidia" in possible(card.address)
            and any(map(is_vfio, possible(audio.address)))
            and not (aim(card.address) == "nvidia" and is_vfio(aim(audio.address)))
            for audio in card.functions
            if audio.kind is Kind.AUDIO
        )

    def _require_free(self, targets: _Targets) -> None:
        leaving = [address for address in targets if self._sysfs.driver(address) not in (None, targets[address].driver)]
        if leaving:
            inventory = scan(self._sysfs.host)
            for notice in checks.in_use(inventory, holders(self._sysfs.host, inventory, leaving)):
                raise _MoveError(notice.address or leaving[0], notice.reason, notice.message)

    def _override(self, address: str, override: str | None) -> None:
        if self._overrides[address] == override:
            return
        try:
            self._sysfs.set_override(address, override)
        except OSError as error:
            raise self._failed(address, "Setting its driver_override", error) from None
        self._overrides[address] = override

    def _unbind(self, address: str) -> None:
        driver = self._sysfs.driver(address)
        if driver is None:
            return
        # The last chance to see a VM that has just started: the write would ask it to unplug the device.
        for member in self._inventory.group_of(address) if is_vfio(driver) else ():
            if is_vfio(self._sysfs.driver(member.address)) and open_in_vm(self._sysfs.host, member.address):
                raise _MoveError(address, Reason.IN_USE, "A VM has just opened it. Stop that VM, or wait for it.")
        self._ask(driver, "unbind", address, expected=None)

    def _bind(self, address: str, driver: str) -> None:
        if self._sysfs.driver(address) != driver:
            self._ask(driver, "bind", address, expected=driver)

    def _ask(self, driver: str, verb: str, address: str, expected: str | None) -> None:
        action = f"Binding it to {driver}" if expected else f"Unbinding it from {driver}"
        try:
            self._sysfs.ask_driver(driver, verb, address)
        except BlockedError:
            self._stuck.add(address)
            raise _MoveError(address, Reason.STUCK, "") from None
        except OSError as error:
            raise self._failed(address, action, error) from None
        # A module that loads just now takes the function through its override, which is where it was going.
        if (found := self._sysfs.driver(address)) not in (expected, expected or self._overrides[address]) or (
            found == driver and not expected
        ):
            message = f"{action} left it on {found or 'no driver'}. Stop any other tool that binds devices here."
            raise _MoveError(address, Reason.MOVE_FAILED, message)

    def _verify_groups(self) -> None:
        usable = {group.number for group in usable_groups(self._sysfs.host, self._inventory, self._goal)}
        for address in self._goal:
            if (group := self._inventory.functions[address].group) not in usable:
                node = self._sysfs.host.path(f"dev/vfio/{group}")
                raise _MoveError(
                    address,
                    Reason.MOVE_FAILED,
                    f"IOMMU group {group} did not become usable: {node} is missing, or a member has a host driver. "
                    "Mount the host's /dev under the host root, and see `gpu-fabric doctor`.",
                )

    @staticmethod
    def _failed(address: str, action: str, error: OSError) -> _MoveError:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            fix = "Run as root, with the host's /sys writable."
        else:
            fix = "The kernel log (dmesg) has the driver's reason."
        name = errno.errorcode.get(error.errno or 0, "error")
        return _MoveError(address, Reason.MOVE_FAILED, f"{action} failed: {error.strerror} ({name}). {fix}")

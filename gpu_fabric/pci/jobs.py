"""The jobs of one run of the binder: which functions go to which drivers. Building them only reads."""

from collections.abc import Collection, Iterator
from enum import Enum, auto

from gpu_fabric.host import Host
from gpu_fabric.pci import checks, drivers, health, vfio_rules
from gpu_fabric.pci.inventory import Function, Inventory, is_vfio
from gpu_fabric.pci.journal import JournalEntry
from gpu_fabric.pci.report import Notice, Reason
from gpu_fabric.pci.selection import Selection, select


class Purpose(Enum):
    """Why a job moves its functions."""

    BIND = auto()
    RESTORE = auto()
    UNBIND = auto()
    FINISH = auto()  # an interrupted move
    UNDO = auto()


class Job:
    """Functions that move together or not at all."""

    def __init__(self, purpose: Purpose, functions: tuple[Function, ...], drivers: dict[str, str | None]) -> None:
        self.purpose, self.functions = purpose, functions
        self.drivers = drivers  # by address; a module's name until that module is loaded
        self.persistent: list[str] = []  # GPUs that the persistence daemon must let go of

    @property
    def moving(self) -> list[Function]:
        return [function for function in self.functions if function.driver != self.drivers[function.address]]

    @property
    def leaving(self) -> list[str]:
        """The functions that must be taken off a driver."""
        return [function.address for function in self.moving if function.driver]


class JobBuilder:
    """The jobs of one run as they are gathered, with the refusals that need no look at processes or modules."""

    def __init__(self, host: Host, inventory: Inventory, entries: dict[str, JournalEntry]) -> None:
        self._host, self._inventory = host, inventory
        self._entries = {address: entry for address, entry in entries.items() if address in inventory.functions}
        self._missing = [a for a, entry in entries.items() if entry.managed and a not in inventory.functions]
        self._dead: dict[str, bool] = {}  # by card, for those that were asked
        self.jobs: list[Job] = []
        self.refusals: list[Notice] = []
        self.warnings: list[Notice] = []

    def bind(self, selection: Selection) -> Collection[str]:
        """Add the jobs that put a selection on vfio, and return its addresses."""
        addresses = set(self._select(selection))
        rules = vfio_rules.Rules(self._host, self._inventory)
        for unit in checks.units(self._inventory, addresses):
            job = Job(Purpose.BIND, unit, {function.address: self._vfio_driver(function) for function in unit})
            refusals = list(checks.isolation(self._host, self._inventory, unit))
            refusals += rules.against(unit) if job.moving else ()
            for function in job.moving:
                if not function.on_vfio:
                    refusals += self._leaving_host(function, selection)
            if not refusals:
                self.warnings += checks.bind_warnings(self._host, self._inventory, unit)
            entries = [self._entries.get(function.address) for function in unit]
            already_bound = not job.moving and all(entry and entry.managed and not entry.transit for entry in entries)
            self._add(None if already_bound else job, unit, refusals)
        return addresses

    def unbind(self, selection: Selection) -> None:
        chosen = {
            function.address
            for function in map(self._inventory.functions.__getitem__, self._select(selection))
            if self._is_named(function, selection)
        }
        for unit in checks.units(self._inventory, chosen):
            job = Job(Purpose.UNBIND, unit, dict.fromkeys((function.address for function in unit), None))
            on_host = [function for function in job.moving if not function.on_vfio]
            refusals = [notice for function in on_host for notice in self._leaving_host(function, selection)]
            self._add(job if job.moving else None, unit, refusals)

    def restore(self, selection: Selection, to_host: bool) -> None:
        selected = set(self._select(selection))
        self.warn_of_missing(selection)
        if not selection.ids and not selection.addresses:
            selected.update(address for address, entry in self._entries.items() if entry.managed)
        # Whatever was bound along with a card, for its group's sake, goes back with it.
        selected.update(
            other.address
            for other in checks.outsiders(self._inventory, [self._inventory.functions[a] for a in selected])
            if other.address in self._entries and not self._inventory.card_of(other.address)
        )
        targets: dict[str, str | None] = {}
        for address in filter(selected.__contains__, self._inventory.functions):
            function, entry = self._inventory.functions[address], self._entries.get(address)
            began_on_vfio = entry and function.is_primary and is_vfio(entry.original.driver)
            if entry and not (began_on_vfio and to_host):
                targets[address] = self._original_driver(function, entry)
                if began_on_vfio:
                    message = "It was on vfio before gpu-fabric first saw it, so it stays. --to-host overrules that."
                    self.warnings.append(Notice(address, Reason.BEGAN_ON_VFIO, message))
            elif function.is_primary and (function.on_vfio or function.driver is None):
                driver = drivers.loaded_host_driver(self._host, function) or drivers.host_drivers(function)[0]
                # A driverless GPU on a host that has no driver for it is where it belongs.
                if function.driver or drivers.loaded_name(self._host, driver) or self._is_installed(driver):
                    targets[address] = driver
        self._give_back(self._without_dead(targets))

    def lend(self, selection: Selection) -> None:
        functions = map(self._inventory.functions.__getitem__, self._select(selection))
        self._give_back({function.address: "nvidia" for function in functions if function.is_primary})

    def release(self, keep: Collection[str]) -> None:
        """Add the jobs that give back every managed function except `keep`. Loads no host driver."""
        targets: dict[str, str | None] = {}
        for address, entry in self._entries.items():
            if address in keep or not (entry.managed or entry.transit):
                continue
            function = self._inventory.functions[address]
            targets[address] = driver = self._original_driver(function, entry)
            if driver and not is_vfio(driver) and not drivers.loaded_name(self._host, driver):
                # Unloading that driver would have left it so, and NVIDIA's loads only if it finds a free GPU.
                targets[address] = drivers.loaded_host_driver(self._host, function)
                instead = f"goes to {targets[address]}" if targets[address] else "is left free for the next driver"
                message = f"Its former driver, {driver}, is no longer loaded, so it {instead}."
                self.warnings.append(Notice(address, Reason.HOST_DRIVER_MISSING, message))
        self._give_back(self._without_dead(targets))

    def warn_of_missing(self, selection: Selection | None) -> None:
        """A card of ours that has left the bus needs no giving back, so that it is gone is no refusal."""
        named = selection.addresses if selection else ()
        slots = {address.rpartition(".")[0] for address in named}
        missing = [address for address in sorted(self._missing) if not named or address.rpartition(".")[0] in slots]
        if missing:
            excused = {(None, Reason.NO_MATCH), *((address, Reason.NO_SUCH_DEVICE) for address in missing)}
            self.refusals = [notice for notice in self.refusals if (notice.address, notice.reason) not in excused]
        first_of_slot = {address.rpartition(".")[0]: address for address in reversed(missing)}
        self.warnings += map(health.missing, first_of_slot.values())

    def recoveries(self, covered: Collection[str]) -> Iterator[list[Job]]:
        """For each interrupted move outside `covered`, the ways to end it, best first."""
        transits = {a: entry.transit for a, entry in self._entries.items() if entry.transit and a not in covered}
        for unit in checks.units(self._inventory, [address for address in transits if not self._is_dead(address)]):
            finish = Job(Purpose.FINISH, unit, {f.address: transits[f.address].goal.driver for f in unit})
            undo = Job(Purpose.UNDO, unit, {f.address: transits[f.address].start.driver for f in unit})
            if any(function.stuck for function in unit):
                yield [undo]
            else:
                yield [undo, finish] if finish.moving else [finish]

    def _give_back(self, targets: dict[str, str | None]) -> None:
        for unit in checks.units(self._inventory, targets):
            job = Job(Purpose.RESTORE, unit, {function.address: targets[function.address] for function in unit})
            refusals = []
            if any(function.on_vfio and not is_vfio(targets[function.address]) for function in unit):
                recorded = unit[0].address in self._entries
                cards = {self._inventory.card_of(function.address) for function in unit}
                refusals = [
                    checks.split_group(unit[0].address, other)
                    for other in checks.outsiders(self._inventory, unit)
                    if other.is_primary
                    and other.on_vfio
                    and not self._is_dead(other.address)
                    and self._inventory.card_of(other.address) not in cards
                    and (not recorded or (other.address in self._entries and self._entries[other.address].managed))
                ]
            self._add(job, unit, refusals)

    def _add(self, job: Job | None, unit: tuple[Function, ...], refusals: list[Notice]) -> None:
        near = (*unit, *checks.outsiders(self._inventory, unit))
        refusals = [checks.stuck(function.address) for function in near if function.stuck] or refusals
        leads = [self._lead(function.address) for function in (job.moving if job else ())]
        refusals = [health.unreachable(address) for address in dict.fromkeys(filter(self._is_dead, leads))] or refusals
        self.refusals += refusals
        if job and not refusals:
            self.jobs.append(job)

    def _without_dead(self, targets: dict[str, str | None]) -> dict[str, str | None]:
        """Leave a card that does not answer where it is, and in the journal. A host driver could hang on it."""
        functions = self._inventory.functions
        moving = {self._lead(a) for a, driver in targets.items() if functions[a].driver != driver or functions[a].stuck}
        dead = set(filter(self._is_dead, moving))
        self.warnings = [notice for notice in self.warnings if self._lead(notice.address or "") not in dead]
        for address in dead:
            notice = health.unreachable(address)
            message = f"{notice.message} It is left on {functions[address].driver or 'no driver'}."
            self.warnings.append(notice._replace(message=message))
        return {address: driver for address, driver in targets.items() if self._lead(address) not in dead}

    def _is_dead(self, address: str) -> bool:
        lead = self._lead(address)
        if lead not in self._dead:
            self._dead[lead] = health.stays_unreachable(self._host, lead)
        return self._dead[lead]

    def _lead(self, address: str) -> str:
        card = self._inventory.card_of(address)
        return card.address if card else address

    def _select(self, selection: Selection) -> tuple[str, ...]:
        selected = select(self._inventory, selection)
        self.refusals += selected.refusals
        return selected.addresses

    def _is_named(self, function: Function, selection: Selection) -> bool:
        def names(other: Function) -> bool:
            return other.address in selection.addresses or other.id in selection.ids

        card = self._inventory.card_of(function.address)
        return names(function) or (function.is_primary and card is not None and not any(map(names, card.functions)))

    def _leaving_host(self, function: Function, selection: Selection) -> Iterator[Notice]:
        return checks.leaving_host(self._host, function, allow_boot_display=selection.allow_boot_display)

    def _vfio_driver(self, function: Function) -> str | None:
        module = drivers.vfio_module(self._host, function)
        if function.on_vfio and module == drivers.VFIO_PCI:
            return function.driver  # perhaps a built-in variant, which modules.alias does not list
        return drivers.loaded_name(self._host, module) or module

    def _is_installed(self, driver: str) -> bool:
        return drivers.why_not_loadable(self._host, driver) is None

    def _original_driver(self, function: Function, entry: JournalEntry) -> str | None:
        return drivers.loaded_host_driver(self._host, function) if entry.awaits_driver else entry.original.driver

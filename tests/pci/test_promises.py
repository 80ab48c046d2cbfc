"""Random machines, with a fault at every write in turn: no VM is disturbed, and no function loses its driver."""

import contextlib
import errno
import random
import shutil
import threading
from collections import Counter

import pytest

from gpu_fabric.lab.hardware import Device, Machine, SimulatedHost
from gpu_fabric.pci import Binder, Selection, is_vfio, scan, usable_groups
from tests.pci.rigs import DEVICES, DRIVERS, Killed, intercept

CARDS = [
    ["2330/030200"],
    ["2342/030200"],
    ["22a3/068000"],
    ["2203/030000", "1aef/040300"],
    ["2204/030000", "1aee/040300"],
    ["1e04/030000", "10f7/040300", "1ad6/0c0330", "1ad7/0c8000"],
]
FAULTS = ["kill before", "kill after", "error", "error, then kill", "two errors", "late holder"]


class World:
    """A random machine just before a random command. The same seed always gives the same one."""

    def __init__(self, root, seed):
        shutil.rmtree(root, ignore_errors=True)
        self.random = chance = random.Random(seed)
        devices, group = [], 0
        for bus in range(1, chance.randint(2, 4)):
            group += bus == 1 or chance.random() < 0.75
            for number, label in enumerate(chance.choice(CARDS)):
                devices.append(Device(f"0000:{bus:02x}:00.{number}", f"10de:{label[:4]}", label[5:], group))
            if chance.random() < 0.3:
                devices.append(Device(f"0000:00:{bus:02x}.0", "8086:1901", "060400", group))
            if chance.random() < 0.1:
                devices.append(Device(f"0000:1{bus}:00.0", "10ec:8125", "020000", group))
        ours = [device for device in devices if device.id.startswith("10de")]
        pinned = [d.id for d in ours if d.class_code in ("040300", "030200") and chance.random() < 0.2]
        self.host = host = SimulatedHost.create(
            root, Machine("random", tuple(devices)), nvidia_driver=chance.random() < 0.85, vfio_ids=pinned
        )
        for address, driver in host.drivers().items():
            if driver and chance.random() < 0.15:
                host.write(f"{DEVICES}/{address}/driver_override", driver)
            elif driver and chance.random() < 0.05:
                host.write(f"{DRIVERS}/{driver}/unbind", address)
        self.cards = scan(host).cards
        self.original = self.state()
        self.state_dir = root / "state"
        self.binder = Binder(host, self.state_dir)

        everything, some = self.selection(1), self.selection(0.7)
        verb = chance.choice(["bind", "bind", "restore", "restore", "converge", "unbind"])
        if verb != "bind" and (verb != "unbind" or chance.random() < 0.5):
            self.binder.bind(everything if verb == "restore" else self.selection(0.6))
        self.unbinds = set(some.addresses) if verb == "unbind" else set()
        # A GPU that the journal does not know is sent to its host driver, whatever it had at first.
        # A second restore does that for one which the first left driverless, as it had been.
        known = {address for address in self.binder.held() if self.original[address][0]}
        self.unknown = set(some.addresses) - known if verb == "restore" else set()
        self.command = lambda binder: getattr(binder, verb)(some)
        self.holds, self.vms = [], {}
        for card in self.cards:
            if chance.random() < 0.15:
                self.hold(card.address)
        self.before = self.state()

    def selection(self, share):
        chosen = [card.address for card in self.cards if self.random.random() < share]
        return Selection(addresses=chosen or [self.cards[0].address])

    def hold(self, address):
        with contextlib.suppress(OSError):
            self.holds.append(self.host.hold([address]))
            if is_vfio(driver := self.host.drivers()[address]):
                self.vms[address] = driver

    def state(self):
        return {
            address: (driver, self.host.path(f"{DEVICES}/{address}/driver_override").read_text())
            for address, driver in self.host.drivers().items()
        }

    def mixed(self, drivers):
        return {
            card.address
            for card in self.cards
            if drivers[card.address] == "nvidia" and any(is_vfio(drivers[a]) for a in card.addresses[1:2])
        }

    def run(self, command, fault=None, at=None):
        """Run a command, checking after every write. Returns the writes, each as (path, text, occurrence)."""
        lock, seen, writes, dead = threading.Lock(), Counter(), [], []
        may_mix = self.mixed({a: "nvidia" if a in self.unknown else driver for a, (driver, _) in self.original.items()})
        second_at = []

        def hook(path, text, write):
            with lock:
                if dead:
                    raise Killed
                seen[path, text] += 1
                writes.append((path, text, seen[path, text]))
                here, again = writes[-1] == at, [len(writes)] == second_at
                if here and fault in ("error, then kill", "two errors"):
                    second_at.append(len(writes) + self.random.randint(1, 6))
                if (here and fault == "kill before") or (again and fault == "error, then kill"):
                    dead.append(True)
                    raise Killed
                if (here and "error" in fault) or again:
                    raise OSError(errno.EIO, "injected")
                # A VM that starts between the last look and the write itself is beyond any binder; contract.py has it.
                if here and fault == "late holder" and not path.endswith("pci/unbind"):
                    address = text if path.startswith(DRIVERS) else path.split("/")[-2]
                    self.hold(next(card.address for card in self.cards if address in card.addresses))
                write()
                assert self.mixed(self.host.drivers()) <= may_mix
                if here and fault == "kill after":
                    dead.append(True)
                    raise Killed

        with contextlib.suppress(Killed):
            self.report = command(Binder(intercept(self.host, hook), self.state_dir))
        self.check_vms()
        return writes

    def check_vms(self):
        assert self.host.unplug_requests() == []
        assert {address: self.host.drivers()[address] for address in self.vms} == self.vms
        assert len(usable_groups(self.host, scan(self.host), self.vms)) == len(self.vms)

    def lost_drivers(self):
        stuck = {address for address, function in self.binder.scan().functions.items() if function.stuck}
        had = {address for address in self.before if self.before[address][0] and self.original[address][0]}
        return {address for address, driver in self.host.drivers().items() if not driver} & had - self.unbinds - stuck


def survive(root, seed, fault, at, goal):
    world = World(root, seed)
    world.run(world.command, fault, at)
    if fault in ("error", "late holder"):
        assert not world.lost_drivers()
    if fault == "error":
        assert world.report.failures
        now = world.state()
        for card in world.cards:
            assert any(all(now[a] == end[a] for a in card.addresses) for end in (world.before, goal))

    # Whatever the next run is about, it leaves nothing half done.
    nothing = Selection(addresses=["0000:ff:00.0"])
    world.run(world.random.choice([world.command, lambda binder: binder.bind(nothing), lambda b: b.converge(None)]))
    assert not world.lost_drivers()

    for hold in world.holds:
        hold.release()
    world.vms.clear()
    world.run(lambda binder: binder.converge(None))
    assert world.report.ok, world.report
    for address, found in world.state().items():
        adopted = address in world.unknown and found[0] in ("nvidia", "nvidia-nvswitch")
        assert found == world.original[address] or adopted
    assert world.binder.held() == []


def check_seed(root, seed):
    clean = World(root, seed)
    writes = clean.run(clean.command)
    goal = clean.state()
    assert not clean.lost_drivers()
    for at in writes:
        for fault in FAULTS:
            try:
                survive(root, seed, fault, at, goal)
            except BaseException as error:
                error.add_note(f"seed {seed}: {fault} at {at}")
                raise
    return len(writes)


def check_seeds(root, seeds):
    assert sum(check_seed(root / str(seed), seed) for seed in seeds) >= 3 * len(seeds)


def test_a_few_machines(memory_path):
    check_seeds(memory_path, range(2))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(2, 42, 10))
def test_many_machines(memory_path, first):
    check_seeds(memory_path, range(first, first + 10))

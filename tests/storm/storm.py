"""One storm: faults in bursts, then calm, a full offer, and a destroy."""

import collections
import contextlib
from dataclasses import dataclass, field

from gpu_fabric.kube import kinds
from gpu_fabric.lab.hardware.nvidia import fabric_manager
from gpu_fabric.spec import names
from gpu_fabric.spec.resources import NVIDIA_GPU
from tests.storm.cluster import claims
from tests.storm.faults import FAULTS, GPU_FAULTS
from tests.storm.node.kubelet import POOL_LABEL
from tests.storm.tenants import StartError
from tests.storm.truth import Truth
from tests.storm.witness import BrokenPromiseError, Witness
from tests.storm.world import running_world

FAULTS_PER_STORM = 100

_BURST = (3, 24)
_MEAN_GAP_SECONDS = 1.5
_CALM_SECONDS = (10, 120)
# A third of the faults outlast every time limit.
_DURATIONS = ((0, 5), (5, 60), (100, 130))
_START_SECONDS = 60
_NOTICE_SECONDS = 30  # for the last fault to show, or the offer might only seem full
_RELEASE_SECONDS = 10  # a held GPU counts as offered until the agent has seen its VM end
_CONVERGENCE_SECONDS = 1800  # a GPU that has failed again and again is held back for long
_DESTROY_SECONDS = 120
_SHOWN_STEPS = 60


@dataclass
class Result:
    """What storms came to. `longest` and `timed` are the witness's."""

    faults: collections.Counter = field(default_factory=collections.Counter)
    vms: collections.Counter = field(default_factory=collections.Counter)
    timed: collections.Counter = field(default_factory=collections.Counter)
    longest: collections.Counter = field(default_factory=collections.Counter)
    seconds: float = 0

    def add(self, other):
        self.faults += other.faults
        self.vms += other.vms
        self.timed += other.timed
        self.longest |= other.longest
        self.seconds += other.seconds


class Storm:
    def __init__(self, world):
        self.world, self.witness = world, Witness(world)
        self.thrown = collections.Counter()
        self._scheduler, self._active = world.scheduler, set()

    def start(self):
        self._await("the first convergence", self._shortfall, _START_SECONDS)

    def rage(self, count, choice):
        """Throw `count` faults, and return once each has been mended."""
        chance = self._scheduler.random
        self.witness.only_gpus_fail = set(choice) <= set(GPU_FAULTS)
        for tenants in (*self.world.tenants.values(), *self.world.containers.values()):
            tenants.arriving = True
        while self.thrown.total() < count:
            for _ in range(chance.randint(*_BURST)):
                (name,) = chance.choices(list(choice), [FAULTS[each].weight for each in choice])
                self._scheduler.spawn(lambda name=name: self._throw(name))
                self._scheduler.sleep(chance.expovariate(1 / _MEAN_GAP_SECONDS))
            self._scheduler.sleep(chance.uniform(*_CALM_SECONDS))
        while self._active:
            self._scheduler.sleep(1)
        self.witness.only_gpus_fail = False

    def calm(self):
        """Every node must come back to its full offer, with no help but the administrator's declarations."""
        world = self.world
        world.note("CALM")
        world.declared("hgx")["paused"] = False
        world.stack.again()
        for tenants in (*world.tenants.values(), *world.containers.values()):
            tenants.arriving = False
        for machine in world.machines:
            for plugin in machine.kubelet.containers("device-plugin"):
                plugin.terminate()  # NVIDIA's finds a mended GPU only as it starts
            # A restore of etcd may have brought back what was mended.
            if node := world.server.find(kinds.NODE, machine.name):
                notes = [key for key in node["metadata"].get("annotations", ()) if f".v1.{names.GROUP}/" in key]
                metadata = {"labels": {POOL_LABEL: machine.pool}, "annotations": dict.fromkeys(notes)}
                world.server.patch(kinds.NODE, machine.name, {"metadata": metadata})
        self._scheduler.sleep(_NOTICE_SECONDS)
        for machine in world.machines:
            for vm in list(machine.vms):
                machine.end_vm(vm)
        self._scheduler.sleep(_RELEASE_SECONDS)
        self._await("convergence", self._shortfall, _CONVERGENCE_SECONDS)
        for machine in world.machines:
            try:
                sides = filter(None, (world.tenants[machine], world.containers.get(machine)))
                started = [side.start(max(side.limits())) for side in sides if side.limits()]
            except StartError as error:
                raise BrokenPromiseError("convergence", f"no VM can have all of {machine.name}: {error}") from None
            self.witness.look(machine)
            for vm in started:
                machine.end_vm(vm)

    def destroy(self):
        self.world.note("DESTROY")
        self.world.stack.destroying = True
        self.world.stack.again()
        self._await("a clean destroy", self._leftover, _DESTROY_SECONDS)

    def _throw(self, name):
        world, fault, chance = self.world, FAULTS[name], self._scheduler.random
        machine = world.board if fault.scope == "board" or chance.random() < 0.6 else chance.choice(world.machines[1:])
        gpu = chance.choice(machine.gpus)
        arguments = {"gpu": (machine, gpu), "cluster": (world,)}.get(fault.scope, (machine,))
        claim = arguments if fault.scope == "gpu" else (name, *arguments)
        if claim in self._active or not (world.server.up and (machine.powered or fault.scope == "cluster")):
            return
        self._active.add(claim)
        title = " ".join([name, *{"gpu": [machine.name, gpu], "cluster": []}.get(fault.scope, [machine.name])])
        world.note(f"FAULT {title}")
        for each in world.machines if fault.scope == "cluster" else [machine]:
            each.faults_thrown += 1
        lasting = chance.uniform(*chance.choice(_DURATIONS))
        for detail in fault.throw(*arguments):
            self.thrown[name] += 1
            if detail:
                world.note(f"      {title}: {detail}")
            self._scheduler.sleep(lasting)
            world.note(f"MEND {title}")
        self._active.remove(claim)

    def _await(self, promise, find_flaw, seconds):
        if not self._scheduler.wait_for(lambda: not any(find_flaw()), seconds, every=2):
            raise BrokenPromiseError(promise, f"after {seconds} s, {'; '.join(find_flaw())}")

    def _shortfall(self):
        server = self.world.server
        if not self.world.stack.done:
            yield f"`pulumi up` waits for {self.world.stack.awaited}"
        for pool in server.all(kinds.GPU_POOL):
            status = pool.get("status", {})
            if (status.get("phase"), status.get("observedGeneration")) != ("Ready", pool["metadata"]["generation"]):
                yield f"pool {pool['metadata']['name']} has the status {status | {'declaration': ...}}"
        for machine in self.world.machines:
            truth, tenants = Truth(machine), self.world.tenants[machine]
            offer = {
                name: len(truth.healthy.get(name, ())) for limits in tenants.limits().values() for name in [*limits][:1]
            }
            warnings = (server.find(kinds.GPU_NODE, machine.name) or {}).get("status", {}).get("warnings", [])
            share = self.world.declared(machine.pool).get("containerGpus", 0)
            # A share of one GPU leaves no pair to its mate, and so on.
            counts = {(len(machine.gpus) - share) // size * size for size in tenants.limits()}
            if set(offer.values()) != counts or not all(map(tenants.fits, tenants.limits())):
                yield f"{machine.name} offers {offer}, and warns {warnings}"
            if self.world.is_split and len(truth.healthy.get(NVIDIA_GPU, ())) != share:
                yield f"{machine.name} offers containers {truth.healthy.get(NVIDIA_GPU)}, and warns {warnings}"
            if share and not self.world.containers[machine].fits(1):
                yield f"no container fits on {machine.name}"
            routed = [each for each in truth.routed if set(machine.partitions[each]) != truth.for_containers]
            if share and machine.partitions and routed == truth.routed:
                yield f"the containers' partition of {machine.name} is not routed"
            for partition in routed:
                if not any(each.startswith(f"PartitionUnclaimed: partition {partition} ") for each in warnings):
                    yield f"{machine.name} still routes partition {partition}, and does not say so"

    def _leftover(self):
        if not self.world.stack.done:
            yield f"`pulumi destroy` waits for {self.world.stack.awaited}"
        for machine in self.world.machines:
            truth, host = Truth(machine), machine.host
            for address, driver in machine.first_drivers.items():
                override = host.read(f"sys/bus/pci/devices/{address}/driver_override")
                if (truth.drivers[address], override) != (driver, "(null)"):
                    yield f"{address} of {machine.name} is on {truth.drivers[address]}, override {override}"
            if truth.routed or machine.nvidia.mode() or "\nFABRIC_MODE=1" in (host.read(fabric_manager.CONFIG) or ""):
                yield f"Fabric Manager of {machine.name} is not as it was"
            metadata, counts = truth.node["metadata"], truth.node["status"]["allocatable"]
            left = [key for key in metadata["labels"] if names.GROUP in key]
            left += [key for key, count in counts.items() if count != "0" and "/" in key]
            left += claims.listed(self.world.server, machine.name)
            if left := [*left, *truth.node["spec"].get("taints", ())]:
                yield f"the Node {machine.name} still has {left}"


@contextlib.contextmanager
def started_storm(seed, shown_steps=_SHOWN_STEPS, setup="plugin"):
    """A converged world under the witness's eyes. A failure gets a note of the last steps."""
    with running_world(seed, setup) as world:
        try:
            storm = Storm(world)
            storm.start()
            yield storm
        except Exception as error:
            steps = list(world.steps)[-shown_steps:]
            error.add_note(
                "\n".join(
                    [f"Seed {seed}, {world.model}, driver source {world.driver_source}:", *steps, *world.reports()]
                )
            )
            raise


def run_storm(seed, only=(), shown_steps=_SHOWN_STEPS, setup="plugin"):
    """Every fifth storm keeps to faults of GPUs and updates of the image."""
    with started_storm(seed, shown_steps, setup) as storm:
        storm.rage(FAULTS_PER_STORM, only or (GPU_FAULTS if seed % 5 == 4 else FAULTS))
        storm.calm()
        storm.destroy()
        world, witness = storm.world, storm.witness
        vms = sum(
            (tenants.counts for tenants in world.tenants.values()), collections.Counter(unknowable=witness.unknowable)
        )
        vms["containers"] = sum(each.counts["started"] for each in world.containers.values())
        return Result(storm.thrown, vms, witness.timed, collections.Counter(witness.longest), world.scheduler.now)

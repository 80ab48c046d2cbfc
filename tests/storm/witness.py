"""Checks our promises against the simulators' truth: at every change of a node, and every second."""

import collections
import re

from gpu_fabric.kube import kinds
from gpu_fabric.spec import names
from tests.storm.cluster.admission import User, may
from tests.storm.truth import BY_CLAIM, Truth

# The time that each may take, in seconds.
_READY = 60
_BAD_GPU = 90
_CORDON = 60
_LOST_NVLINK = 60
_RIVAL = 30
_RESTORED_SLICE = 10
_ROLLOUT = 120
_DRIVERLESS = 30
_LONGEST_HOLD_DOWN = 1500  # after which a GPU that was bad must be back

_OUR_KINDS = (kinds.GPU_POOL, kinds.FABRIC_MANAGER_POLICY, kinds.DRA_DRIVER, kinds.GPU_NODE)
# These pass by themselves, or show only when the GPU is used. So the GPU must leave the offer, and may come back.
_EVENTS = ("fatal error", "failed activation")
_ALWAYS_READ = ("all ones", "off the bus", "narrowed link")
_READ_WHILE_SERVING = ("refused", "no partition")


class BrokenPromiseError(AssertionError):
    def __init__(self, promise, detail):
        super().__init__(f"{promise}: {detail}")
        self.promise = promise


class Witness:
    """`longest` is the longest time for which each promise with a time limit was pending, and `timed` how often.

    While `only_gpus_fail`, no node may count as failed, and every update must reach every node.
    """

    def __init__(self, world):
        self._world, self._server, self._scheduler = world, world.server, world.scheduler
        self._truth = {machine: Truth(machine) for machine in world.machines}
        self._since, self._pending, self._routed_at = {}, {}, {}
        self._unreported = set()  # the VMs whose lost NVLink no report has named yet
        self._withdrawn, self.only_gpus_fail = set(), False
        self.unknowable = 0  # cuts that no client of Fabric Manager could have seen
        self.longest, self.timed = collections.defaultdict(float), collections.Counter()
        world.on_change = self._look_in_passing
        world.scheduler.spawn(self._watch)

    def look(self, machine):
        """The promises that hold at every moment."""
        before = self._truth[machine]
        truth = self._truth[machine] = Truth(machine, before)
        machine.unbound = [address for address in machine.unbound if truth.drivers[address] is None]
        if self._world.errors:
            raise BrokenPromiseError("no internal error", self._world.errors[0])
        # A restore of etcd brings back an old slice, which can list GPUs that have since gone to containers.
        old_slice = self._scheduler.now - self._world.restored_at < _RESTORED_SLICE
        publishers = [each for each in truth.publishers() if not (old_slice and each == BY_CLAIM)]
        if len(publishers) > 1:
            raise BrokenPromiseError("one publisher", f"{machine.name} has {' and '.join(publishers)}")
        if truth.unplug_requests:
            raise BrokenPromiseError("no VM disturbed", f"a VM was asked to give up {truth.unplug_requests}")
        for gpu, pods in (machine.kubelet.devices.holders() if machine.powered else {}).items():
            if len(pods) > 1:
                raise BrokenPromiseError("one holder", f"{gpu} of {machine.name} is granted to {' and '.join(pods)}")
        for vm in machine.vms:
            self._check_vm(vm, truth, cut=vm.partition in truth.cuts[len(before.cuts) :])
        for partition in {*truth.routed}.difference(before.routed).union(truth.cuts[len(before.cuts) :]):
            self._routed_at[machine, partition] = self._scheduler.now
        return truth

    def _look_in_passing(self, machine):
        """From a thread of the agent, which would report an exception as its own."""
        try:
            self.look(machine)
        except Exception as error:
            self._scheduler.fail(error)

    def _check_vm(self, vm, truth, *, cut):
        machine = truth.machine
        for address, driver in vm.drivers.items():
            if truth.drivers[address] != driver:
                raise BrokenPromiseError("no VM disturbed", f"{address} has left {driver} under {vm.name}")
        if machine.partitions and not vm.cut and (cut or vm.partition not in truth.routed):
            exposures = [machine.exposed[gpu] for gpu in machine.partitions[vm.partition] if gpu in machine.exposed]
            # A container joins a partition that is active already, and may have been damaged before.
            since = (
                min(vm.asked_at, self._routed_at.get((machine, vm.partition), 0)) if vm.is_container else vm.asked_at
            )
            if not (excuses := [why for at, why in exposures if at >= since]):
                raise BrokenPromiseError("no VM disturbed", f"{vm.name} has no NVLink, and no fault explains it")
            vm.cut = True
            self._unreported.add(vm)
            self._world.note(f"{machine.name}: {vm.name} has lost NVLink ({excuses[0]})")

    def _watch(self):
        while True:
            self._scheduler.sleep(1)
            self._pending = {}
            truths = [self.look(machine) for machine in self._world.machines]
            for truth in truths:
                self._check_offer(truth)
                if report := self._living_report(truth):
                    self._check_report(truth, report)
            for pool in self._server.all(kinds.GPU_POOL) if self._controller_can_act() else ():
                self._check_ready(pool, [truth for truth in truths if truth.machine.pool == pool["metadata"]["name"]])
                if self.only_gpus_fail:
                    self._check_updates(pool)
            self._since = self._pending

    def _allow(self, promise, seconds, detail, *, key=None, excused=False):
        """Note that something is wrong now. Whether it has been so, without a break, for longer than it may."""
        now, key = self._scheduler.now, (promise, detail if key is None else key)
        since = self._pending[key] = self._since.get(key, now)
        self.timed[promise] += since == now
        if now - since <= seconds:
            self.longest[promise] = max(self.longest[promise], now - since)
        elif not excused:
            raise BrokenPromiseError(promise, f"for over {seconds} s, {detail}")
        return now - since > seconds

    def _controller_can_act(self):
        definitions = map(self._server.definition_of, _OUR_KINDS)
        return self._server.up and self._world.deployment.leading and all(definitions)

    def _living_report(self, truth):
        """The node's status, if its agent runs and can write it."""
        machine, server = truth.machine, self._server
        gpu_node = server.find(kinds.GPU_NODE, machine.name)
        reaches = server.up and machine.connected and may(server, User(names.AGENT), "watch", kinds.GPU_NODE)
        return gpu_node.get("status", {"": ""}) if gpu_node and reaches and truth.agent_runs else None

    def _bad_gpus(self, truth):
        """A narrowed link counts only under a VM: an idle GPU narrows its own to save power."""
        return {gpu: kind for gpu, kind in truth.machine.broken.items() if kind != "narrowed link" or gpu in truth.held}

    def _check_offer(self, truth):
        machine = truth.machine
        if machine.rival and truth.offer and machine.rival.resource in truth.healthy:
            self._allow("one publisher", _RIVAL, f"{machine.name} offers its GPUs beside a rival")
        self._withdrawn -= {(machine, gpu) for gpu in machine.gpus if gpu not in machine.broken}
        for gpu, kind in self._bad_gpus(truth).items():
            if gpu in truth.held:
                continue
            if not truth.offers(gpu):
                self._withdrawn.add((machine, gpu))
            elif not (kind in _EVENTS and (machine, gpu) in self._withdrawn):
                self._allow("a bad GPU is off offer", _BAD_GPU, f"{machine.name} offers {gpu} ({kind})")

    def _check_report(self, truth, report):
        """What only an agent that runs, and reaches the API server, can do."""
        machine = truth.machine
        devices = {each["address"]: each for each in report.get("devices", ())}
        share = set(report.get("containers", {}).get("gpus", ()))
        for gpu, kind in self._bad_gpus(truth).items():
            shows = kind in _ALWAYS_READ or (kind in _READ_WHILE_SERVING and truth.offer and gpu not in share)
            if shows and devices.get(gpu, {}).get("state") != "faulty":
                self._allow("a bad GPU is named", _BAD_GPU, f"{gpu} of {machine.name} ({kind}) does not read faulty")
        for gpu in truth.cordoned if self._controller_can_act() else ():
            if truth.offers(gpu):
                self._allow("a cordoned GPU is off offer", _CORDON, f"{machine.name} offers {gpu}")
        for gpu, vm in truth.held.items():
            if gpu in machine.broken.keys() - share and truth.offer and devices.get(gpu, {}).get("holder") != vm.name:
                self._allow("a bad GPU is named", _BAD_GPU, f"{gpu} of {machine.name} lacks its holder {vm.name}")
        self._check_lost_links(truth, report)
        self._check_drivers(truth)
        if truth.offer and self._controller_can_act() and machine.world.is_split:
            for gpu in truth.for_containers & truth.lost_by_vms - machine.broken.keys():
                self._allow("one publisher", _BAD_GPU, f"NVIDIA's plugin has {gpu}, which is the VMs'")
        if report.get("phase") == "Ready" and truth.offer and self._controller_can_act():
            for gpu in sorted(
                {*machine.gpus} - {*truth.held, *truth.cordoned}.union(truth.for_containers, *truth.offer.values())
            ):
                troubled = max(machine.troubled[each] for each in (share if gpu in share else [gpu]))
                if self._scheduler.now - troubled > _LONGEST_HOLD_DOWN:
                    self._allow("a sound GPU is on offer", _BAD_GPU, f"{machine.name} is Ready without {gpu}")

    def _check_lost_links(self, truth, report):
        """A VM whose GPUs have all left the bus has no links, and is named as their holder."""
        for vm in [vm for vm in truth.machine.vms if vm in self._unreported and vm.drivers]:
            named = "the containers' share" if vm.is_container else vm.name
            if any(re.match(rf"NvLinkLost: .*{named}\b", warning) for warning in report.get("warnings", ())):
                self._unreported.remove(vm)
            elif vm.partition not in truth.routed and vm.partition in truth.machine.listed_as_active():
                # It restarted before anyone had asked, and took our word for what was active. Nothing shows the cut.
                self._unreported.remove(vm)
                self.unknowable += 1
            elif truth.fabric_answers:
                self._allow("lost NVLink is reported", _LOST_NVLINK, f"no warning names {vm.name}")

    def _check_drivers(self, truth):
        """A move leaves a function without a driver for a moment, and a killed agent until its successor runs."""
        machine = truth.machine
        for address in machine.unbound:
            has_one_to_go_to = machine.first_drivers[address] or machine.host.is_loaded("nvidia")
            if has_one_to_go_to and machine.host.answers(address) and not machine.disk_full:
                self._allow("no driverless function", _DRIVERLESS, f"{address} of {machine.name} has no driver")

    def _check_ready(self, pool, truths):
        """A pool gives only a count, so it may count no more nodes than could start a VM."""
        obstacles = {truth.machine: self._obstacles(truth) for truth in truths}
        ready = pool.get("status", {}).get("nodes", {}).get("ready", 0)
        if ready <= sum(not found for found in obstacles.values()):
            return
        late = {
            machine.name: obstacle
            for machine, found in obstacles.items()
            for obstacle, seconds, key in found
            if self._allow("Ready only if a VM could start", seconds, "", key=(machine, key), excused=True)
        }
        if ready > len(truths) - len(late):
            raise BrokenPromiseError(
                "Ready only if a VM could start", f"{ready} nodes have read ready too long: {late}"
            )

    def _check_updates(self, pool):
        if pool["status"]["nodes"]["failed"]:
            raise BrokenPromiseError("a bad GPU fails no update", str(pool["status"]["errors"]))
        image = self._world.stack.declaration["image"]
        for pod in self._server.all(kinds.POD):
            is_agent = pod["metadata"].get("labels", {}).get(names.COMPONENT_LABEL) == "agent"
            if is_agent and pod["spec"]["containers"][0]["image"] != image:
                self._allow("a bad GPU fails no update", _ROLLOUT, f"{pod['metadata']['name']} lacks {image}")

    def _obstacles(self, truth):
        """Each with its time limit and what tells it from the next. Real starts show what no reading does."""
        machine = truth.machine
        if found := truth.obstacles():
            return [(obstacle, _READY, obstacle) for obstacle in found]
        failure = self._world.tenants[machine].failure
        if failure is None or (machine.broken and not truth.offer):  # NVIDIA's plugin looks after its own GPUs
            return []
        return [(f"no VM starts: {failure}", _BAD_GPU if machine.broken else _READY, machine.faults_thrown)]

"""The faults. Each is a generator: it breaks something, yields what it broke, and mends it when it is resumed.

One that returns before it yields had nothing to break. `machine` is a node that has power.
"""

import contextlib
import math
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from gpu_fabric.api import cordons
from gpu_fabric.host import HostError
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.spec import names
from tests.storm.cluster.api_server import DEFINITION
from tests.storm.cluster.stack import key_of
from tests.storm.node.containers import RivalPlugin
from tests.storm.node.kubelet import POOL_LABEL
from tests.storm.runtime import disk
from tests.storm.truth import Truth


class Fault(NamedTuple):
    throw: Callable
    weight: float
    scope: str  # what it is given, and is thrown at only once at a time: a gpu, node, board or the cluster


FAULTS: dict[str, Fault] = {}


def _fault(weight, scope):
    def register(throw):
        FAULTS[throw.__name__] = Fault(throw, weight, scope)
        return throw

    return register


def _pause(machine, least, most):
    machine.scheduler.sleep(machine.scheduler.random.uniform(least, most))


# One GPU.


@contextlib.contextmanager
def _broken(machine, gpu, kind):
    """Tells the witness. Most faults end with a reboot."""
    machine.troubled[gpu] = math.inf
    machine.expose(gpu)
    if kind:
        machine.broken[gpu] = kind
    yield
    machine.host.mend(gpu)
    if machine.partitions:
        machine.nvidia.mend_fabric(gpu)
    machine.broken.pop(gpu, None)
    machine.troubled[gpu] = machine.scheduler.now


@_fault(4, "gpu")
def gpu_is_reset(machine, gpu):
    """It reads all ones for a moment, which must cost it nothing."""
    machine.host.make_unreachable(gpu)
    machine.expose(gpu)
    _pause(machine, 0.1, 2)
    machine.host.mend(gpu)
    if machine.partitions:
        machine.nvidia.mend_fabric(gpu)
    yield


@_fault(4, "gpu")
def gpu_reads_all_ones(machine, gpu):
    with _broken(machine, gpu, "all ones"):
        machine.host.make_unreachable(gpu)
        yield


@_fault(4, "gpu")
def gpu_leaves_the_bus(machine, gpu):
    with _broken(machine, gpu, "off the bus"):
        machine.remove_from_bus(gpu)
        yield


@_fault(2, "gpu")
def fatal_aer_error(machine, gpu):
    with _broken(machine, gpu, "fatal error"):
        machine.host.count_fatal_error(machine.scheduler.random.choice([gpu, machine.host.layout.bridge_of(gpu)]))
        yield


@_fault(3, "gpu")
def link_narrows(machine, gpu):
    """Only once the GPU has served: a link that was never seen wider may be wired so."""
    if Truth(machine).offers(gpu):
        with _broken(machine, gpu, "narrowed link"):
            machine.host.narrow_link(gpu)
            yield


@_fault(3, "gpu")
def kernel_refuses_gpu(machine, gpu):
    with _broken(machine, gpu, "refused"):
        machine.scheduler.random.choice([machine.host.reserve_region, machine.host.claim_memory])(gpu)
        yield


@_fault(2, "gpu")
def gpu_leaves_the_partitions(machine, gpu):
    if machine.partitions:
        with _broken(machine, gpu, "no partition"):
            machine.nvidia.drop_from_fabric(gpu)
            yield


@_fault(3, "gpu")
def activation_fails(machine, gpu):
    """Nothing shows until a VM is given the GPU."""
    if machine.partitions:
        with _broken(machine, gpu, None):
            machine.nvidia.fail_activation(gpu, alone=machine.scheduler.random.random() < 0.7)
            yield


def _annotate(machine, prefix, gpu, words):
    with contextlib.suppress(ApiError):
        annotations = {cordons.key_for(prefix, gpu): words}
        machine.world.server.patch(kinds.NODE, machine.name, {"metadata": {"annotations": annotations}})


@_fault(2, "gpu")
def gpu_is_retired(machine, gpu):
    with _broken(machine, gpu, "retired"):
        machine.remove_from_bus(gpu)
        _annotate(machine, names.RETIRED_ANNOTATION_PREFIX, gpu, "sent back")
        yield
    _annotate(machine, names.RETIRED_ANNOTATION_PREFIX, gpu, None)


@_fault(5, "node")
def gpu_is_cordoned(machine):
    gpu = machine.scheduler.random.choice(machine.gpus)
    _annotate(machine, names.CORDON_ANNOTATION_PREFIX, gpu, "Xid 79")
    yield gpu
    _annotate(machine, names.CORDON_ANNOTATION_PREFIX, gpu, None)


# Fabric Manager.


@_fault(3, "board")
def fabric_manager_crashes(machine):
    if machine.nvidia.mode() is not None:
        machine.nvidia.crash_fabric_manager()
        yield


@_fault(1.5, "board")
def fabric_manager_hangs(machine):
    machine.fabric_hangs = True
    machine.nvidia.hang_fabric_manager()
    yield
    machine.fabric_hangs = False
    machine.nvidia.hang_fabric_manager(False)


@_fault(5, "board")
def partition_is_lost(machine):
    for vm in machine.scheduler.random.sample(machine.vms, min(1, len(machine.vms))):
        try:
            machine.nvidia.deactivate_partition(vm.partition)
        except HostError:
            return
        machine.expose(*vm.addresses, why="another client deactivated its partition")
        yield vm.name


@_fault(1.5, "board")
def fabric_manager_starts_cold(machine):
    if machine.nvidia.mode() is not None:
        machine.nvidia.lose_state_file()
        machine.nvidia.crash_fabric_manager()
        machine.expose(*machine.gpus, why="Fabric Manager had nothing to resume from")
        yield


@_fault(1.5, "board")
def partition_record_is_emptied(machine):
    """Fabric Manager crashes too, so that the record is needed before it can be written again."""
    if machine.nvidia.mode() is not None:
        machine.nvidia.empty_partition_record()
        machine.nvidia.crash_fabric_manager()
        machine.expose(*machine.gpus, why="nobody could tell Fabric Manager which partitions to resume")
        yield


@_fault(3, "board")
def counter_is_zeroed(machine):
    node = machine.world.server.find(kinds.NODE, machine.name)
    if zeroed := {name: "0" for name in (node["status"]["capacity"] if node else ()) if name.endswith("-slots")}:
        status = {"capacity": zeroed, "allocatable": zeroed}
        machine.world.server.patch(kinds.NODE, machine.name, {"status": status}, "", "status")
        yield


# The agent and its files.


@_fault(2, "node")
def state_folder_is_full(machine):
    machine.disk_full = True
    disk.fill(machine.state_dir)
    yield
    machine.disk_full = False
    disk.clear(machine.state_dir)


@_fault(2, "node")
def state_folder_is_wiped(machine):
    if machine.state_dir.exists():
        shutil.rmtree(machine.state_dir)
        machine.forget()
        yield


@_fault(2, "node")
def state_file_is_truncated(machine):
    files = sorted(path for path in machine.state_dir.glob("*") if path.is_file())
    for path in machine.scheduler.random.sample(files, min(1, len(files))):
        damaged = path.read_bytes()[: path.stat().st_size // 2]
        os.truncate(path, len(damaged))
        machine.forget()
        yield path.name
        if path.exists() and path.read_bytes() == damaged:
            path.unlink()  # as the node's message advises


def _kill_agent(machine):
    for container in machine.kubelet.containers("agent"):
        container.process.kill()


def _delete_pods(machine, component):
    pods = [
        pod
        for pod in machine.world.server.all(kinds.POD)
        if (pod["spec"]["nodeName"], pod["metadata"]["labels"].get(names.COMPONENT_LABEL)) == (machine.name, component)
    ]
    for pod in pods:
        machine.world.server.delete(*key_of(pod))
    return pods


@_fault(3, "node")
def agent_is_killed(machine):
    """In the middle of a move, if one comes soon."""
    machine.scheduler.wait_for(lambda: machine.unbound, 3, every=0.05)
    if machine.powered and machine.kubelet.containers("agent"):
        _kill_agent(machine)
        yield


@_fault(3, "node")
def agent_pod_is_deleted(machine):
    if _delete_pods(machine, "agent"):
        yield


@_fault(1.5, "node")
def agent_cannot_run(machine):
    machine.agent_crashes = True
    _kill_agent(machine)
    yield
    machine.agent_crashes = False
    _delete_pods(machine, "agent")  # or its back-off would last for minutes


@_fault(0.7, "board")
def driver_pod_is_deleted(machine):
    if _delete_pods(machine, "driver"):
        yield


# The node.


@_fault(4, "node")
def kubelet_restarts(machine):
    kubelet = machine.kubelet
    kubelet.stop()
    _pause(machine, 0, machine.scheduler.random.choice([0.01, 2, 10, 70]))
    if kubelet is machine.kubelet:
        kubelet.start()
    yield


@_fault(1.5, "node")
def node_reboots(machine):
    machine.power_off()
    _pause(machine, 2, 60)
    machine.power_on()
    yield


@_fault(1, "node")
def node_is_cut_off(machine):
    machine.connected = False
    yield
    machine.connected = True


@_fault(2, "node")
def labels_are_removed(machine):
    chance = machine.scheduler.random
    labels = chance.sample(names.NODE_LABELS, chance.randint(1, len(names.NODE_LABELS)))
    with contextlib.suppress(ApiError):
        machine.world.server.patch(kinds.NODE, machine.name, {"metadata": {"labels": dict.fromkeys(labels)}})
        yield ", ".join(labels)


@_fault(1.5, "node")
def node_registers_again(machine):
    machine.world.server.delete(kinds.NODE, machine.name)
    _pause(machine, 0, 10)
    if machine.powered:
        machine.kubelet.register()
    yield


@_fault(2, "node")
def gpu_node_is_deleted(machine):
    if machine.world.server.find(kinds.GPU_NODE, machine.name):
        machine.world.server.delete(kinds.GPU_NODE, machine.name)
        yield


@_fault(2, "node")
def clock_is_skewed(machine):
    """The node is NotReady for a moment meanwhile, and stamps that with its own time."""
    kubelet = machine.kubelet
    machine.skew = machine.scheduler.random.choice([-86_400, -400, 400, 86_400])
    for healthy in (False, True):
        kubelet.healthy = healthy
        kubelet.report_soon()
        _pause(machine, 1, 5)
    yield f"{machine.skew} s"
    machine.skew = 0


@_fault(1.5, "node")
def rival_publishes(machine):
    rival = machine.rival = RivalPlugin(machine, {"metadata": {"name": "rival"}})
    yield
    rival.terminate()
    machine.rival = None


@_fault(0.5, "node")
def node_leaves_its_pool(machine):
    def label(pool):
        with contextlib.suppress(ApiError):
            machine.world.server.patch(kinds.NODE, machine.name, {"metadata": {"labels": {POOL_LABEL: pool}}})

    label(None)
    yield
    label(machine.pool)


# The cluster.


@_fault(3, "cluster")
def controller_restarts(world):
    deployment = world.deployment
    if deployment.process.alive:
        world.scheduler.random.choice([deployment.process.kill, deployment.terminate])()
        yield


@_fault(1, "cluster")
def controllers_clock_jumps(world):
    world.deployment.skew = world.scheduler.random.choice([-86_400, -400, 400, 86_400])
    yield f"{world.deployment.skew} s"
    world.deployment.skew = 0


@_fault(1, "cluster")
def etcd_is_restored(world):
    backup = world.server.back_up()
    world.scheduler.sleep(world.scheduler.random.uniform(1, 90))
    world.server.up = False
    world.server.restore(backup)
    world.note("etcd goes back")
    world.scheduler.sleep(world.scheduler.random.uniform(1, 20))
    world.server.up, world.restored_at = True, world.scheduler.now
    world.stack.again()
    for machine in world.machines:
        if machine.powered:
            machine.kubelet.register()
    yield


def _withhold(world, kind, name, namespace=""):
    """Delete an object, which `pulumi up --refresh` puts back later."""
    if world.server.find(*(key := (kind, name, namespace))):
        world.stack.withheld.add(key)
        world.server.delete(*key)
        yield name
        world.stack.withheld.discard(key)
        world.stack.again()


@_fault(1.5, "cluster")
def driver_daemon_set_is_deleted(world):
    for daemon_set in world.server.all(kinds.DAEMON_SET):
        if daemon_set["metadata"]["labels"][names.COMPONENT_LABEL] == "driver":
            yield from _withhold(world, *key_of(daemon_set))
            return


@_fault(1, "cluster")
def crd_is_deleted(world):
    plural = world.scheduler.random.choice(["gpunodes", "dradrivers", "fabricmanagerpolicies", "gpupools"])
    yield from _withhold(world, DEFINITION, f"{plural}.{names.GROUP}")


@_fault(0.7, "cluster")
def agents_lose_their_rights(world):
    binding = kinds.Kind("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", "clusterrolebindings")
    yield from _withhold(world, binding, names.AGENT)


@_fault(1.5, "cluster")
def image_is_updated(world):
    image = world.stack.declaration["image"] = f"gpu-fabric:{world.scheduler.now:.0f}"
    world.stack.again()
    yield image


_POOL_CHANGES = (
    ("hgx", "devicePlugin", ({}, {"resourceName": "example.com/board"})),
    ("hgx", "workload", ("kubevirt", "kata")),
    ("hgx", "paused", (True, False, False)),
    ("plain", "devicePlugin", ({}, {"resourceName": "example.com/card"})),
    ("plain", "workload", ("kubevirt", "kata", "container")),
    ("plain", "maxUnavailable", (1, 2)),
)
_HANDOVERS = (
    ("hgx", "devicePlugin", ({}, {"enabled": False})),
    ("plain", "devicePlugin", ({}, {"enabled": False})),
    ("hgx", "paused", (True, False, False)),
)
_RESPLITS = (("hgx", "containerGpus", (0, 1, 2, 4, 4)), ("plain", "containerGpus", (0, 1, 1))) * 2
_CHANGES_BY_SETUP = {
    "plugin": _POOL_CHANGES,
    "dra": _HANDOVERS,
    "split": (*_RESPLITS, *_POOL_CHANGES[:3]),
    "split-dra": (*_RESPLITS, *_HANDOVERS),
}


@_fault(2, "cluster")
def pool_is_changed(world):
    name, key, values = world.scheduler.random.choice(_CHANGES_BY_SETUP[world.setup])
    pool, value = world.declared(name), world.scheduler.random.choice(values)
    if pool.get(key, values[0] if key != "paused" else False) != value:
        pool[key] = value
        if pool.get("workload") == "container":
            pool.pop("devicePlugin", None)
        world.stack.again()
        yield f"{name}.{key} = {value}"


@_fault(0.5, "cluster")
def fabric_manager_is_reconfigured(world):
    settings = world.declared("hgx")["fabricManager"]
    settings["logLevel"] = "error" if settings.get("logLevel") != "error" else "info"
    world.stack.again()
    yield


@_fault(0.4, "cluster")
def stack_is_destroyed_and_made_again(world):
    world.stack.destroying = True
    world.stack.again()
    yield
    world.scheduler.wait_for(lambda: world.stack.done, 300)  # then the destroy times out, and is given up
    world.stack.destroying = False
    world.stack.again()


# With these alone, whatever goes wrong is one GPU's trouble.
GPU_FAULTS = (*(name for name, fault in FAULTS.items() if fault.scope == "gpu"), "gpu_is_cordoned", "image_is_updated")

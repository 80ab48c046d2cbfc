"""A cluster in virtual time: one shared-NVSwitch board and two plain nodes, under the real controller and agents."""

import collections
import contextlib
import logging
import os
import tempfile
from pathlib import Path

from gpu_fabric.kube import kinds
from tests.storm.cluster.api_server import ApiServer
from tests.storm.cluster.controllers import Controllers
from tests.storm.cluster.stack import ControllerDeployment, Stack
from tests.storm.node import shell
from tests.storm.node.kubelet import POOL_LABEL
from tests.storm.node.machine import Machine
from tests.storm.runtime import disk, virtual_runtime
from tests.storm.tenants import Containers, Tenants

DRIVER_IMAGE = {"version": "595.91.07", "os": "ubuntu24.04"}

# The seed chooses the board, and where its driver comes from.
_BOARDS = (("hgx-h100", "host"), ("hgx-h100", "container"), ("hgx-b200", "host"), ("hgx-b200", "container"))

_OWN_DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True, "driver": "gpu-fabric"}}
# The further keys of the board's pool, and of the plain nodes'.
SETUPS = {
    "plugin": ({}, {}),
    "dra": (_OWN_DRA, _OWN_DRA),
    "split": ({"containerGpus": 4}, {"containerGpus": 1}),
    "split-dra": (_OWN_DRA | {"containerGpus": 4}, _OWN_DRA | {"containerGpus": 1}),
}


class World(logging.Handler):
    """`steps` says what has happened, our own log included, and `errors` has what our code logged as its own bug."""

    def __init__(self, scheduler, folder, seed, setup):
        super().__init__()
        self.setup, self.is_split = setup, setup.startswith("split")
        self.scheduler, self.folder, self.programs = scheduler, folder, folder / "bin"
        self.steps, self.errors = collections.deque(), []
        self.restored_at = float("-inf")  # when the API server last came back from a restore of etcd
        self.on_change = lambda machine: None
        self.model, self.driver_source = _BOARDS[seed % len(_BOARDS)]
        shell.install_programs(self.programs)
        self.server = ApiServer(scheduler)
        self.controllers = Controllers(scheduler, self.server)
        self.deployment = ControllerDeployment(scheduler, self.server)
        self.stack = Stack(scheduler, self.server, self._declaration())
        self.board = Machine(self, "board", "hgx", self.model, nvidia_driver=self.driver_source == "host")
        self.machines = [self.board, *(Machine(self, f"plain-{n}", "plain", "workstation") for n in (1, 2))]
        self.tenants = {machine: Tenants(machine) for machine in self.machines}
        self.containers = {machine: Containers(machine) for machine in self.machines if self.is_split}
        self.server.listeners.append(self._notice)

    def note(self, text):
        self.steps.append(f"{self.scheduler.now:9.2f}  {text}".replace(str(self.folder), ""))

    def emit(self, record):
        self.note(f"    {self.scheduler.process.name}: {record.getMessage()}")
        if record.exc_info:
            self.errors.append(logging.Formatter().format(record))

    def reports(self):
        """What each agent said last."""
        for gpu_node in self.server.all(kinds.GPU_NODE):
            status = gpu_node.get("status", {})
            said = [status.get(key) for key in ("phase", "reason", "message", "warnings")]
            yield f"{gpu_node['metadata']['name']} is asked to {gpu_node['spec']['intent']}, and says {said}"

    def declared(self, pool):
        return next(each for each in self.stack.declaration["pools"] if each["name"] == pool)

    def _declaration(self):
        driver = DRIVER_IMAGE if self.driver_source == "container" else {"source": "host"}
        shared = {"fabricManager": {"mode": "shared-nvswitch", "driver": dict(driver)}}
        pools = [{"name": name, "nodeSelector": {POOL_LABEL: name}} for name in ("hgx", "plain")]
        board, plain = SETUPS[self.setup]
        return {"image": "gpu-fabric:0", "pools": [pools[0] | shared | board, pools[1] | plain]}

    def _notice(self, kind, before, after):
        name = (after or before)["metadata"]["name"]
        if kind == kinds.POD:
            for machine in self.machines:
                if machine.powered and machine.name == (after or before)["spec"]["nodeName"]:
                    machine.kubelet.notice()
        if kind == kinds.GPU_POOL and _summary(before) != _summary(after):
            self.note(f"    pool {name}: {_summary(after)}")


def _summary(pool):
    status = (pool or {}).get("status")
    return status and f"{status['phase']}, {status['nodes']['ready']} ready {status.get('errors') or ''}"


@contextlib.contextmanager
def running_world(seed, setup="plugin"):
    # In memory where possible, since a host is thousands of files.
    in_memory = os.access("/dev/shm", os.W_OK) and not os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC
    log = logging.getLogger("gpu_fabric")
    with (
        tempfile.TemporaryDirectory(prefix="gfs-", dir="/dev/shm" if in_memory else "/tmp") as folder,
        virtual_runtime(seed) as scheduler,
    ):
        world, level, propagated = World(scheduler, Path(folder), seed, setup), log.level, log.propagate
        log.addHandler(world)
        log.setLevel(logging.INFO)
        log.propagate = False
        try:
            yield world
        finally:
            log.removeHandler(world)
            log.setLevel(level)
            log.propagate = propagated
            for machine in world.machines:
                disk.clear(machine.state_dir)
                machine.kill_processes()

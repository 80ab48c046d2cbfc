"""FabricManagerPolicy through `pulumi up`. The tests share one lab and one stack, and run in order."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli import insight
from gpu_fabric.host import HostError
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import diagnostics, node_status, pool, pool_status

pytestmark = pytest.mark.lab

OLD, NEW = "595.91.07", "610.57.04"
CONFIG = "usr/share/nvidia/nvswitch/fabricmanager.cfg"
POLICY_PROGRAM = """
    from pulumi_gpu_fabric import FabricManagerPolicy

    FabricManagerPolicy("policy", pool="hosted", mode="shared-nvswitch", log_level="error")
"""


class Machine:
    def __init__(self, lab, name, machine, pool_name, **options):
        self.lab, self.name, self.pool = lab, name, pool_name
        self.host = lab.add_node(name, machine, {"example.com/pool": pool_name}, **options).host
        self.nvidia = SimulatedNvidia(self.host)
        self.first_drivers = self.host.drivers()

    @property
    def fabric(self):
        return node_status(self.lab, self.name).get("fabric", {})

    def drivers(self):
        """Of the GPUs, and of the switches."""
        now, layout = self.host.drivers(), self.host.layout
        return {now[gpu.address] for gpu in layout.gpus}, {now[switch.address] for switch in layout.nvswitches}

    def reported_active(self):
        return [partition["id"] for partition in self.fabric.get("partitions", ()) if partition["active"]]

    def await_phase(self, phase):
        wait_for(lambda: node_status(self.lab, self.name).get("phase") == phase, f"{self.name} to be {phase}")

    def start_vm(self, name, gpus, whole_board=False):
        base = f"gpu-fabric.io/{self.pool}"
        limits = {base: 8, f"{base}-nvswitch": 4} if whole_board else {f"{base}-x{gpus}": gpus, f"{base}-slots": gpus}
        self.lab.start_workload(name, limits, self.name)
        wait_for(lambda: self.lab.workload_phase(name) == "Running", f"{name} to run")

    def start_two_vms(self, prefix):
        self.start_vm(f"{prefix}-half", 4)
        self.start_vm(f"{prefix}-pair", 2)
        held = {tuple(sorted(a)) for command, a in self.host.processes().values() if command == "qemu-kvm"}
        active = self.nvidia.active()
        assert {self.nvidia.partitions()[partition] for partition in active} == held
        assert len(active) == 2
        return active


@pytest.fixture(scope="module")
def h100(lab):
    return Machine(lab, "h100", "hgx-h100", "hgx", nvidia_driver=False)


@pytest.fixture(scope="module")
def b200(lab):
    return Machine(lab, "b200", "hgx-b200", "hgx", nvidia_driver=False)


@pytest.fixture(scope="module")
def hosted(lab):
    machine = Machine(lab, "hosted", "hgx-h100", "hosted")
    machine.nvidia.install_on_host(enabled=True)
    return machine


@pytest.fixture(scope="module")
def declare(stacks, h100, b200, hosted):
    stack = stacks.new("fabric")

    def declare(mode="shared-nvswitch", version=OLD, **settings):
        policy = {"mode": mode, "driver": {"version": version, "os": "ubuntu24.04"}, **settings}
        return stack.declare([pool("hgx", maxUnavailable=2, fabricManager=policy), pool("hosted")])

    return declare


def await_pool(lab, name, nodes):
    wait_for(lambda: pool_status(lab, name).get("nodes", {}).get("ready") == nodes, f"pool {name} to be ready")


def test_a_driver_that_does_not_come_up_fails_the_update_before_any_sysfs_write(lab, declare, h100, b200):
    for machine in (h100, b200):
        machine.nvidia.stall_driver()
    said = declare(driverTimeoutSeconds=2).failing_up()
    assert "DriverTimeout" in said
    assert "the nvidia module is not loaded" in said
    assert h100.host.writes() == b200.host.writes() == []


def test_both_boards_reach_shared_mode_once_the_driver_comes(lab, declare, h100, b200):
    for machine in (h100, b200):
        machine.nvidia.stall_driver(False)
    declare().up()
    for machine, switch_driver in ((h100, "nvidia-nvswitch"), (b200, "mlx5_core")):
        fabric = machine.fabric
        assert machine.drivers() == ({"vfio-pci"}, {switch_driver})
        assert (fabric["mode"], fabric["driverVersion"], fabric["fabricManagerVersion"]) == (
            "shared-nvswitch",
            OLD,
            OLD,
        )
        modules = {module["id"]: module["address"] for module in fabric["modules"]}
        assert modules == machine.nvidia.modules()
        assert list(modules.values()) != sorted(modules.values())
        assert {p["id"]: tuple(p["addresses"]) for p in fabric["partitions"]} == machine.nvidia.partitions()
        assert machine.host.path("var/lib/gpu-fabric/module-map.json").stat().st_mtime <= machine.host.writes()[0].time


def test_restarts_a_version_change_and_a_reboot_under_two_partitions(lab, declare, h100, b200):
    active, writes = h100.start_two_vms("first"), h100.host.writes()

    (agent,) = lab.pods("agent", "h100")
    process = agent.process
    agent.signal(signal.SIGKILL)
    wait_for(lambda: agent.process not in (None, process), "the agent to restart")
    h100.nvidia.crash_fabric_manager()
    wait_for(lambda: h100.nvidia.events()[-1] == "fabric-manager resumed", "Fabric Manager to restart")
    record = h100.host.path("run/nvidia-fabricmanager/gpu-fabric-partitions.json")
    (daemon,) = (pid for pid, (command, _) in h100.host.processes().items() if "fabricmanager" in command)
    wait_for(lambda: f'/{daemon}"' in record.read_text(), "the new agent to resume the partitions")

    said = diagnostics(declare(version=NEW).up().stdout)
    assert "default/first-half" in said
    assert "default/first-pair" in said
    assert (h100.fabric["driverVersion"], b200.fabric["driverVersion"]) == (OLD, NEW)
    assert h100.nvidia.active() == h100.reported_active() == active
    assert (h100.nvidia.disturbed(), h100.host.unplug_requests(), h100.host.writes()) == ([], [], writes)

    lab.reboot("h100")
    wait_for(lambda: h100.fabric.get("driverVersion") == NEW, "the new driver")
    shown = CliRunner().invoke(insight.status, ["--json", "--pool=hgx", f"--kubeconfig={lab.plane.kubeconfig}"]).stdout
    assert {node["driverVersion"] for node in json.loads(shown)["nodes"]} == {NEW}
    await_pool(lab, "hgx", 2)
    assert h100.start_two_vms("second") == active


def test_slips_under_two_partitions_are_mended_or_reported(lab, h100):
    active, slots = h100.nvidia.active(), "gpu-fabric.io/hgx-slots"

    (driver,) = lab.pods("driver", "h100")
    lab.api.delete(kinds.POD, driver.name, driver.namespace)
    wait_for(lambda: h100.nvidia.events()[-1] == "fabric-manager resumed", "the next driver pod")
    h100.await_phase("Ready")
    assert (h100.nvidia.active(), h100.nvidia.disturbed()) == (active, [])

    def counter():
        return lab.api.get(kinds.NODE, "h100")["status"]["allocatable"][slots]

    wait_for(lambda: counter() == "8", "the whole board to be offered")
    zeroed = {"status": {part: {slots: "0"} for part in ("capacity", "allocatable")}}
    assert lab.api.patch(kinds.NODE, "h100", zeroed, "", "status")["status"]["allocatable"][slots] == "0"
    wait_for(lambda: counter() == "8", "the counter to be written again", 60)

    def lost():
        return [each for each in node_status(lab, "h100").get("warnings", ()) if each.startswith("NvLinkLost: ")]

    (pair,) = (number for number in active if len(h100.nvidia.partitions()[number]) == 2)

    def deactivated():
        with contextlib.suppress(HostError):  # a resumed Fabric Manager serves nobody until the agent's next pass
            h100.nvidia.deactivate_partition(pair)
            return True

    wait_for(deactivated, "Fabric Manager to take another client's call")
    wait_for(lambda: h100.nvidia.active() == active and lost(), "the partition to be active again, and reported", 60)
    assert [warning.split()[1] for warning in lost()] == ["default/second-pair"]
    lab.stop_workload("second-pair")
    wait_for(lambda: not lost(), "the warning to end with its VM")


def test_the_mode_changes_in_both_directions_and_waits_for_a_vm(lab, declare, h100, b200):
    cut_before = h100.nvidia.disturbed()
    assert "default/second-half" in diagnostics(declare("full-passthrough", NEW).up().stdout)
    assert (h100.drivers(), h100.nvidia.mode()) == (({"vfio-pci"}, {"nvidia-nvswitch"}), 1)
    assert b200.drivers() == ({"vfio-pci"}, {"vfio-pci"})
    nics = [device.address for device in b200.host.layout.devices if device.vpd == "ConnectX-7 adapter"]
    assert {b200.host.drivers()[address] for address in nics} == {"mlx5_core"}
    lab.stop_workload("second-half")
    await_pool(lab, "hgx", 2)
    assert (h100.drivers(), lab.pods("driver"), h100.fabric) == (({"vfio-pci"}, {"vfio-pci"}), [], {})

    h100.start_vm("whole", 8, whole_board=True)
    assert "default/whole" in diagnostics(declare(version=NEW).up().stdout)
    assert (h100.drivers(), b200.drivers()) == (({"vfio-pci"}, {"vfio-pci"}), ({"vfio-pci"}, {"mlx5_core"}))
    lab.stop_workload("whole")
    await_pool(lab, "hgx", 2)
    assert (h100.drivers(), h100.fabric["mode"]) == (({"vfio-pci"}, {"nvidia-nvswitch"}), "shared-nvswitch")
    assert (h100.nvidia.disturbed(), h100.host.unplug_requests()) == (cut_before, [])


def test_a_policy_from_a_second_stack_comes_and_goes_safely(lab, stacks, declare, hosted):
    shipped = hosted.host.path(CONFIG).read_bytes()
    assert (hosted.drivers(), hosted.nvidia.mode()) == (({"vfio-pci"}, {"vfio-pci"}), None)
    policy = stacks.new("fabric-policy", POLICY_PROGRAM)
    policy.up()
    assert (hosted.drivers(), hosted.fabric["mode"]) == (({"vfio-pci"}, {"nvidia-nvswitch"}), "shared-nvswitch")
    assert "LOG_LEVEL=2\n" in hosted.host.path(CONFIG).read_text()
    hosted.start_vm("tenant", 2)
    active = hosted.nvidia.active()

    with ThreadPoolExecutor() as threads:
        destroying = threads.submit(policy.destroy)
        try:
            hosted.await_phase("Blocked")
            assert "default/tenant" in node_status(lab, "hosted")["message"]
            assert (destroying.done(), hosted.nvidia.active(), hosted.nvidia.mode()) == (False, active, 1)
        finally:
            lab.stop_workload("tenant")
        destroying.result()
    assert lab.api.get(kinds.FABRIC_MANAGER_POLICY, "hosted") is None
    await_pool(lab, "hosted", 1)
    assert (hosted.drivers(), hosted.host.path(CONFIG).read_bytes()) == (({"vfio-pci"}, {"vfio-pci"}), shipped)
    assert hosted.nvidia.disturbed() == hosted.host.unplug_requests() == []


def wanted(kind, name, **spec):
    return {"apiVersion": "gpu-fabric.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"driver": {"version": OLD}}, "names no driver image"),
        ({"driver": {"source": "host", "image": "driver"}}, "only to source container"),
        ({"extraConfig": {"fabric_mode_restart": "1"}}, "sets itself"),
        ({"extraConfig": {"A B": "1"}}, "invalid key"),
        ({"extraConfig": {"A": "1\nFABRIC_MODE=0"}}, "extraConfig"),
    ],
)
def test_the_api_server_refuses_what_preview_does(lab, declare, spec, words):
    with pytest.raises(ApiError, match=words):
        lab.api.create(wanted("FabricManagerPolicy", "bad", pool="bad", **spec))


def test_the_operators_driver_environment_is_set_and_taken_back(lab, declare, upstream):
    crd = (upstream / "upstream-crds/gpu-operator/nvidia.com_nvidiadrivers.yaml").read_text()
    lab.api.create(yaml.load(crd, yaml.CSafeLoader))
    theirs = [{"name": "HTTPS_PROXY", "value": "http://proxy.example.com"}]
    selector, off = {"example.com/pool": "operated"}, {"enabled": False}
    driver = wanted("NVIDIADriver", "own", nodeSelector=selector, env=theirs) | {"apiVersion": "nvidia.com/v1alpha1"}

    def created():
        with contextlib.suppress(ApiError):  # until its CRD is established
            return lab.api.create(driver)

    def environment():
        return lab.api.get(kinds.NVIDIA_DRIVER, "own")["spec"]["env"]

    wait_for(created, "the NVIDIADriver")
    lab.api.create(wanted("GpuPool", "operated", nodeSelector=selector, workload="container", devicePlugin=off))
    policy = {"pool": "operated", "logLevel": "info", "driver": {"source": "gpu-operator"}}
    lab.api.create(wanted("FabricManagerPolicy", "operated", **policy))
    try:
        wait_for(lambda: {"name": "NVFM_CONFIG_LOG_LEVEL", "value": "4"} in environment(), "our entries")
        assert environment()[0] == theirs[0]
        wait_for(
            lambda: "finalizers" in lab.api.get(kinds.FABRIC_MANAGER_POLICY, "operated")["metadata"], "a finalizer"
        )
    finally:
        lab.api.delete(kinds.FABRIC_MANAGER_POLICY, "operated")
        wait_for(lambda: lab.api.get(kinds.FABRIC_MANAGER_POLICY, "operated") is None, "the policy to go")
        lab.api.delete(kinds.GPU_POOL, "operated")
    assert environment() == theirs


def test_a_destroy_leaves_every_node_as_it_was_found(lab, declare, h100, b200, hosted):
    declare(version=NEW).destroy()
    for machine in (h100, b200, hosted):
        assert machine.host.drivers() == machine.first_drivers
    assert (hosted.nvidia.mode(), h100.nvidia.mode(), b200.nvidia.mode()) == (0, None, None)

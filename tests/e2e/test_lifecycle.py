"""One stack from its first update to its destroy. The tests run in order, each on what the last one left."""

import threading
import time

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.spec import names
from tests.e2e.stacks import diagnostics, node_status, on_vfio, our_marks, pool, settled

pytestmark = pytest.mark.lab

HGX = {"example.com/pool": "hgx"}
STARTUP_TAINT = {"key": names.STARTUP_TAINT, "value": "true", "effect": "NoSchedule"}
TWO_GPUS = ["0000:1b:00.0", "0000:43:00.0"]
SELECTED = {"devices": {"addresses": TWO_GPUS}, "maxUnavailable": 2}


@pytest.fixture(scope="module")
def original_drivers():
    return {}


@pytest.fixture(scope="module")
def join(lab, original_drivers):
    def add(name, machine, labels, **options):
        original_drivers[name] = lab.add_node(name, machine, labels, **options).host.drivers()

    return add


@pytest.fixture(scope="module")
def owner(stacks):
    return stacks.new("owner")


@pytest.fixture(scope="module")
def second(stacks):
    program = """
        import pulumi
        from pulumi_gpu_fabric import GpuPool

        owner = pulumi.StackReference("organization/owner/test")
        selector = {"example.com/pool": "desk"}
        desk = GpuPool("desk", name="desk", node_selector=selector, namespace=owner.get_output("namespace"))
        pulumi.export("status", desk.status)
    """
    return stacks.new("second", program)


def versions(lab):
    watched = (kinds.NODE, kinds.GPU_NODE, kinds.GPU_POOL, kinds.EVENT)
    return {
        (kind, o["metadata"]["uid"]): o["metadata"]["resourceVersion"] for kind in watched for o in lab.api.items(kind)
    }


def test_up_returns_when_the_gpus_are_on_vfio(lab, join, owner):
    join("hgx-1", "hgx-h100", HGX, taints=[STARTUP_TAINT])
    join("other", "hgx-a100", {})
    result = owner.declare([pool("hgx"), pool("autoscaled")]).up()

    assert len(on_vfio(lab, "hgx-1")) == 8 + 4
    assert lab.nodes["other"].host.writes() == []
    assert names.STARTUP_TAINT not in our_marks(lab, "hgx-1")
    status = result.outputs["status"].value
    assert (status["hgx"]["phase"], status["hgx"]["gpus"]) == ("Ready", 8)
    assert (status["autoscaled"]["phase"], status["autoscaled"]["nodes"]["total"]) == ("Ready", 0)
    assert "no node has the labels example.com/pool=autoscaled" in diagnostics(result.stdout)


def test_a_second_up_and_a_refresh_change_nothing(lab, owner):
    wait_for(lambda: "gpu-fabric.io/hgx" in our_marks(lab, "hgx-1"), "the kubelet's report")
    writes, before = lab.nodes["hgx-1"].host.writes(), versions(lab)
    began = time.monotonic()
    owner.raw.up(expect_no_changes=True)
    owner.raw.refresh(expect_no_changes=True)
    time.sleep(max(0, began + 16 - time.monotonic()))  # long enough for the agent to have looked again

    assert lab.nodes["hgx-1"].host.writes() == writes
    assert versions(lab) == before


def test_a_node_that_joins_later_needs_no_update(lab, join):
    join("hgx-2", "hgx-h100", HGX)
    settled(lab, "hgx", ready=2)
    assert len(on_vfio(lab, "hgx-2")) == 8 + 4


def test_an_agent_may_write_only_its_own_status_and_resources(lab):
    (agent,) = lab.pods("agent", "hgx-1")
    api = Api(agent.log.with_suffix(".kubeconfig"))
    own, other = (lab.api.get(kinds.GPU_NODE, name) for name in ("hgx-1", "hgx-2"))
    ours = {"status": {"capacity": {"gpu-fabric.io/probe": "1"}}}

    def node_status_patch(name, patch):
        return lambda: api.patch(kinds.NODE, name, patch, "", "status", dry_run=True)

    assert node_status_patch("hgx-1", ours)()["status"]["capacity"]["gpu-fabric.io/probe"] == "1"
    assert api.replace(own, "status")["status"] == own["status"]
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "e", "namespace": "default"}}
    refused = [
        ("only about its own node", lambda: api.replace(other | {"status": other["status"] | {"gpus": 1}}, "status")),
        ("only about its own node", node_status_patch("hgx-2", ours)),
        (
            "only about its own node",
            lambda: api.create(event | {"involvedObject": {"kind": "GpuNode", "name": "hgx-2"}}),
        ),
        ("only our resources", node_status_patch("hgx-1", {"metadata": {"labels": {"example.com/pool": "other"}}})),
        ("only our resources", node_status_patch("hgx-1", {"metadata": {"labels": {names.POOL_LABEL: None}}})),
        (
            "only our resources",
            node_status_patch("hgx-1", {"metadata": {"annotations": {names.RESOURCES_ANNOTATION: "cpu"}}}),
        ),
        ("only our resources", node_status_patch("hgx-1", {"status": {"allocatable": {"cpu": "999"}}})),
        ("only our resources", node_status_patch("hgx-1", {"status": {"conditions": None}})),
        ("cannot patch resource", lambda: api.patch(kinds.NODE, "hgx-1", {"metadata": {"labels": {"a": "b"}}})),
        ("cannot update resource", lambda: api.replace(own | {"spec": own["spec"] | {"intent": "Release"}})),
        ("cannot list resource", lambda: api.items(kinds.POD)),
    ]
    for message, attempt in refused:
        with pytest.raises(ApiError, match=message) as caught:
            attempt()
        assert caught.value.code == 403


def test_a_changed_selection_gives_the_other_functions_back(lab, owner, original_drivers):
    owner.declare([pool("hgx", **SELECTED)]).up()
    for name in ("hgx-1", "hgx-2"):
        assert lab.nodes[name].host.drivers() == original_drivers[name] | dict.fromkeys(TWO_GPUS, "vfio-pci")


def test_a_renamed_pool_rebinds_nothing(lab, owner):
    writes = {name: lab.nodes[name].host.writes() for name in ("hgx-1", "hgx-2")}
    result = owner.declare([pool("renamed", "hgx", **SELECTED)]).up()

    assert "the older, hgx, keeps them" in diagnostics(result.stdout)
    settled(lab, "renamed", ready=2)
    assert node_status(lab, "hgx-1")["offered"] == {"gpu-fabric.io/renamed": 2}
    assert {name: lab.nodes[name].host.writes() for name in writes} == writes


def test_an_unreachable_node_warns_without_blocking(lab, owner):
    lab.set_reachable("hgx-2", False)
    one_gpu = SELECTED | {"devices": {"addresses": TWO_GPUS[:1]}}
    result = owner.declare([pool("renamed", "hgx", **one_gpu)]).up()

    assert "node hgx-2: Unreachable" in diagnostics(result.stdout)
    assert (on_vfio(lab, "hgx-1"), on_vfio(lab, "hgx-2")) == (TWO_GPUS[:1], TWO_GPUS)
    lab.set_reachable("hgx-2", True)
    settled(lab, "renamed", ready=2)
    assert on_vfio(lab, "hgx-2") == TWO_GPUS[:1]


def test_everything_recovers_from_an_api_server_restart(lab):
    pids = [pod.process.pid for pod in lab.pods() if pod.process]
    lab.plane.kill_api_server()
    lab.plane.start_api_server()
    lab.reboot("hgx-1")

    boot_id = lab.nodes["hgx-1"].host.boot_id()
    wait_for(lambda: node_status(lab, "hgx-1").get("bootId") == boot_id, "the rebooted node to report")
    settled(lab, "renamed", ready=2)
    assert on_vfio(lab, "hgx-1") == TWO_GPUS[:1]
    assert sum(pod.process.pid in pids for pod in lab.pods() if pod.process) == 2  # the controller and the other agent


def test_a_node_that_leaves_its_pool_is_given_back(lab, original_drivers):
    lab.label("hgx-2", {"example.com/pool": None})
    settled(lab, "renamed", total=1)
    wait_for(lambda: not lab.pods(node="hgx-2") and not our_marks(lab, "hgx-2"), "our pods and labels to go")
    assert lab.nodes["hgx-2"].host.drivers() == original_drivers["hgx-2"]


def test_a_second_stack_adds_a_pool(lab, join, second):
    join("desk-1", "workstation", {"example.com/pool": "desk"})
    assert second.up().outputs["status"].value["phase"] == "Ready"
    assert len(on_vfio(lab, "desk-1")) % 4 == 0 < len(on_vfio(lab, "desk-1"))


def test_destroy_waits_for_other_stacks_and_lets_a_dead_node_go(lab, owner, second, original_drivers):
    lab.add_node("dead", "hgx-h100", HGX)
    settled(lab, "renamed", ready=2)
    lab.set_reachable("dead", False)
    long_ago = {"type": "Ready", "status": "Unknown", "lastTransitionTime": "2020-01-01T00:00:00Z"}
    lab.api.patch(kinds.NODE, "dead", {"status": {"conditions": [long_ago]}}, "", "status")
    output = []
    destroy = threading.Thread(target=lambda: output.append(owner.destroy(on_output=output.append)))
    destroy.start()
    wait_for(lambda: not lab.api.get(kinds.GPU_NODE, "hgx-1"), "the living node to be given back")
    assert lab.api.get(kinds.GPU_NODE, "dead"), "the outage was timed by the node's clock"
    lab.api.delete(kinds.GPU_NODE, "dead")  # in place of waiting 5 minutes
    wait_for(lambda: any("other stacks declare: desk" in str(line) for line in output), "the destroy to name the pool")
    assert on_vfio(lab, "desk-1")
    assert lab.pods("controller")

    second.destroy()
    destroy.join()
    assert output[-1].summary.result == "succeeded"
    for name, drivers in original_drivers.items():
        assert lab.nodes[name].host.drivers() == drivers
        assert our_marks(lab, name) == []
    assert lab.api.get(kinds.NAMESPACE, names.DEFAULT_NAMESPACE) is None
    assert lab.api.get(kinds.GPU_NODE, "hgx-1") is None

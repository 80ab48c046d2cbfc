"""Updates that must fail, with the node's own reason, and pass once it is mended. The tests run in order."""

import json

import pytest
from pulumi import automation

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import IMAGE, diagnostics, on_vfio, our_marks, pool, pool_status, settled

pytestmark = pytest.mark.lab

HGX = {"example.com/pool": "hgx"}
SECRET_IMAGE = "registry.example.com/hush-hush/gpu-fabric:0.2.0"


@pytest.fixture(scope="module")
def stack(stacks):
    return stacks.new("failures")


def test_every_mistake_fails_the_preview_without_a_traceback(stack):
    stack.declare([pool("hgx", devices={"ids": ["10de-2330"]}), {"name": "hgx", "nodeSelectr": {"a": "b"}}], wiat="x")
    with pytest.raises(automation.CommandError) as caught:
        stack.preview()
    shown = diagnostics(str(caught.value))
    for expected in ("4 mistakes", "did you mean wait?", "pools[0].devices.ids[0]", "did you mean nodeSelector?"):
        assert expected in shown
    assert "Traceback" not in shown


def test_a_node_without_an_iommu_fails_the_update_until_it_is_mended(lab, stack):
    lab.add_node("good", "hgx-h100", HGX)
    lab.add_node("bad", "hgx-h100", HGX, iommu=False)
    shown = stack.declare([pool("hgx")]).failing_up()

    assert "node bad: NoIommu" in shown
    assert "intel_iommu=on" in shown
    assert "Traceback" not in shown
    assert lab.nodes["bad"].host.writes() == []
    assert "node bad: NoIommu" in diagnostics(stack.preview().stdout)  # and the preview itself passes

    lab.reboot("bad", iommu=True)
    stack.up()
    settled(lab, "hgx", ready=2)
    assert len(on_vfio(lab, "bad")) == 12


def test_another_namespace_is_refused_at_preview(stack):
    with pytest.raises(automation.CommandError, match="installed in the namespace gpu-fabric"):
        stack.declare([pool("hgx")], namespace="elsewhere").preview()
    stack.declare([pool("hgx")])


def test_a_second_owner_is_refused_before_it_adopts_anything(stacks):
    intruder = stacks.new("intruder").declare([])
    assert "already installed by GpuPassthroughCluster 'gpus' in stack failures/test" in intruder.failing_up()
    held = [resource["type"] for resource in intruder.raw.export_stack().deployment["resources"]]
    assert [kind for kind in held if kind.startswith("kubernetes:")] == []


def test_an_agent_that_cannot_start_fails_the_update_and_halts_the_rollout(lab, stack):
    writes = {name: lab.nodes[name].host.writes() for name in ("good", "bad")}
    lab.nodes["bad"].broken_images.add(SECRET_IMAGE)
    (untouched,) = lab.pods("agent", "good")
    stack.raw.set_config("image", automation.ConfigValue(SECRET_IMAGE, secret=True))
    shown = stack.failing_up()

    assert "node bad: AgentCannotStart" in shown
    assert "ImagePullBackOff" in shown
    assert "node good: RolloutHalted" in shown
    assert lab.pods("agent", "good") == [untouched]

    lab.nodes["bad"].broken_images.clear()
    settled(lab, "hgx", ready=2)
    stack.up()
    assert {pod.obj["spec"]["containers"][0]["image"] for pod in lab.pods("agent")} == {SECRET_IMAGE}
    assert {name: lab.nodes[name].host.writes() for name in writes} == writes


def test_a_secret_image_is_nowhere_in_the_state(lab):
    state = [path.read_text() for path in (lab.folder / "state").rglob("test*.json")]
    assert any("gpus-agent" in text for text in state)
    assert not any("hush-hush" in text for text in state)


def test_an_interrupted_destroy_names_the_vm_and_can_be_run_again(lab, stack):
    lab.start_workload("tenant", {"gpu-fabric.io/hgx": 1}, "good")
    wait_for(lambda: lab.workload_phase("tenant") == "Running", "the workload")
    held = lab.nodes["good"].host.writes()
    deployment = stack.raw.export_stack()
    for resource in deployment.deployment["resources"]:  # as if it had been created with a short timeout
        if resource["type"].endswith(":GpuPool") and resource.get("customTimeouts"):
            resource["customTimeouts"]["delete"] = 12
    stack.raw.import_stack(deployment)

    with pytest.raises(automation.CommandError) as caught:
        stack.destroy()
    assert "default/tenant" in str(caught.value)
    assert lab.nodes["good"].host.writes() == held
    assert "default/tenant" in json.dumps(pool_status(lab, "hgx")["warnings"])
    wait_for(lambda: not on_vfio(lab, "bad"), "the idle node to be given back")

    shown = stack.declare([pool("hgx")], image=IMAGE).failing_up()
    assert "it is being deleted" in shown
    assert "pulumi up --refresh" in shown

    lab.stop_workload("tenant")
    stack.destroy()
    assert (on_vfio(lab, "good"), our_marks(lab, "good")) == ([], [])
    assert lab.nodes["good"].host.unplug_requests() == []
    assert lab.api.get(kinds.GPU_POOL, "hgx") is None

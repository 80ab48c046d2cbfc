"""A pool that an earlier release stored and this one refuses, through Pulumi."""

import pytest
from pulumi import automation

from gpu_fabric.kube import kinds
from tests.e2e.stacks import IMAGE, node_status, our_marks, pool_status, settled

pytestmark = pytest.mark.lab

WHY = "NVIDIA builds no driver image for Amazon Linux"
# Only the pool and its policy together break the rule. `earlier` stands for a release that lacked it.
PROGRAM = """
import pulumi
from gpu_fabric.spec.support import table
from pulumi_gpu_fabric import FabricManagerPolicy, GpuPassthroughCluster

config = pulumi.Config()
options = {"timeout_seconds": 120}
if config.get_bool("earlier"):
    table.SECTIONS, options["wait"] = {}, "accepted"
pool = {
    "name": "hgx",
    "node_selector": {"example.com/pool": "hgx"},
    "node_image": {"os": config.require("os")},
}
cluster = GpuPassthroughCluster("gpus", image=config.require("image"), pools=[pool], **options)
driver = {"version": "595.91.07", "os": "ubuntu24.04", "image": config.get("driver")}
# By an output that waits for the pool's status.
FabricManagerPolicy("policy", pool=cluster.pools["hgx"]["name"], mode="shared-nvswitch", driver=driver, **options)
"""


def test_it_keeps_its_node_and_can_be_mended_or_destroyed(lab, stacks):
    lab.add_node("hgx", "hgx-h100", {"example.com/pool": "hgx"}, nvidia_driver=False)
    stack = stacks.new("refused", PROGRAM)

    def declare(os, **keys):
        stack.configure(image=IMAGE, os=os, **keys)
        return stack

    def refused():
        declare("al2023", earlier=True).up()
        errors = settled(lab, "hgx")["errors"]
        assert [(each.partition(":")[0], WHY in each) for each in errors] == [("InvalidPool", True)]

    declare("ubuntu").up()
    before = lab.api.get(kinds.GPU_NODE, "hgx")["spec"], our_marks(lab, "hgx")
    refused()
    assert (lab.api.get(kinds.GPU_NODE, "hgx")["spec"], our_marks(lab, "hgx")) == before
    assert node_status(lab, "hgx")["phase"] == "Ready"

    # The policy reads the stored pool, which the preview has not changed.
    assert WHY in declare("ubuntu").preview().stdout
    stack.up()
    assert pool_status(lab, "hgx")["phase"] == "Ready"

    # The pool's own reading of its status must let the update get as far as the policy.
    refused()
    assert WHY in declare("al2023", driver="nvcr.io/nvidia/driver:595.91.07-ubuntu24.04").up().stdout
    assert pool_status(lab, "hgx")["phase"] == "Ready"

    refused()
    declare("al2023")
    with pytest.raises(automation.CommandError, match=WHY):
        stack.up()
    stack.destroy()
    assert our_marks(lab, "hgx") == []

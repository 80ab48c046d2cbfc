"""`construct` against Pulumi's mocks. tests/e2e/test_yaml_stack.py has it behind the real engine."""

import pulumi
import pytest

from pulumi_gpu_fabric._provider import ComponentProvider
from tests.components.test_components import run  # noqa: F401

CLUSTER = "gpu-fabric:index:GpuPassthroughCluster"


@pytest.mark.parametrize("wrap", [dict, pulumi.Output.from_input], ids=["plain", "output"])
def test_inputs_as_the_engine_sends_them_give_children_and_outputs(run, wrap):  # noqa: F811
    def program():
        monitoring = {"alerts": True, "dashboard": True, "labels": wrap({"release": "stack"})}
        pools = [{"name": "a", "nodeSelector": {"pool": "a"}, "maxUnavailable": 2.0}]
        return (
            ComponentProvider()
            .construct("gpus", CLUSTER, {"image": "i", "monitoring": monitoring, "pools": pools})
            .state
        )

    engine = run(program)
    assert engine.result.keys() == {"namespace", "pools", "details", "status"}
    assert engine.result["pools"]["a"]["resources"]["gpus"] == "gpu-fabric.io/a"
    assert engine.inputs["gpus-pool-a-object"]["spec"]["maxUnavailable"] == 2
    for role in ("pod-monitor", "alert-rules", "dashboard"):
        assert engine.inputs[f"gpus-{role}"]["metadata"]["labels"]["release"] == "stack"


def test_a_type_that_is_not_in_the_schema_is_refused_by_name():
    with pytest.raises(pulumi.RunError, match=f"has no gpu-fabric:index:kata_pod; use one of {CLUSTER}"):
        ComponentProvider().construct("pod", "gpu-fabric:index:kata_pod", {})

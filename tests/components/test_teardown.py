"""Pulumi deletes in the reverse of what depends on what, and the deletion of our objects waits for their users."""

import pulumi
import pytest

import pulumi_gpu_fabric
from pulumi_gpu_fabric import DraDriver, FabricManagerPolicy, GpuPool, GpuQuota, GpuVirtualMachine, kata_pod
from tests.components.test_components import POOL, cluster, run  # noqa: F401

COMPONENTS = {
    each
    for each in (getattr(pulumi_gpu_fabric, name) for name in pulumi_gpu_fabric.__all__)
    if isinstance(each, type) and issubclass(each, pulumi.ComponentResource)
}
INSTALLATION, HGX = "gpus-installation", "gpus-pool-hgx-object"
SPARE = {"name": "spare", "node_selector": {"a": "b"}}


def use(name, value):
    pulumi.CustomResource("test:index:User", name, {"value": value})


def outputs_of(component):
    return {name for name, value in vars(component).items() if isinstance(value, pulumi.Output)} - {"urn", "id"}


def explicit(name):
    return pulumi.ResourceOptions(provider=pulumi.ProviderResource("kubernetes", name))


@pytest.mark.parametrize("wait", ["ready", "accepted"])
def test_whatever_uses_any_output_goes_before_the_objects_behind_it(run, wait):  # noqa: F811
    expected = {}

    def program():
        gpus = cluster(POOL, wait=wait)
        behind = {
            gpus: {HGX, INSTALLATION},
            GpuPool("spare", **SPARE, wait=wait): {"spare-object", INSTALLATION},
            FabricManagerPolicy("policy", pool="hgx", wait=wait): {"policy-object", HGX},
            DraDriver("dra", pool="hgx", wait=wait): {"dra-object", "policy-object", HGX},
            GpuVirtualMachine("vm", pool=gpus.pools["hgx"], image="disk"): {"vm-virtual-machine", HGX},
            GpuQuota("share", namespace="team", gpus={"hgx": 1}): {"share-quota", HGX},
        }
        assert set(map(type, behind)) == COMPONENTS
        for component, objects in behind.items():
            assert outputs_of(component)
            for output in outputs_of(component):
                name = f"{type(component).__name__}.{output}"
                use(name, getattr(component, output))
                expected[name] = objects

    engine = run(program)
    # The controller's pull Secret goes there, so this one output must not wait for the controller.
    del expected["GpuPassthroughCluster.namespace"]
    assert engine.waits_for("GpuPassthroughCluster.namespace") == {"gpus-namespace"}
    assert {name: objects & engine.waits_for(name) for name, objects in expected.items()} == expected


@pytest.mark.parametrize("cluster_first", [True, False])
@pytest.mark.parametrize("wrap", [str, pulumi.Output.from_input], ids=["text", "output"])
def test_what_only_names_a_pool_goes_before_it_in_whichever_order_it_is_declared(run, cluster_first, wrap):  # noqa: F811
    steps = [
        lambda: cluster(POOL),
        lambda: GpuPool("spare", **SPARE, workload="container", fabric_manager={}),
        lambda: FabricManagerPolicy("policy", pool=wrap("hgx"), driver={"image": "driver:1"}),
        lambda: DraDriver("dra", pool=wrap("spare"), enabled=True),
    ]
    engine = run(lambda: [step().status for step in (steps if cluster_first else steps[::-1])])
    for prefix, needed in {"spare-": INSTALLATION, "policy-": HGX, "dra-": "spare-object"}.items():
        children = [name for name, inputs in engine.inputs.items() if name.startswith(prefix) and "kind" in inputs]
        assert len(children) > 3
        assert [name for name in children if needed not in engine.waits_for(name)] == []
    assert "spare-object" not in engine.waits_for("policy-object")


def test_a_guest_goes_before_its_pools_attachments_though_it_took_the_pools_own_output(run):  # noqa: F811
    def program():
        prod = explicit("prod")
        gpus = cluster(POOL, SPARE | {"workload": "kata"}, opts=prod)
        GpuVirtualMachine("vm", pool=gpus.pools["hgx"], image="disk", opts=prod)
        use("pod", kata_pod(pool=gpus.pools["spare"], image="app"))
        FabricManagerPolicy("of-hgx", pool=gpus.pools["hgx"]["name"], opts=prod)
        FabricManagerPolicy("of-spare", pool="spare", opts=prod)

    engine = run(program)
    policies = {"of-hgx-object", "of-spare-object"}
    assert policies & engine.waits_for("vm-virtual-machine") == {"of-hgx-object"}
    assert policies & engine.waits_for("pod") == {"of-spare-object"}


def test_another_provider_is_another_cluster_unless_it_was_given_this_ones_namespace(run):  # noqa: F811
    def program():
        gpus = cluster(opts=explicit("prod"))
        GpuPool("here", **SPARE, namespace=gpus.namespace, opts=explicit("prod-again"))
        GpuPool("elsewhere", **SPARE, opts=explicit("staging"))

    engine = run(program)
    assert INSTALLATION in engine.waits_for("here-object")
    assert "gpus-namespace" not in engine.waits_for("elsewhere-object")

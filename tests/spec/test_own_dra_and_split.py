"""What a declaration alone says about our DRA driver, and about containers beside VMs."""

import pytest

from gpu_fabric.manifests.publishers import device_plugin_objects, dra_objects
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import SpecError, needs, roles
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.spec.declarations import DRA, OWN_DRA, SHARED, pool

H100 = {"devices": {"ids": ["10de:2330"]}}
L40S = {"devices": {"ids": ["10de:26b9"]}}


@pytest.mark.parametrize(
    ("keys", "publisher", "binder"),
    [
        (OWN_DRA, "gpu-fabric-dra", "agent"),
        (DRA | {"dra": {"enabled": True, "driver": "GPU-Fabric"}}, "gpu-fabric-dra", "agent"),
        (DRA | {"dra": {"enabled": True, "driver": "nvidia"}}, "dra", "publisher"),
        (DRA | {"dra": {"driver": "gpu-fabric"}}, "none", "agent"),
        ({"dra": OWN_DRA["dra"]}, "device-plugin", "agent"),
    ],
)
def test_the_driver_is_chosen_only_where_dra_publishes(keys, publisher, binder):
    assert (roles.publisher(pool(**keys)), roles.binder(pool(**keys))) == (publisher, binder)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (OWN_DRA | {"workload": "kata"}, "cannot serve the workload kata"),
        (OWN_DRA | {"workload": "container"}, "which a container cannot use"),
        (DRA | {"containerGpus": 1}, "needs a VM pool with our device plugin or our DRA driver"),
        ({"workload": "container", "containerGpus": 1}, "needs a VM pool with our device plugin"),
        (H100 | {"containerGpus": 4}, "set fabricManager.mode to shared-nvswitch"),
        (SHARED | {"containerGpus": 3}, "write one of 0, 1, 2, 4"),
        (SHARED | OWN_DRA | {"containerGpus": 8}, "write one of 0, 1, 2, 4"),
        (SHARED | {"containerGpus": 4, "devicePlugin": {"partitions": [4, 1]}}, "write one of 0, 1, 2, or list fewer"),
        ({"containerGpus": 2, "devices": {"count": 2}}, "leaves none of a node's 2 GPUs"),
        ({"containerGpus": 1, "devices": {"addresses": ["0000:3b:00.0"]}}, "leaves none of a node's 1 GPUs"),
        (L40S | {"containerGpus": 1, "nodeImage": {"os": "ubuntu", "vfioIds": ["10de:26b9"]}}, "an ID pins every GPU"),
        ({"containerGpus": -1}, "containerGpus"),
        ({"containerGpus": True}, "containerGpus"),
    ],
)
def test_what_can_never_work_is_refused_with_the_fix(keys, said):
    with pytest.raises(SpecError) as caught:
        pool(**keys)
    (problem,) = caught.value.problems
    assert said in str(problem)


def test_keys_of_nvidias_driver_are_said_to_go_unused():
    spec = pool(**DRA | {"dra": OWN_DRA["dra"] | {"version": "v0.5.0", "standardDeviceClasses": True}})
    assert [each.path for each in spec.warnings()] == [("dra", "version"), ("dra", "standardDeviceClasses")]


def test_a_split_counts_towards_a_layout_and_takes_the_keys_of_nvidias_plugin():
    plugin = {"partitions": [2, 2], "runtimeClassName": "nvidia"}
    assert list(pool(**SHARED, containerGpus=4, devicePlugin=plugin).warnings()) == []
    assert len(list(pool(**SHARED, devicePlugin=plugin).warnings())) == 2


def test_only_a_split_pool_of_cards_needs_nvidias_driver():
    assert [needs.needs_nvidia_driver(pool(**L40S, containerGpus=n)) for n in (None, 0, 1)] == [False, False, True]


def test_a_switch_to_our_driver_keeps_the_rights_of_nvidias():
    before, after = (dra_objects(pool(**keys), DeploymentOptions()) for keys in (DRA, OWN_DRA))
    assert {role for role in before if before[role] != after.get(role)} == {"daemonset", "device-class"}


def test_the_plugin_for_a_share_does_not_roll_over_that_of_a_container_pool():
    pools = (pool(workload="container"), pool(containerGpus=1))
    named = [device_plugin_objects(each, DeploymentOptions())["device-plugin"]["metadata"]["name"] for each in pools]
    assert len(set(named)) == 2
    assert named == [resolve(each).groups[-1].daemon_set for each in pools]

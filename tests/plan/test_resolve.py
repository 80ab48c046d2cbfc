from typing import get_args

import pytest

from gpu_fabric.manifests.pool import dra_driver_objects, policy_objects, pool_objects
from gpu_fabric.plan.publishers import PUBLISHERS
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import PoolSpec, names
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.publishing import Publisher
from tests.spec.declarations import DRA, dra_pool, pool

DRIVER = {"fabricManager": {"driver": {"version": "595.91.07", "os": "ubuntu24.04"}}}


def test_every_publisher_has_its_traits():
    assert set(PUBLISHERS) == set(get_args(Publisher))


@pytest.mark.parametrize("declare", [pool, dra_pool])
def test_the_plan_names_daemon_sets_that_the_manifests_make(declare):
    spec, options = declare(workload="container", **DRIVER), DeploymentOptions()
    groups = [pool_objects(spec, options), policy_objects(spec.name, spec.fabric_manager, options, inline=True)]
    groups += [dra_driver_objects(spec, options, inline=True)] if spec.dra else []
    made = {
        obj["metadata"]["name"]: obj["metadata"]["labels"][names.COMPONENT_LABEL]
        for group in groups
        for obj in group.values()
        if obj["kind"] == "DaemonSet"
    }
    plan = resolve(spec)
    assert made[plan.primary.daemon_set] == plan.primary.publisher.pod_component
    assert made[plan.fabric.daemon_set] == "driver"


def test_a_stored_pool_that_the_rules_now_refuse_still_resolves():
    data = {"name": "hgx", "nodeSelector": {"a": "b"}} | DRA | {"dra": {"enabled": True, "version": "v0.3.0"}}
    assert resolve(PoolSpec.parse(data, provisional=True)).primary.dra.image.endswith(":v0.3.0")

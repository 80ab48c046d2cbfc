"""Quotas, typed outputs and warnings, against Pulumi's mocks."""

import json
from pathlib import Path

import pulumi
import pytest

from gpu_fabric.spec import PoolSpec
from pulumi_gpu_fabric import FabricManagerPolicy, GpuQuota, GpuVirtualMachine, PoolDetails, pool_named
from pulumi_gpu_fabric._component import describe
from tests.components.test_components import FULL, POOL, SETTLED, cluster, run  # noqa: F401

SCHEMA = json.loads((Path(__file__).parents[2] / "components/pulumi_gpu_fabric/schema.json").read_text())
DESK = {"name": "desk", "node_selector": {"example.com/pool": "desk"}}


@pytest.mark.parametrize(
    "program",
    [lambda: cluster(POOL, DESK).pools["hgz"], lambda: pool_named({"hgx": {}, "desk": {}}, "hgz")],
    ids=["output", "reference"],
)
def test_a_mistyped_pool_gives_the_names_there_are(run, program):  # noqa: F811
    with pytest.raises(pulumi.RunError, match=r"^there is no pool hgz; did you mean hgx\? The pools are desk, hgx$"):
        run(program)


def test_the_types_describe_exactly_what_pools_export():
    pools = [
        POOL | {"wholeBoard": True, "devices": {"ids": ["10de:2330"]}, "nodeImage": {"os": "ubuntu"}},
        POOL | {"devices": {"ids": ["10de:2342"]}},
        POOL | {"fabricManager": {"mode": "shared-nvswitch"}, "containerGpus": 4},
        FULL,
    ]
    exported = [describe(PoolSpec.parse(each)) for each in pools]
    assert set().union(*exported) == PoolDetails.__annotations__.keys()
    assert set.intersection(*map(set, exported)) == PoolDetails.__required_keys__
    assert set().union(*(each["resources"] for each in exported)) == set(
        SCHEMA["types"]["gpu-fabric:index:PoolResources"]["properties"]
    )
    details = SCHEMA["resources"]["gpu-fabric:index:GpuPassthroughCluster"]["properties"]["details"]
    assert details["additionalProperties"] == {"$ref": "#/types/gpu-fabric:index:PoolDetails"}


def test_a_quota_comes_after_its_pool_and_before_a_vm_that_takes_its_namespace(run):  # noqa: F811
    def program():
        quota = GpuQuota("share", namespace="team", gpus={"hgx": 4}, sizes=[2, 1])
        pools = cluster(POOL, quotas=[{"namespace": "other", "gpus": {"hgx": 2}}]).pools
        GpuVirtualMachine("vm", pool=pools["hgx"], image="disk", namespace=quota.namespace, ssh_keys=["ssh-rsa AAAA"])

    engine = run(program)
    assert engine.inputs["share-quota"]["spec"]["hard"]["requests.gpu-fabric.io/hgx-x2"] == "4"
    assert engine.inputs["gpus-quota-other-quota"]["spec"]["hard"]["requests.gpu-fabric.io/hgx"] == "2"
    assert "gpus-pool-hgx-object" in engine.waits_for("share-quota")
    assert {"share-totals-policy-binding", "vm-ssh-keys"} <= engine.waits_for("vm-virtual-machine")


def test_a_namespace_has_one_quota(run):  # noqa: F811
    with pytest.raises(pulumi.RunError, match="the GpuQuota of namespace team is declared twice"):
        run(lambda: [GpuQuota(name, namespace="team", gpus={}).namespace for name in "ab"])


def test_a_warning_is_said_once_and_an_accepted_one_not_at_all(run):  # noqa: F811
    status = SETTLED | {"warnings": ["node a: PartOfABoard: again", "NoNodes: none"]}

    def logs(**keys):
        def program():
            cluster(POOL | {"devices": {"ids": ["10de:2330"]}}, **keys)
            return FabricManagerPolicy("policy", pool="hgx", **keys).status

        return run(program, status=status).logs

    assert [line.rpartition(" ")[2] for line in logs()] == ["[part-of-a-board]", "[no-nodes]", "[no-publisher]"]
    assert logs(accept_warnings=["part-of-a-board", "no-nodes", "no-publisher"]) == []


def test_all_pools_lie_on_one_level_of_pulumis_deletion_and_go_before_the_installation(run):  # noqa: F811
    shared = {"mode": "shared-nvswitch"}
    others = {
        "jobs": {"workload": "container"},
        "hosted": {"fabric_manager": shared},
        "split": {"fabric_manager": shared, "container_gpus": 4},
        "claimed": {"dra": {"driver": "gpu-fabric"}},
        "whole": {"whole_board": True},
        "bare": {"device_plugin": {"enabled": False}},
    }
    pools = [FULL, DESK, *({"name": name, "node_selector": {"pool": name}} | keys for name, keys in others.items())]
    engine = run(lambda: cluster(*pools).status)

    def level(name):
        request = engine.requests.get(name)
        needs = [urn.rpartition("::")[2] for urn in (*request.dependencies, request.parent)] if request else []
        return levels.setdefault(name, 1 + max((levels.get(each) or level(each) for each in needs), default=0))

    levels = {}
    assert len({level(f"gpus-pool-{name}-object") for name in ("hgx", "desk", *others)}) == 1
    ours = [name for name in engine.requests if name.endswith("-object")]
    assert {"gpus-pool-hosted-fabric-object", "gpus-pool-claimed-dra-object"} < set(ours)
    for name in ours:
        assert any(urn.endswith("::gpus-installation") for urn in engine.requests[name].dependencies), name

import pytest
from pydantic import ValidationError

from gpu_fabric.spec import ClusterSpec, PoolSpec, SpecError

POOL = {"name": "hgx", "nodeSelector": {"example.com/pool": "hgx"}}


def mistakes(**arguments):
    with pytest.raises(SpecError) as caught:
        ClusterSpec.parse({"image": "gpu-fabric:1"} | arguments)
    return [str(problem) for problem in caught.value.problems]


@pytest.mark.parametrize(
    ("keys", "where", "fix"),
    [
        ({"workloud": "kata"}, "pools[0].workloud", "did you mean workload?"),
        ({"zzz": 1}, "pools[0].zzz", "use one of nodeSelector, workload"),
        ({"node_selector": {"a": "b"}}, "pools[0].node_selector", "repeats the key nodeSelector"),
        ({"workload": "vm"}, 'pools[0].workload = "vm"', "'kubevirt', 'kata' or 'container'"),
        ({"devices": {"ids": ["2330"]}}, 'pools[0].devices.ids[0] = "2330"', "such as 10de:2330"),
        ({"devices": {"ids": ["8086:1234"]}}, "pools[0].devices.ids", "IDs start with 10de:"),
        ({"devices": {"ids": []}}, "pools[0].devices.ids = []", "leave it out"),
        ({"devices": {"ids": "10de:2330"}}, "pools[0].devices.ids", "write a list"),
        ({"devices": {"addresses": ["3b:00"]}}, "pools[0].devices.addresses[0]", "such as 0000:3b:00.0"),
        ({"devices": {"ids": ["10de:2330"], "addresses": ["3b:00.0"]}}, "pools[0].devices", "not both"),
        ({"nodeSelector": {}}, "pools[0].nodeSelector = {}", "name a label of the GPU nodes"),
        ({"nodeSelector": None}, "pools[0].nodeSelector", "is required"),
        ({"nodeSelector": {"gpu-fabric.io/pool": "hgx"}}, "pools[0].nodeSelector", "a label of your own"),
        ({"nodeSelector": {"a": "x' || true"}}, "pools[0].nodeSelector.a", "is not a label value"),
        ({"nodeSelector": {"a": ["b"]}}, "pools[0].nodeSelector.a", "write text"),
        ({"name": "HGX pool"}, 'pools[0].name = "HGX pool"', "lower-case letters"),
        ({"maxUnavailable": 0}, "pools[0].maxUnavailable = 0", "greater than or equal to 1"),
        ({"maxUnavailable": "10%"}, "pools[0].maxUnavailable", "write a whole number"),
        ({"maxFailed": True}, "pools[0].maxFailed", "write a whole number"),
    ],
)
def test_a_mistake_gives_its_path_and_the_fix(keys, where, fix):
    (message,) = mistakes(pools=[POOL | keys])
    assert message.startswith(where)
    assert fix in message


def test_mistakes_are_reported_together_in_the_order_of_the_pools():
    pools = [{"name": "a", "nodeSelectr": {"a": "b"}}, {"name": "a", "nodeSelector": {}, "devices": {"ids": ["x"]}}]
    paths = [message.split(":")[0].split(" = ")[0] for message in mistakes(pools=pools, wait="soon")]
    assert paths == [
        "wait",
        "pools[0].nodeSelectr",
        "pools[1].name",
        "pools[1].nodeSelector",
        "pools[1].devices.ids[0]",
    ]


def test_a_namespace_that_a_destroy_must_not_delete_is_refused():
    assert "belongs to Kubernetes" in mistakes(namespace="kube-system")[0]


def test_spellings_and_order_make_no_difference():
    typed = {
        "Name": "hgx",
        "NODE_SELECTOR": {"b": True, "a": 8.0},
        "workload": "KubeVirt",
        "max-unavailable": 2.0,
        "devices": {"addresses": ["C3:00.0", "00000000:1B:00.0", "1b:00.0"]},
    }
    clean = {"name": "hgx", "nodeSelector": {"a": "8", "b": "true"}, "maxUnavailable": 2}
    clean["devices"] = {"addresses": ["0000:1b:00.0", "0000:c3:00.0"]}
    parsed = [ClusterSpec.parse({"image": "i", "pools": [pool]}) for pool in (typed, clean)]
    assert parsed[0].to_data() == parsed[1].to_data()
    assert ClusterSpec.parse(parsed[0].to_data()) == parsed[0]


def test_overlapping_selectors_warn():
    cluster = ClusterSpec.parse({"image": "i", "pools": [POOL, POOL | {"name": "twin"}]})
    assert [str(each).split(";")[0] for each in cluster.warnings()] == [
        "pools[1].nodeSelector: overlaps the selector of pool hgx"
    ]


@pytest.mark.parametrize("context", [{"user": "me"}, {"provisional": True}, True])
def test_a_callers_own_pydantic_context_skips_no_rule(context):
    data = POOL | {"workload": "kata", "devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
    with pytest.raises(ValidationError, match="cannot serve the workload kata"):
        PoolSpec.model_validate(data, context=context)
    assert PoolSpec.parse(data, provisional=True).workload == "kata"

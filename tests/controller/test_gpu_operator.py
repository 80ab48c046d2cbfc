import copy

import jsonschema
import pytest
import yaml

from gpu_fabric.controller import gpu_operator
from gpu_fabric.spec import PoolSpec

PROXY = {"name": "HTTPS_PROXY", "value": "http://proxy.example.com"}
THEIR_LEVEL = {"name": "NVFM_CONFIG_LOG_LEVEL", "value": "3"}
DRIVER = {"nvidia.com/gpu.deploy.driver": "true", "gpu-fabric.io/pool": "hgx"}
NODES = {"a": {"pool": "hgx"} | DRIVER, "b": {"pool": "hgx"} | DRIVER, "cpu": {}}


def pool(name="hgx", **settings):
    fabric_manager = {"mode": "shared-nvswitch", "driver": {"source": "gpu-operator"}} | settings
    publishing = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
    return PoolSpec.parse({"name": name, "nodeSelector": {"pool": name}, "fabricManager": fabric_manager} | publishing)


def cluster_policy(**driver):
    metadata = {"name": "cluster-policy", "resourceVersion": "7", "annotations": {"theirs": "kept"}}
    return {"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": metadata, "spec": {"driver": driver}}


def nvidia_driver(name, **spec):
    metadata = {"name": name, "resourceVersion": "7", "annotations": {}}
    spec |= {"default": "nodeSelector" not in spec, "driverType": "gpu", "image": "driver"}
    return {"apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver", "metadata": metadata, "spec": spec}


def merged(target, patch):
    result = copy.deepcopy(target)
    for key, value in patch.items():
        if value is None:
            result.pop(key, None)
        else:
            result[key] = merged(result.get(key, {}), value) if isinstance(value, dict) else value
    return result


def settle(target, pools):
    (patch,) = gpu_operator.plan([target], pools, NODES).patches
    after = merged(target, patch.body)
    assert gpu_operator.plan([after], pools, NODES) == gpu_operator.Plan()
    return after, patch


def test_our_entries_are_added_changed_and_taken_back_exactly():
    original = cluster_policy(env=[THEIR_LEVEL, PROXY])
    first, patch = settle(original, [pool(logLevel="error")])
    assert [(e["name"], e["value"]) for e in first["spec"]["driver"]["env"]] == [
        ("NVFM_CONFIG_LOG_LEVEL", "2"),
        ("HTTPS_PROXY", "http://proxy.example.com"),
        ("NVFM_CONFIG_FABRIC_MODE", "1"),
        ("NVFM_CONFIG_FM_CMD_UNIX_SOCKET_PATH", "/run/nvidia-fabricmanager/socket"),
        ("NVFM_CONFIG_STATE_FILE_NAME", "/run/nvidia-fabricmanager/fabricmanager.state"),
    ]
    assert (patch.nodes, patch.body["metadata"]["resourceVersion"]) == (("a", "b"), "7")

    second, _ = settle(first, [pool()])
    assert second["spec"]["driver"]["env"][:2] == [THEIR_LEVEL, PROXY]
    last, patch = settle(second, [])
    assert last == original
    assert (patch.nodes, patch.pools) == (("a", "b"), ("hgx",))


def test_an_entry_added_meanwhile_outlives_our_release():
    edited, _ = settle(cluster_policy(), [pool()])
    edited["spec"]["driver"]["env"].append(PROXY)
    assert settle(edited, [])[0] == cluster_policy(env=[PROXY])


def test_the_default_mode_restarts_nothing():
    assert gpu_operator.plan([cluster_policy()], [pool(mode="full-passthrough")], NODES) == gpu_operator.Plan()


@pytest.mark.parametrize("nodes", [NODES | {"other": DRIVER}, {}])
def test_the_pools_own_driver_is_chosen_over_the_default(nodes):
    own = nvidia_driver("own", nodeSelector={"pool": "hgx"})
    objects = [cluster_policy(useNvidiaDriverCRD=True), nvidia_driver("default"), own]
    assert [patch.name for patch in gpu_operator.plan(objects, [pool()], nodes).patches] == ["own"]


def _annotated(text):
    return merged(cluster_policy(), {"metadata": {"annotations": {gpu_operator.ANNOTATION: text}}})


@pytest.mark.parametrize(
    ("objects", "pools", "nodes", "reason", "words"),
    [
        ([], [pool()], NODES, "OperatorDriverNotFound", "driver.source"),
        ([cluster_policy(enabled=False)], [pool()], NODES, "OperatorDriverNotFound", "driver.source"),
        ([cluster_policy()], [pool()], NODES | {"other": DRIVER}, "OperatorDriverShared", "such as other"),
        ([cluster_policy()], [pool(), pool("vm", logLevel="none")], NODES, "OperatorDriverShared", "hgx, vm"),
        ([_annotated("{")], [pool()], NODES, "OperatorRecordUnreadable", gpu_operator.ANNOTATION),
        ([_annotated('{"version": 2, "pools": [], "replaced": {}}')], [pool()], NODES, "OperatorRecordUnreadable", ""),
    ],
)
def test_refusals_change_nothing(objects, pools, nodes, reason, words):
    result = gpu_operator.plan(objects, pools, nodes)
    assert result.patches == []
    assert result.problems["hgx"].reason == reason
    assert words in result.problems["hgx"].message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "plural"), [(cluster_policy(), "clusterpolicies"), (nvidia_driver("d"), "nvidiadrivers")]
)
def test_the_patch_fits_the_operators_schema(upstream, target, plural):
    crd = yaml.load((upstream / f"upstream-crds/gpu-operator/nvidia.com_{plural}.yaml").read_text(), yaml.CSafeLoader)
    (version,) = crd["spec"]["versions"]
    assert target["apiVersion"] == f"nvidia.com/{version['name']}"
    schema, value = version["schema"]["openAPIV3Schema"], {"spec": settle(target, [pool()])[1].body["spec"]}
    while isinstance(value, dict):
        ((key, value),) = value.items()
        schema = schema["properties"][key]
    assert len(value) == 3
    jsonschema.validate(value, schema)


def test_our_entries_stay_where_taking_them_back_would_restart_the_driver_of_a_node_that_is_not_ours():
    edited, _ = settle(cluster_policy(), [pool()])
    (patch,) = gpu_operator.plan([edited], [], NODES | {"joined": {"nvidia.com/gpu.deploy.driver": "true"}}).patches
    after = merged(edited, patch.body)
    assert (after["spec"], patch.nodes) == (edited["spec"], ())
    assert gpu_operator.ANNOTATION not in after["metadata"]["annotations"]

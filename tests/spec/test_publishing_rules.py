import itertools
from pathlib import Path

import pytest

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.publishers import publisher_daemon_set_name
from gpu_fabric.spec import PoolSpec, SpecError, load_cluster, resources, roles
from gpu_fabric.spec.publishing import LAYOUTS
from tests.spec.declarations import SHARED, dra_pool, pool

NINE = [
    (None, None, "plugin"),
    (None, False, "plugin"),
    (None, True, "plugin"),
    (True, None, "plugin"),
    (True, False, "plugin"),
    (True, True, "plugin"),
    (False, None, "none"),
    (False, False, "none"),
    (False, True, "dra"),
]
H100 = {"devices": {"ids": ["10de:2330"]}}


def warned(spec, *section):
    return [str(warning) for warning in spec.warnings() if warning.path[: len(section)] == section]


def refusal(build, **keys):
    with pytest.raises(SpecError) as caught:
        build(**keys)
    (problem,) = caught.value.problems
    return str(problem)


@pytest.mark.parametrize(("plugin", "dra", "winner"), NINE)
@pytest.mark.parametrize("workload", ["kubevirt", "container"])
def test_each_of_the_nine_combinations_has_one_publisher(workload, plugin, dra, winner):
    spec = pool(workload=workload, devicePlugin={"enabled": plugin}, dra={"enabled": dra})
    expected = {
        ("kubevirt", "plugin"): ("device-plugin", "agent", None, "gpu-fabric.io/hgx"),
        ("kubevirt", "dra"): ("dra", "publisher", "gpu-fabric-dra-hgx", None),
        ("kubevirt", "none"): ("none", "agent", None, None),
        ("container", "plugin"): ("nvidia-device-plugin", "none", "gpu-fabric-plugin-hgx", "nvidia.com/gpu"),
        ("container", "dra"): ("dra", "none", "gpu-fabric-dra-hgx", None),
        ("container", "none"): ("none", "none", None, None),
    }[workload, winner]
    output = pool_output(spec)

    found = (output["publisher"], roles.binder(spec), publisher_daemon_set_name(spec), output["resources"].get("gpus"))
    assert found == expected
    assert ("deviceClass" in output) == (winner == "dra")
    assert any("is on too, and wins" in text for text in warned(spec)) == (winner == "plugin" and dra is True)
    assert any("nothing offers" in text for text in warned(spec)) == (winner == "none")


@pytest.mark.parametrize(
    ("given", "layout"),
    [("Flexible", "flexible"), ([1, 4, 1, 2], (4, 2, 1, 1)), (["4", " 4"], (4, 4)), ([8.0], (8,))],
)
def test_a_layout_is_read_however_it_is_written(given, layout):
    spec = pool(devicePlugin={"partitions": given})
    assert spec.device_plugin.partitions == layout
    assert PoolSpec.parse(spec.to_data()) == spec


def test_the_schema_lists_exactly_the_layouts_that_fit_a_board():
    fitting = {
        (8,) * a + (4,) * b + (2,) * c + (1,) * d
        for a, b, c, d in itertools.product(range(9), repeat=4)
        if 0 < 8 * a + 4 * b + 2 * c + d <= 8
    }
    assert sorted(LAYOUTS) == sorted(fitting)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"partitions": [4, 4, 1]}, "devicePlugin.partitions = [4, 4, 1]: adds up to 9 GPUs"),
        ({"partitions": [3]}, "the sizes are 1, 2, 4 and 8"),
        ({"partitions": [True]}, "the sizes are 1, 2, 4 and 8"),
        ({"partitions": [[1]]}, "the sizes are 1, 2, 4 and 8"),
        ({"partitions": []}, "write flexible, or a list"),
        ({"partitions": "4,2"}, "write flexible, or a list"),
        ({"partitions": [1] * 100_000}, "has 100000 partitions"),
        ({"resourceName": "h100"}, "write it like example.com/h100"),
        ({"resourceName": "example.com/a'b"}, "is not a resource name"),
        ({"resourceName": "example.com/" + "a" * 64}, "at most 63 characters"),
        ({"resourceName": "a" * 245 + "/b"}, "more than 244 characters"),
        ({"resourceName": "gpu.kubernetes.io/h100"}, "is reserved by Kubernetes"),
        ({"version": "0.20"}, "write all three numbers"),
    ],
)
def test_a_bad_device_plugin_setting_is_refused_with_its_fix(keys, expected):
    assert expected in refusal(pool, devicePlugin=keys)


def test_the_longest_names_still_fit_with_their_suffixes():
    named = pool(devicePlugin={"resourceName": "example.com/" + "a" * 54})
    assert max(len(name.partition("/")[2]) for name in resources.reserved(named).all()) == 63


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"name": "8gpu", "workload": "kata"}, "each start with a letter"),
        ({"workload": "container", "devicePlugin": {"resourceName": "a.io/b"}}, "offers nvidia.com/gpu"),
        ({"workload": "container", **H100}, "offers every GPU of a node"),
    ],
)
def test_what_a_device_plugin_cannot_honour_is_refused(keys, expected):
    assert expected in refusal(pool, **keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"workload": "kata"}, "dra.enabled = true: cannot serve the workload kata"),
        ({"nodeImage": {"os": "ubuntu", "vfioIds": ["10DE:2330"]}}, 'nodeImage.vfioIds = "10de:2330": pins a GPU'),
        ({"dra": {"version": "v25.12.0"}}, "v25.x came before it"),
        ({"dra": {"version": "0.3.9"}}, "is older than v0.4.0"),
        ({"dra": {"image": "mirror.example.com:5000/dra:v25.8.1"}}, "dra.image = "),
        ({"dra": {"version": "v0.4.1"}, **SHARED}, "knows no partitions"),
        ({"dra": {"image": "mirror.example.com/dra:v0.4.1"}, **SHARED}, "knows no partitions"),
        ({"dra": {"featureGates": {"DynamicMIG": True}}}, "stops a driver that serves VMs"),
        ({"dra": {"featureGates": {"PassthroughSupport": False}}}, "follows from the pool"),
        ({"dra": {"featureGates": {"MPSSupport": True}}}, "create Deployments"),
        ({"dra": {"featureGates": {"TimeSlicingSetting": True}}}, "did you mean TimeSlicingSettings?"),
        ({"dra": {"version": "v0.4.1", "featureGates": {"ConsumableShares": True}}}, "of driver v0.4.1"),
        ({"dra": {"featureGates": {"A=true,B": True}}}, "is not the name of a feature gate"),
        ({"dra": {"featureGates": {"DynamicMIG": True, "NVMLDeviceHealthCheck": True}}}, "turn one off"),
        ({"dra": {"driverRoot": "/run/../etc"}}, "is not an absolute path"),
        ({"dra": {"driverRoot": "/run/$(HOME)"}}, "is not an absolute path"),
        ({"workload": "container", **H100}, "use devices.addresses"),
    ],
)
def test_what_cannot_work_with_dra_is_refused(keys, expected):
    assert expected in refusal(dra_pool, **keys)


def test_kata_may_name_dra_while_the_device_plugin_wins():
    assert roles.publisher(pool(workload="kata", dra={"enabled": True})) == "device-plugin"


def test_an_audio_function_may_be_pinned_with_dra():
    spec = dra_pool(dra={"version": "0.4.1"}, nodeImage={"os": "ubuntu", "vfioIds": ["10de:1aef"]})
    assert warned(spec, "dra") == []


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (lambda: dra_pool(), "leaves it driverless"),
        (lambda: dra_pool(nodeImage={"os": "ubuntu", "vfioIds": ["10de:1aef"]}), "leaves it driverless"),
        (lambda: dra_pool(dra={"version": "v0.4.1"}), "binds only the GPU function"),
        (lambda: dra_pool(dra={"version": "v1.2.0", "featureGates": {"New": True}}, **H100), "deployed like v0.5"),
        (lambda: dra_pool(dra={"version": "v0.5.0", "image": "a.io/dra:v0.4.1"}, **H100), "make the two agree"),
        (lambda: pool(devicePlugin={"partitions": [4, 2]}, **SHARED), "leaves 2 of a board's 8 GPUs unused"),
        (lambda: pool(devicePlugin={"partitions": [8]}), "has no effect until"),
        (lambda: pool(devicePlugin={"image": "a.io/plugin:1"}), "it is for container pools"),
        (lambda: pool(devicePlugin={"resourceName": "nvidia.com/gpu"}), "cannot use a GPU on vfio"),
    ],
)
def test_a_surprise_gets_one_warning(spec, expected):
    (warning,) = warned(spec(), "dra") + warned(spec(), "devicePlugin")
    assert expected in warning


@pytest.mark.parametrize("keys", [SHARED, H100, {"workload": "container"}])
def test_no_audio_warning_where_no_card_has_audio_or_none_is_rebound(keys):
    assert warned(dra_pool(**keys), "dra") == []


@pytest.mark.parametrize("pci_id", ["10de:27b8", "10de:20f1", "10de:20b5", "10de:2348", "10de:20f3"])
def test_naming_a_card_without_audio_silences_the_audio_warning(pci_id):
    assert warned(dra_pool(devices={"ids": [pci_id]}), "dra", "version") == []


def test_one_unknown_card_keeps_the_audio_warning():
    (warning,) = warned(dra_pool(devices={"ids": ["10de:27b8", "10de:2684"]}), "dra")
    assert "audio function" in warning


def test_a_name_that_would_mean_two_things_is_a_clash():
    (clash,) = resources.clashes([pool("a"), pool("b"), pool("a-x2")])
    assert (clash.pool, clash.other, clash.path) == ("a-x2", "a", ("devicePlugin", "resourceName"))
    assert "gpu-fabric.io/a-x2" in clash.message


def test_pools_share_a_name_only_with_the_same_partitions():
    name = {"resourceName": "example.com/h100"}
    pools = [pool("a", devicePlugin=name), pool("b", devicePlugin=name)]
    assert list(resources.clashes(pools)) == []

    (clash,) = resources.clashes([*pools, pool("c", devicePlugin=name | {"partitions": [4, 4]})])
    assert (clash.pool, clash.other, clash.path) == ("c", "a", ("devicePlugin", "partitions"))


def test_only_one_pool_may_own_the_standard_device_classes():
    owning = {"standardDeviceClasses": True}
    (clash,) = resources.clashes([dra_pool("a", owning), dra_pool("b"), dra_pool("c", owning)])
    assert (clash.pool, clash.other) == ("c", "a")


@pytest.mark.parametrize(
    ("stack", "expected"),
    [("dra", ["dra"]), ("kata", ["device-plugin"]), ("containers", ["nvidia-device-plugin", "dra"])],
)
def test_the_example_stacks_have_their_publishers_and_no_warning(stack, expected):
    cluster = load_cluster(Path(__file__).parents[2] / f"stacks/Pulumi.{stack}.yaml")
    assert [roles.publisher(each) for each in cluster.pools] == expected
    assert list(cluster.warnings()) == []

import pytest

from gpu_fabric.fabric import paths
from gpu_fabric.manifests.publishers import device_plugin_objects, dra_mismatch, dra_objects
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.spec.declarations import SHARED, dra_pool, pool

PLACEMENT = DeploymentOptions()
CONTAINER_DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
VM_GATES = "DeviceMetadata=true,PassthroughSupport=true"
PARTITION_GATES = "DeviceMetadata=true,FabricManagerPartitioning=true,PassthroughSupport=true"


def pod_of(spec):
    return dra_objects(spec, PLACEMENT)["daemonset"]["spec"]["template"]["spec"]


def env_of(container):
    return {entry["name"]: entry.get("value") for entry in container["env"]}


def on_host(pod, container, path):
    """Where a path inside a container is on the node."""
    volumes = {volume["name"]: volume["hostPath"]["path"] for volume in pod["volumes"]}
    (mount,) = [each for each in container["volumeMounts"] if f"{path}/".startswith(f"{each['mountPath']}/")]
    return (volumes[mount["name"]].rstrip("/") + path.removeprefix(mount["mountPath"])) or "/"


@pytest.mark.parametrize(
    ("keys", "gates", "root"),
    [
        ({}, VM_GATES, "/"),
        (SHARED, PARTITION_GATES, "/"),
        ({"fabricManager": {"driver": CONTAINER_DRIVER}}, VM_GATES, "/run/nvidia/driver"),
        ({"fabricManager": {"driver": {"source": "gpu-operator"}}}, VM_GATES, "/run/nvidia/driver"),
        ({"nodeImage": {"os": "talos"}}, VM_GATES, "/usr/local"),
        ({"dra": {"driverRoot": "/home/kubernetes/bin/nvidia/"}}, VM_GATES, "/home/kubernetes/bin/nvidia"),
        ({"workload": "container"}, None, "/"),
        ({"workload": "container", **SHARED}, "FabricManagerPartitioning=true", "/"),
        ({"workload": "container", "dra": {"featureGates": {"DynamicMIG": "true"}}}, "DynamicMIG=true", "/"),
    ],
)
def test_gates_and_driver_root_follow_from_the_pool(keys, gates, root):
    pod = pod_of(dra_pool(**keys))
    (wait,), (plugin,) = pod["initContainers"], pod["containers"]

    assert env_of(plugin).get("FEATURE_GATES") == gates
    assert env_of(plugin)["NVIDIA_DRIVER_ROOT"] == env_of(wait)["NVIDIA_DRIVER_ROOT"] == root
    assert on_host(pod, plugin, "/driver-root") == root
    assert on_host(pod, wait, f"/driver-root-parent/{root.rpartition('/')[2]}") == root
    assert ("/sys/" in [mount["mountPath"] for mount in plugin["volumeMounts"]]) == ("Passthrough" in (gates or ""))


@pytest.mark.parametrize(
    ("driver", "socket"),
    [
        ({"source": "host"}, paths.SOCKET),
        (CONTAINER_DRIVER, paths.SOCKET),
        ({"source": "gpu-operator"}, paths.CONTAINER_DRIVER_ROOT + paths.SOCKET),
    ],
)
def test_the_driver_dials_the_socket_that_fabric_manager_listens_on(driver, socket):
    pod = pod_of(dra_pool(fabricManager={"mode": "shared-nvswitch", "driver": driver}))
    (plugin,) = pod["containers"]
    assert on_host(pod, plugin, env_of(plugin)["NVIDIA_FABRICMANAGER_UNIX_SOCKET"]) == socket


@pytest.mark.parametrize(
    ("dra", "image"),
    [
        ({}, "nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.5.0"),
        ({"version": "0.4.1"}, "registry.k8s.io/dra-driver-nvidia/dra-driver-nvidia-gpu:v0.4.1"),
        ({"image": "mirror.example.com/dra@sha256:00ff"}, "mirror.example.com/dra@sha256:00ff"),
    ],
)
def test_one_image_serves_the_whole_pod(dra, image):
    pod = pod_of(dra_pool(dra=dra))
    assert [each["image"] for each in pod["initContainers"] + pod["containers"]] == [image, image]
    assert env_of(pod["containers"][0])["IMAGE_NAME"] == image


def test_only_the_controller_places_and_replaces_the_dra_pods():
    spec = dra_objects(dra_pool(), PLACEMENT)["daemonset"]["spec"]
    assert spec["updateStrategy"] == {"type": "OnDelete"}
    assert spec["template"]["spec"]["nodeSelector"] == {"gpu-fabric.io/publisher": "gpu-fabric-dra-hgx"}


@pytest.mark.parametrize(
    "spec", [dra_pool(), dra_pool(workload="container", **SHARED), pool(dra={"enabled": False}), pool(dra={})]
)
def test_the_children_of_a_dra_driver_keep_their_roles(spec):
    assert list(dra_objects(spec, PLACEMENT)) == [
        "service-account",
        "cluster-role",
        "cluster-role-binding",
        "policy",
        "policy-binding",
        "device-class",
        "daemonset",
    ]


def test_a_pools_own_objects_are_the_same_whatever_other_stacks_declare():
    assert device_plugin_objects(pool(), PLACEMENT) == device_plugin_objects(pool(dra={}, **SHARED), PLACEMENT) != {}


def test_no_two_pools_or_nvidias_chart_share_a_name():
    pools = [pool("a", dra={}), pool("a-vm", dra={}), pool("z" * 40, dra={}), dra_pool("b", workload="container")]
    objects = [
        obj for spec in pools for make in (dra_objects, device_plugin_objects) for obj in make(spec, PLACEMENT).values()
    ]
    names = [(obj["kind"], obj["metadata"]["name"]) for obj in objects]
    assert len(set(names)) == len(names)
    assert all("gpu-fabric" in name for _, name in names)
    assert all(len(name) <= 63 for kind, name in names if kind == "DaemonSet")


def test_the_standard_device_classes_come_on_request():
    objects = dra_objects(dra_pool(dra={"standardDeviceClasses": True}), PLACEMENT).values()
    classes = {obj["metadata"]["name"] for obj in objects if obj["kind"] == "DeviceClass"}
    assert classes == {"hgx.gpu-fabric.io", "gpu.nvidia.com", "vfio.gpu.nvidia.com", "mig.nvidia.com"}


def test_nvidias_plugin_takes_its_settings_and_never_overlaps_itself():
    settings = {"version": "0.19.1", "runtimeClassName": "nvidia"}
    plugin = device_plugin_objects(pool(workload="container", devicePlugin=settings), PLACEMENT)["device-plugin"]
    pod = plugin["spec"]["template"]["spec"]
    assert (pod["containers"][0]["image"], pod["runtimeClassName"]) == (
        "nvcr.io/nvidia/k8s-device-plugin:v0.19.1",
        "nvidia",
    )
    assert plugin["spec"]["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0


@pytest.mark.parametrize("passed", [None, False, True])
def test_nvidias_plugin_is_privileged_only_to_pass_device_specs(passed):
    spec = pool(workload="container", devicePlugin={"passDeviceSpecs": passed})
    (container,) = device_plugin_objects(spec, PLACEMENT)["device-plugin"]["spec"]["template"]["spec"]["containers"]
    assert ({"name": "PASS_DEVICE_SPECS", "value": "true"} in container["env"]) == bool(passed)
    assert (container["securityContext"] == {"privileged": True}) == bool(passed)


def test_no_second_plugin_is_deployed_where_the_os_has_one():
    image = {"os": "bottlerocket", "variant": "aws-k8s-1.34-nvidia"}
    assert device_plugin_objects(pool(workload="container", nodeImage=image), PLACEMENT) == {}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (SHARED, "fabricManager.mode full-passthrough (now shared-nvswitch)"),
        ({"workload": "container"}, "workload kubevirt (now container)"),
        ({"devices": {"ids": ["10de:2330"]}}, "devices all (now 10de:2330)"),
        ({"nodeImage": {"os": "talos"}}, "driver root / (now /usr/local)"),
    ],
)
def test_a_daemon_set_for_other_pool_settings_is_named_with_the_fix(change, expected):
    live = dra_objects(dra_pool(), PLACEMENT)["daemonset"]
    message = dra_mismatch(dra_pool(**change), live)
    assert expected in message
    assert ("declare both one way" in message) == ("fabricManager" in change)
    assert "run `pulumi up` in the stack that declares the DraDriver of pool hgx" in message


def test_a_change_that_does_not_touch_the_driver_is_no_mismatch():
    live = dra_objects(dra_pool(), PLACEMENT)["daemonset"]
    assert dra_mismatch(dra_pool(maxUnavailable=3, nodeImage={"os": "ubuntu"}), live) is None


@pytest.mark.parametrize(
    "annotations", [None, {"gpu-fabric.io/rendered-for": "{"}, {"gpu-fabric.io/rendered-for": "3"}]
)
def test_a_damaged_annotation_is_a_mismatch(annotations):
    assert "no readable annotation" in dra_mismatch(dra_pool(), {"metadata": {"annotations": annotations}})


@pytest.mark.parametrize("make", [dra_objects, device_plugin_objects])
def test_each_publishers_account_may_use_openshifts_privileged_constraint(make):
    by_kind = {
        obj["kind"].removeprefix("Cluster"): obj for obj in make(dra_pool(workload="container"), PLACEMENT).values()
    }
    account = by_kind["DaemonSet"]["spec"]["template"]["spec"]["serviceAccountName"]
    assert by_kind["RoleBinding"]["subjects"][0]["name"] == by_kind["ServiceAccount"]["metadata"]["name"] == account
    assert ["privileged"] in [rule.get("resourceNames") for rule in by_kind["Role"]["rules"]]

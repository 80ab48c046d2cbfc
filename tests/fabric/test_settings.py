import pytest

from gpu_fabric.manifests.driver import driver_daemon_set_name, driver_label, driver_objects
from gpu_fabric.spec import PoolSpec, SpecError
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import FabricManagerSettings

IMAGE = {"version": "595.91.07", "os": "ubuntu24.04"}
SHARED = {"mode": "shared-nvswitch"}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
BOTTLEROCKET = {"os": "bottlerocket", "version": "1.66.0", "variant": "aws-k8s-1.34-nvidia", "cpu": "intel"}
TALOS = {"os": "talos", "version": "1.14.0", "cpu": "intel"}


def pool(fabric_manager, **keys):
    return PoolSpec.parse({"name": "hgx", "nodeSelector": {"a": "b"}, "fabricManager": fabric_manager} | keys)


def pod_of(settings):
    objects = driver_objects("hgx", FabricManagerSettings.parse(settings), DeploymentOptions())
    return objects["daemonset"]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("driver", "source"),
    [
        ({}, "host"),
        (IMAGE, "container"),
        ({"image": "m/d:1"}, "container"),
        ({"source": "GPU_Operator"}, "gpu-operator"),
    ],
)
def test_the_source_follows_from_the_keys(driver, source):
    settings = FabricManagerSettings.parse({"driver": driver})
    assert settings.driver_source == source
    assert FabricManagerSettings.parse(settings.to_data()) == settings
    assert bool(driver_objects("hgx", settings, DeploymentOptions())) == (source == "container")


def test_typed_settings_become_the_documented_numbers():
    modes = {"accessLink": "disable-switch", "trunkLink": "drop-partitions", "nvswitch": "disable-switch"}
    given = {"mode": "vgpu", "failureModes": modes, "logLevel": "warning", "extraConfig": {"log_use_syslog": 1.0}}
    assert FabricManagerSettings.parse(given).config == {
        "ACCESS_LINK_FAILURE_MODE": "1",
        "FABRIC_MODE": "2",
        "LOG_LEVEL": "3",
        "LOG_USE_SYSLOG": "1",
        "NVSWITCH_FAILURE_MODE": "1",
        "TRUNK_LINK_FAILURE_MODE": "0",
    }


@pytest.mark.parametrize(
    ("settings", "keys", "path", "words"),
    [
        ({"driver": {"version": "595.91.07"}}, {}, "driver", "give version and os"),
        ({"driver": {"source": "container"}}, {}, "driver", "names no driver image"),
        ({"driver": {"source": "host", "os": "rhel9.4"}}, {}, "driver.os", "only to source container"),
        ({"driver": IMAGE | {"version": 580.120}}, {}, "driver.version", "put it in quotes"),
        ({"driver": IMAGE | {"version": "595"}}, {}, "driver.version", "write it in full"),
        ({"extraConfig": {"fabric_mode_restart": 1}}, {}, "extraConfig.FABRIC_MODE_RESTART", "set by gpu-fabric"),
        ({"extraConfig": {"A": "1\nFABRIC_MODE=0"}}, {}, "extraConfig.A", "not one line"),
        ({"extraConfig": {"A": "1", "a": "2"}}, {}, "extraConfig", "repeats the key A"),
        (SHARED | {"driver": {"source": "gpu-operator"}}, {}, "driver.source", "off vfio"),
        (SHARED, {"workload": "container"}, "mode", "dra.enabled: true"),
        (SHARED, {"devices": {"ids": ["10DE:20B2"]}}, "mode", "HGX A100"),
        (SHARED, {"devices": {"ids": ["10de:26b9"]}}, "mode", "needs NVSwitches"),
        (SHARED, {"nodeImage": BOTTLEROCKET}, "mode", "NVIDIA variants"),
        (SHARED, {"nodeImage": BOTTLEROCKET | {"variant": "aws-k8s-1.34"}}, "mode", "no NVIDIA driver"),
        ({"mode": "vgpu"}, {"nodeImage": TALOS}, "mode", "Talos' extension"),
        ({"driver": IMAGE}, {"nodeImage": TALOS, "workload": "container"}, "driver", "cannot be deployed"),
        (
            SHARED | {"driver": IMAGE | {"version": "550.54.15"}},
            {"devices": {"ids": ["10de:2901"]}},
            "driver.version",
            "570",
        ),
    ],
)
def test_refusals_name_the_path_and_the_fix(settings, keys, path, words):
    with pytest.raises(SpecError) as raised:
        pool(settings, **keys)
    found = [p.message for p in raised.value.problems if ".".join(p.path) == f"fabricManager.{path}"]
    assert any(words in message for message in found), raised.value


@pytest.mark.parametrize(
    ("settings", "keys", "expected"),
    [
        (None, {}, []),
        (SHARED | {"driver": IMAGE}, {}, []),
        (SHARED | {"driver": {"source": "gpu-operator"}}, DRA | {"workload": "container"}, []),
        (None, {"devices": {"ids": ["10de:2330"]}}, ["every GPU and every NVSwitch"]),
        (None, DRA | {"devices": {"ids": ["10de:2330"]}}, ["VMs get no NVLink"]),
        ({"driver": IMAGE}, {}, ["every GPU and every NVSwitch", "go unused"]),
        ({"mode": "vgpu"}, {}, ["neither creates nor publishes"]),
        (SHARED | {"driver": IMAGE}, {"nodeImage": {"os": "rhel", "cpu": "amd"}}, ["does not match nodeImage.os"]),
    ],
)
def test_warnings(settings, keys, expected):
    found = [w.message for w in pool(settings, **keys).warnings() if w.path[0] == "fabricManager"]
    assert len(found) == len(expected), found
    assert all(words in message for words, message in zip(expected, found, strict=True))


def test_no_driver_pod_is_placed_where_a_vm_gets_the_whole_board():
    whole, containers = pool({"driver": IMAGE}), pool({"driver": IMAGE}, workload="container")
    assert driver_label(whole) is None
    assert driver_label(containers) == driver_daemon_set_name("hgx", whole.fabric_manager) == "gpu-fabric-driver-hgx"


def test_the_daemon_set_sets_the_mode_and_waits_to_be_deleted():
    settings = FabricManagerSettings.parse(
        SHARED | {"driver": IMAGE, "extraConfig": {"LOG_FILE_NAME": "/$(NODE_NAME)"}}
    )
    spec = driver_objects("hgx", settings, DeploymentOptions())["daemonset"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert spec["updateStrategy"] == {"type": "OnDelete"}
    assert container["image"] == "nvcr.io/nvidia/driver:595.91.07-ubuntu24.04"
    assert env["NVFM_CONFIG_FABRIC_MODE"] == "1"
    assert env["NVFM_CONFIG_FM_CMD_UNIX_SOCKET_PATH"] == "/run/nvidia-fabricmanager/socket"
    assert env["NVFM_CONFIG_LOG_FILE_NAME"] == "/$$(NODE_NAME)"
    assert "NVFM_CONFIG_FABRIC_MODE_RESTART" not in env
    # The kubelet would rewrite either of these in a command.
    for command in (container["command"], container["startupProbe"]["exec"]["command"]):
        assert "$(" not in command[-1]
        assert "$$" not in command[-1]


def test_only_a_change_that_matters_outdates_the_driver_pod():
    base = SHARED | {"driver": IMAGE}
    assert pod_of(base) == pod_of(SHARED | {"driver": IMAGE | {"source": "container"}, "driverTimeoutSeconds": 5})
    assert pod_of(base) != pod_of(base | {"logLevel": "error"})

"""Where the driver's pod gets the kernel's packages: its manifest, and its start-up script in a real shell."""

import os
import subprocess

import pytest

from gpu_fabric.fabric import paths
from gpu_fabric.manifests.driver import driver_objects
from gpu_fabric.problems import SpecError
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import FabricManagerSettings
from tests.controller.test_upgrades import BOTH_DRIVERS, uids
from tests.controller.world import World

UBUNTU, RHEL = ({"version": "595.91.07", "os": os} for os in ("ubuntu24.04", "rhel9.6"))
SUBSCRIBED = {"pki/entitlement/1.pem": "key", "rhsm/rhsm.conf": "host", "yum.repos.d/redhat.repo": "[baseos]"}
APT, DNF = "etc/apt/sources.list.d", "etc/yum.repos.d"


def pod_of(driver):
    objects = driver_objects("gpus", FabricManagerSettings.parse({"driver": driver}), DeploymentOptions())
    return objects["daemonset"]["spec"]["template"]["spec"]


def variables_of(driver):
    return {each["name"]: each.get("value") for each in pod_of(driver)["containers"][0]["env"]}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


class Container:
    """The driver's container up to NVIDIA's entry point, with those volumes of its manifest that a test provides."""

    def __init__(self, root):
        self.root, self.image = root, root / paths.CONTAINER_DRIVER_ROOT.lstrip("/")
        for name in ("nvidia-driver", "update-ca-certificates", "update-ca-trust"):
            write(root / "bin", {name: f"#!/bin/sh\necho {name}\n"})
        write(root / "bin", {"sleep": "#!/bin/sh\nexit 1\n"})  # ends the loop that watches Fabric Manager
        for program in (root / "bin").iterdir():
            program.chmod(0o755)

    def start(self, driver, host_etc=(), **config_maps):
        pod = pod_of(driver)
        (container,) = pod["containers"]
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            volume, folder = volumes[mount["name"]], self.image / mount["mountPath"].lstrip("/")
            if "configMap" in volume:
                files = config_maps.get(volume["configMap"]["name"], {})
                write(folder / "..data", files)  # as the kubelet lays it out
                for name in files:
                    (folder / name).symlink_to(f"..data/{name}")
            elif volume["hostPath"] == {"path": "/etc"}:
                write(folder, dict(host_etc))
        environment = {"GPU_FABRIC_ROOT": str(self.root), "PATH": f"{self.root}/bin:{os.defpath}"}
        return subprocess.run(container["command"], env=environment, capture_output=True, text=True)

    def is_subscribed(self):
        """What subscription-manager looks for, through the links in Red Hat's base image."""
        secrets = self.image / "run/secrets"
        return (secrets / "rhsm").is_dir() and any((secrets / "etc-pki-entitlement").glob("*.pem"))


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


@pytest.mark.parametrize(
    ("driver", "host_etc", "subscribed"),
    [
        (RHEL, SUBSCRIBED, True),
        ({"image": "nvcr.io/nvidia/driver:595.91.07-rhel9.6"}, SUBSCRIBED, True),
        ({"image": "mirror.example.com/driver:1", "hostSubscription": True}, SUBSCRIBED, True),
        ({"image": "mirror.example.com/driver:595.91.07-rhel9.6"}, SUBSCRIBED, False),
        (RHEL | {"hostSubscription": False}, SUBSCRIBED, False),
        (RHEL | {"repoConfigMap": "mirror"}, SUBSCRIBED, False),
        (RHEL, {"rhsm/rhsm.conf": "never registered"}, False),
        (UBUNTU, SUBSCRIBED, False),
    ],
)
def test_who_gets_the_hosts_subscription(container, driver, host_etc, subscribed):
    done = container.start(driver, host_etc, mirror={"a.repo": ""})
    assert (done.stdout, done.stderr, container.is_subscribed()) == ("nvidia-driver\n", "", subscribed)
    assert (container.image / "run/secrets/redhat.repo").exists() == subscribed


def test_the_subscription_that_cri_o_provides_is_left_alone(container):
    write(container.image / "run/secrets", {"rhsm/rhsm.conf": "cri-o", "etc-pki-entitlement/2.pem": ""})
    before = sorted((container.image / "run/secrets").rglob("*"))
    assert container.start(RHEL, SUBSCRIBED).returncode == 0
    assert sorted((container.image / "run/secrets").rglob("*")) == before


@pytest.mark.parametrize(
    ("driver", "repositories", "name", "anchors", "update"),
    [
        (UBUNTU, APT, "ubuntu.sources", "usr/local/share/ca-certificates", "update-ca-certificates"),
        (RHEL, DNF, "ubi.repo", "etc/pki/ca-trust/source/anchors", "update-ca-trust"),
    ],
)
def test_a_mirror_and_its_authority_are_in_place_before_the_entry_point(
    container, driver, repositories, name, anchors, update
):
    write(container.image / repositories, {name: "shipped", "other.list": "kept"})
    write(container.image / anchors, {})
    done = container.start(
        driver | {"repoConfigMap": "mirror", "certConfigMap": "ours"},
        mirror={name: "\ufeff$(id) `id` $basearch\r\nb\r\n", "key.gpg": b"\x99\r\n"},
        ours={"-ca.pem": "\ufeff-----BEGIN CERTIFICATE-----\r\n"},
    )
    assert (done.stdout, done.stderr) == (f"{update}\nnvidia-driver\n", "")
    found = {path.name: path.read_bytes() for path in (container.image / repositories).iterdir()}
    assert found == {name: b"$(id) `id` $basearch\nb\n", "key.gpg": b"\x99\r\n", "other.list": b"kept"}
    assert [path.read_bytes() for path in (container.image / anchors).glob("*.crt")] == [
        b"-----BEGIN CERTIFICATE-----\n"
    ]


@pytest.mark.parametrize("key", ["repoConfigMap", "certConfigMap"])
def test_a_missing_config_map_is_named_and_stops_only_a_pod_that_must_build(container, key):
    done = container.start(UBUNTU | {key: "misspelt"})
    assert (done.returncode, done.stdout, f"fabricManager.driver.{key} is missing" in done.stderr) == (1, "", True)
    write(container.root / "sys/module/nvidia", {"refcnt": "0"})
    assert container.start(UBUNTU | {key: "misspelt"}).stdout == "nvidia-driver\n"


def test_a_proxy_is_given_in_both_cases_and_a_secret_by_name_and_neither_reloads_the_driver():
    driver = UBUNTU | {"proxy": "HTTP://Proxy.example.com:3128", "noProxy": ".svc, 10.0.0.0/8", "secretEnv": "login"}
    url, direct = "http://proxy.example.com:3128", ".svc,10.0.0.0/8"
    added = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
    assert variables_of(driver) == variables_of(UBUNTU) | added | {key.upper(): added[key] for key in added}
    assert pod_of(driver)["containers"][0]["envFrom"] == [{"secretRef": {"name": "login"}}]


@pytest.mark.parametrize(
    "proxy",
    [
        "http://me:hunter2@proxy:3128",
        "me:hunter2@proxy",
        "http://hunter2" + "x" * 300,
        "http://$(hunter2)",
        {"http": "http://me:hunter2@proxy"},
    ],
)
def test_a_refused_proxy_is_not_repeated(proxy):
    pool = {"name": "gpus", "nodeSelector": {"a": "b"}, "fabricManager": {"driver": UBUNTU | {"proxy": proxy}}}
    with pytest.raises(SpecError, match=r"fabricManager\.driver\.proxy: .* secretEnv") as refusal:
        PoolSpec.parse(pool)
    assert "hunter2" not in f"{refusal.value} {refusal.value.problems}"


def test_these_keys_need_source_container():
    with pytest.raises(SpecError, match=r"driver\.repoConfigMap = .*applies only to source container"):
        FabricManagerSettings.parse({"driver": {"repoConfigMap": "mirror"}})


def test_a_new_proxy_drains_nothing_and_reaches_the_pod_that_cannot_start():
    world = World("running", "failing").declare(BOTH_DRIVERS).settle()
    before, (failing,) = uids(world, "driver"), world.pods("failing", "driver")
    failing["status"] = {"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    settings = BOTH_DRIVERS["fabricManager"]
    driver = settings["driver"] | {"proxy": "http://proxy:3128"}
    world.declare(BOTH_DRIVERS | {"fabricManager": settings | {"driver": driver}}).settle()
    assert before - uids(world, "driver") == {failing["metadata"]["uid"]}
    assert world.intents == {"running": ["Serve"], "failing": ["Serve"]}

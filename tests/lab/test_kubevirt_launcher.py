"""The launcher pod. Unless a test says otherwise, its figures are those of pods that KubeVirt 1.9.0 made."""

import pytest

from gpu_fabric.lab.kubevirt import LaunchError, launcher_pod
from tests.lab.guests import DRA, FIXED, GRACE, SHARED, gates, instance, permitting

KUBEVIRTS = {"devices.kubevirt.io/kvm": "1", "devices.kubevirt.io/tun": "1", "devices.kubevirt.io/vhost-net": "1"}
BOARD = {"gpus": 8, "nvswitches": 4}
PINNED = {"numaPinning": True}


def compute(pod):
    (container,) = pod["spec"]["containers"]
    return container


def without_request(pool_keys=None, **keys):
    """As KubeVirt was given it: with no memory request of its own, which would change the overhead."""
    made = instance(pool_keys, **keys)
    made["spec"]["domain"].get("resources", {}).pop("requests", None)
    return made


def ours(**counts):
    return {f"gpu-fabric.io/{name.replace('_', '-')}": str(count) for name, count in counts.items()}


@pytest.mark.parametrize(
    ("pool", "keys", "devices", "cpu", "memory", "overhead"),
    [
        ({}, {}, ours(hgx=1), "400m", "17700Mi", 1379926016),
        ({}, {"audio": 1}, ours(hgx=1, hgx_audio=1), "400m", "17700Mi", 1379926016),
        ({}, BOARD, ours(hgx=8, hgx_nvswitch=4), "3200m", "132612Mi", 1614807040),
        (SHARED, {"gpus": 2}, ours(hgx_x2=2, hgx_slots=2), "800m", "34116Mi", 1413480448),
        (FIXED, {"gpus": 2}, ours(hgx_x2=2), "800m", "34116Mi", 1413480448),
        (DRA, {"gpus": 2}, {}, "800m", "34116Mi", 1413480448),
        (GRACE, {}, ours(hgx=1), "400m", "17828Mi", 1514143744),
    ],
    ids=["one-gpu", "audio", "board", "flexible", "fixed", "dra", "grace"],
)
def test_requests_limits_and_overhead(pool, keys, devices, cpu, memory, overhead):
    pod = launcher_pod(without_request(pool, **keys))
    resources = compute(pod)["resources"]
    assert resources["limits"] == KUBEVIRTS | devices
    assert resources["requests"] == KUBEVIRTS | devices | {"cpu": cpu, "memory": memory, "ephemeral-storage": "50M"}
    assert pod["metadata"]["annotations"]["kubevirt.io/memory-overhead-bytes"] == str(overhead)


@pytest.mark.parametrize(
    ("pool", "keys", "devices", "cpu", "pages", "memory"),
    [
        (SHARED, {"gpus": 2}, ours(hgx_x2=2, hgx_slots=2), "8", "32Gi", "1448Mi"),
        (SHARED, {"gpus": 4}, ours(hgx_x4=4, hgx_slots=4), "16", "64Gi", "1512Mi"),
        ({}, BOARD, ours(hgx=8, hgx_nvswitch=4), "32", "128Gi", "1640Mi"),
    ],
)
def test_a_pinned_vm_has_a_guaranteed_pod_with_huge_pages(pool, keys, devices, cpu, pages, memory):
    pod = launcher_pod(without_request(pool, **keys, **PINNED))
    limits = KUBEVIRTS | devices | {"cpu": cpu, "hugepages-1Gi": pages, "memory": memory}
    assert compute(pod)["resources"] == {"limits": limits, "requests": limits | {"ephemeral-storage": "50M"}}
    assert [each["resources"]["requests"] for each in pod["spec"]["initContainers"]] == [
        {"cpu": "15m", "memory": "60M"},
        {"cpu": "10m", "memory": "40M", "ephemeral-storage": "50M"},
    ]
    assert pod["spec"]["nodeSelector"]["kubevirt.io/cpumanager"] == "true"


def test_overcommit_shrinks_the_request_unless_the_vm_has_its_own():
    board, overcommit = without_request(**BOARD), {"developerConfiguration": {"memoryOvercommit": 150}}
    assert compute(launcher_pod(board, overcommit))["resources"]["requests"]["memory"] == "93240776021"
    # From KubeVirt's source: a request counts whole, and adds a 512th of itself, rounded up to kB first.
    board = instance(**BOARD)
    expected = 128 * 2**30 + 1614807040 + 268435457
    assert compute(launcher_pod(board, overcommit))["resources"]["requests"]["memory"] == str(expected)


def test_the_iommufd_gate_adds_its_device():
    limits = compute(launcher_pod(instance(), gates("IOMMUFD")))["resources"]["limits"]
    assert limits == KUBEVIRTS | ours(hgx=1) | {"devices.kubevirt.io/iommufd": "1"}


def test_each_gpu_of_a_claim_is_one_request():
    pod = launcher_pod(instance(DRA, gpus=2), permitting())
    assert compute(pod)["resources"]["claims"] == [{"name": "gpus", "request": f"gpu{index}"} for index in (0, 1)]
    (claim,) = pod["spec"]["resourceClaims"]
    assert (claim["name"], claim["resourceClaimTemplateName"][:8]) == ("gpus", "vm-gpus-")


@pytest.mark.parametrize(("pool", "architecture", "machine"), [({}, "amd64", "q35"), (GRACE, "arm64", "virt")])
def test_placement(pool, architecture, machine):
    spec = launcher_pod(instance(pool))["spec"]
    assert spec["nodeSelector"] == {
        "example.com/pool": "hgx",
        "kubernetes.io/arch": architecture,
        "kubevirt.io/schedulable": "true",
        f"machine-type.node.kubevirt.io/{machine}": "true",
    }
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


def test_identity_and_confinement():
    pod = launcher_pod(instance())
    spec = pod["spec"]
    assert pod["metadata"]["generateName"] == "virt-launcher-vm-"
    assert pod["metadata"]["labels"] == {
        "gpu-fabric.io/gpus": "1",
        "gpu-fabric.io/vm": "vm",
        "kubevirt.io": "virt-launcher",
        "kubevirt.io/created-by": "1234",
        "vm.kubevirt.io/name": "vm",
    }
    assert spec["securityContext"] == {"runAsUser": 107, "runAsGroup": 107, "runAsNonRoot": True, "fsGroup": 107}
    assert compute(pod)["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"add": ["NET_BIND_SERVICE"], "drop": ["ALL"]},
        "runAsGroup": 107,
        "runAsNonRoot": True,
        "runAsUser": 107,
    }
    assert (spec["restartPolicy"], spec["terminationGracePeriodSeconds"]) == ("Never", 60)
    assert spec["automountServiceAccountToken"] is False
    assert [
        (each["name"], each.get("restartPolicy"), each["resources"]["requests"]) for each in spec["initContainers"]
    ] == [
        ("guest-console-log", "Always", {"cpu": "5m", "memory": "35M"}),
        ("volumeroot", None, {"cpu": "1m", "memory": "1M", "ephemeral-storage": "50M"}),
    ]


@pytest.mark.parametrize(
    ("configuration", "told"),
    [
        ({"permittedHostDevices": {}}, "GPU gpu-fabric.io/hgx is not permitted"),
        (permitting("gpu-fabric.io/hgx"), "^HostDevice gpu-fabric.io/hgx-nvswitch is not permitted"),
    ],
)
def test_a_device_that_is_not_permitted_gets_no_pod(configuration, told):
    with pytest.raises(LaunchError, match=told):
        launcher_pod(instance(**BOARD), configuration)


def test_the_lab_has_no_lasting_disks():
    with pytest.raises(LaunchError, match="no storage for the volume root"):
        launcher_pod(instance(diskSize="20Gi"))

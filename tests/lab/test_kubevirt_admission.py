"""What the simulated webhook refuses, and that a pool's own configuration gets its VMs past it."""

import pytest
from gpu_fabric.controller.kubevirt import kubevirt_patch

from gpu_fabric.lab.kubevirt import launcher_pod
from gpu_fabric.lab.kubevirt.admission import refusals
from tests.lab.guests import DRA, FIXED, GRACE, SHARED, gates, instance, machine, permitting, pool

GRACE_GATES = gates("GraceIOVirtualization", "PCINUMAAwareTopology", "IOMMUFD")
GH200 = permitting("gpu-fabric.io/hgx", selector="10DE:2342")


@pytest.mark.parametrize(
    ("pool_keys", "keys"),
    [
        ({}, {"gpus": 8, "nvswitches": 4, "numaPinning": True}),
        ({}, {"audio": 1, "userData": "x" * 2048}),
        (SHARED, {"gpus": 2}),
        (FIXED, {"gpus": 2}),
        (DRA, {"gpus": 2}),
        (GRACE, {}),
    ],
)
def test_what_our_controller_writes_admits_and_permits_the_pools_vms(pool_keys, keys):
    written = kubevirt_patch({"metadata": {"resourceVersion": "1"}}, [pool(pool_keys)])["spec"]["configuration"]
    assert refusals(machine(pool_keys, **keys), written) == []
    assert launcher_pod(instance(pool_keys, **keys), written)["kind"] == "Pod"


@pytest.mark.parametrize(
    ("pool_keys", "keys", "configuration", "told"),
    [
        ({}, {"audio": 1}, {}, "gate HostDevices"),
        (DRA, {}, gates(off=["GPUsWithDRA"]), "gate GPUsWithDRA"),
        (GRACE, {"numaPinning": True}, GH200 | gates("PCINUMAAwareTopology", "IOMMUFD"), "gate GraceIOVirtualization"),
        (GRACE, {}, GH200 | GRACE_GATES, "dedicatedCpuPlacement"),
    ],
)
def test_a_configuration_that_stands_in_the_way(pool_keys, keys, configuration, told):
    (found,) = refusals(machine(pool_keys, **keys), configuration)
    assert told in found


@pytest.mark.parametrize(
    ("path", "value", "told"),
    [
        ("resourceClaims", [], "resourceClaims lacks gpus"),
        ("domain.devices.gpus.1.requestName", "gpu0", "two devices name the request gpus/gpu0"),
        ("domain.devices.gpus.1", {"name": "b", "deviceName": "a.b/c"}, "mixes claims and device names"),
        ("domain.devices.gpus.1.deviceName", "a.b/c", "gpu1 needs either"),
        ("domain.memory.hugepages.pageSize", "3Gi", "not a multiple of the page size"),
        ("domain.cpu.dedicatedCpuPlacement", False, "guestMappingPassthrough needs"),
        ("architecture", "riscv64", "none of amd64, arm64"),
        ("volumes.0.cloudInitNoCloud", {"userData": "é" * 1025}, "over 2048 bytes"),
    ],
)
def test_a_spec_that_kubevirt_refuses(path, value, told):
    made = instance(DRA, gpus=2, numaPinning=True)
    assert refusals(made, {}) == []
    *parents, last = (int(key) if key.isdecimal() else key for key in path.split("."))
    place = made["spec"]
    for key in parents:
        place = place[key]
    place[last] = value
    assert told in refusals(made, {})[0]


@pytest.mark.parametrize(("keys", "told"), [({"running": True}, "exactly one"), ({"runStrategy": "Often"}, "none of")])
def test_a_wrong_run_strategy_is_refused_but_never_holds_up_a_deletion(keys, told):
    made = machine()
    made["spec"] |= keys
    (found,) = refusals(made, {})
    assert told in found
    made["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    assert refusals(made, {}) == []

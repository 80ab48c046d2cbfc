"""What the simulated webhook refuses, and that a pool's own configuration gets its VMs past it."""

import pytest
from gpu_fabric.controller.kubevirt import kubevirt_patch

from gpu_fabric.lab.kubevirt import launcher_pod
from gpu_fabric.lab.kubevirt.admission import refusals
from gpu_fabric.lab.kubevirt.domain import start_failure
from tests.lab.guests import DRA, FIXED, GH200, GRACE, SHARED, gates, instance, machine, permitting, pool

GRACE_GATES = gates("GraceIOVirtualization", "PCINUMAAwareTopology", "IOMMUFD")
SELECTED = permitting("gpu-fabric.io/hgx", selector="10DE:2342")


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
        (
            GRACE,
            {"numaPinning": True},
            SELECTED | gates("PCINUMAAwareTopology", "IOMMUFD"),
            "gate GraceIOVirtualization",
        ),
        (GRACE, {}, SELECTED | GRACE_GATES, "dedicatedCpuPlacement"),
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
        ("domain.cpu.sockets", 2, "more sockets than maxSockets"),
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


def test_our_grace_vm_starts_once_the_gates_are_on_and_dedicated_cpus_alone_would_not():
    written = kubevirt_patch({"metadata": {"resourceVersion": "1"}}, [pool(GH200)])["spec"]["configuration"]
    made = instance(GH200)
    assert len(refusals(made, written)) == 3
    assert (refusals(made, written | GRACE_GATES), start_failure(made["spec"], written | GRACE_GATES)) == ([], None)
    del made["spec"]["domain"]["cpu"]["numa"]
    assert refusals(made, written | GRACE_GATES) == []
    assert "requires guest NUMA cells" in start_failure(made["spec"], written | GRACE_GATES)


EIGHT_SOCKETS = {"liveUpdateConfiguration": {"maxCpuSockets": 8}}


@pytest.mark.parametrize(
    ("cpu", "configuration", "too_many"),
    [
        ({"cores": 32}, {}, None),
        ({"cores": 32}, EIGHT_SOCKETS, 256),
        ({"cores": 32}, EIGHT_SOCKETS | {"vmRolloutStrategy": "Stage"}, None),
        ({"cores": 64, "sockets": 1}, {}, 256),
        ({"cores": 100, "sockets": 2, "threads": 1}, {}, 500),
        ({"cores": 255, "sockets": 1, "maxSockets": 1}, EIGHT_SOCKETS, None),
        ({"cores": 256, "sockets": 1, "maxSockets": 1}, {}, 256),
    ],
)
def test_spare_sockets_count_towards_the_255_cpus_that_can_start(cpu, configuration, too_many):
    spec = instance(gpus=8)["spec"]
    assert start_failure(spec, configuration) is None
    spec["domain"]["cpu"] = cpu
    failure = start_failure(spec, configuration)
    assert (failure and int(failure.split()[0])) == too_many

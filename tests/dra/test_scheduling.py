"""What the real scheduler makes of our slices, claims and affinity."""

import itertools
import random

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.publish.claims import packing
from gpu_fabric.spec import SpecError, own_dra
from tests.dra import scheduling
from tests.dra.scheduling import GPUS, POOL, ROOTS, TABLE, place, vm
from tests.spec.declarations import SHARED, pool

PLUGIN_POOL = pool(**SHARED)
NODES = ("a", "b", "c")


@pytest.fixture(scope="module")
def plane():
    with running_control_plane() as running:
        scheduling.add_classes(running.api)
        counts = {f"gpu-fabric.io/hgx-{each}": "8" for each in ("x1", "x2", "x4", "x8", "slots")}
        for name in NODES:
            scheduling.add_node(running.api, name, **counts)
            scheduling.put_slice(running.api, name, own_dra.DRIVER, scheduling.gpu_devices())
        yield running


@pytest.fixture
def api(plane):
    yield plane.api
    for pod in plane.api.items(kinds.POD, "default"):
        plane.api.delete(kinds.POD, pod["metadata"]["name"], "default", gracePeriodSeconds=0)
    wait_for(lambda: not plane.api.items(kinds.RESOURCE_CLAIM, "default"), "the claims to go")


@pytest.mark.lab
@pytest.mark.parametrize("declared", [POOL, PLUGIN_POOL], ids=["dra", "plugin"])
@pytest.mark.parametrize(("pack", "boards"), [(None, 1), (False, 3)])
def test_small_vms_share_a_board(api, declared, pack, boards):
    pods = [
        place(api, f"vm{n}", vm(declared, gpus=gpus, cpus=100 * gpus, pack=pack)) for n, gpus in enumerate((1, 1, 2))
    ]
    assert len({pod["spec"]["nodeName"] for pod in pods}) == boards


@pytest.mark.lab
def test_each_of_eight_gpus_gets_the_nic_of_its_root_complex(api):
    head = {"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "nics"}}
    api.apply(head | {"spec": {"selectors": [{"cel": {"expression": "device.driver == 'nic.example.com'"}}]}})
    roots = random.Random(8).sample(sorted(ROOTS.values()), 8)
    nics = [{"name": f"nic-{n}", "attributes": {own_dra.PCIE_ROOT: {"string": root}}} for n, root in enumerate(roots)]
    scheduling.put_slice(api, "a", "nic.example.com", nics[:7])
    scheduling.put_slice(api, "b", "nic.example.com", nics)
    pod = place(api, "paired", vm(POOL, gpus=8, nicClass="nics"))
    given = scheduling.results_of(api, pod)
    assert pod["spec"]["nodeName"] == "b"
    pairs = [(own_dra.address_of(given[f"gpu{n}"]), int(given[f"nic{n}"].removeprefix("nic-"))) for n in range(8)]
    assert sorted(gpu for gpu, _ in pairs) == GPUS
    assert all(ROOTS[gpu] == roots[nic] for gpu, nic in pairs)


def test_a_nic_needs_our_driver_and_room_in_the_claim():
    with pytest.raises(SpecError, match=r"set dra\.driver: gpu-fabric in pool hgx"):
        vm(PLUGIN_POOL, nicClass="nics")
    passthrough = pool(devicePlugin={"enabled": False}, dra=POOL.dra.to_data())
    with pytest.raises(SpecError, match="makes 36 devices in all, and a claim holds 32"):
        vm(passthrough, gpus=16, nvswitches=4, nicClass="nics")


def test_on_any_board_the_first_free_partition_of_the_slice_spoils_the_least():
    for taken in (set(some) for count in range(8) for some in itertools.combinations(GPUS, count)):
        free, order = packing.without(TABLE, taken), packing.first_fit_order(TABLE, taken)

        def spoilt(members, free=free):
            return sorted((len(other) for other in free.values() if other & members), reverse=True)

        for size in {len(members) for members in free.values()}:
            fitting = [members for members in free.values() if len(members) == size]
            for seat in range(size):  # the scheduler goes by whichever GPU has the first seat
                first = min(fitting, key=lambda members, seat=seat: order.index(sorted(members)[seat]))
                assert spoilt(first) == min(map(spoilt, fitting))

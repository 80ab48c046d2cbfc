"""`free` against what the real scheduler and our publishers then start."""

import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from gpu_fabric.cli.commands import root
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight.overview import overview
from gpu_fabric.insight.reading import Reader
from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec
from tests.e2e.stacks import apply_cluster, pool, settled
from tests.spec.declarations import OWN_DRA, SHARED

pytestmark = pytest.mark.lab

POOLS = {"flexible": SHARED, "cards": {}, "claims": SHARED | OWN_DRA, "claimed-cards": OWN_DRA}
_serial = itertools.count()


@pytest.fixture(scope="module")
def boards(lab):
    for name, number in itertools.product(POOLS, (1, 2)):
        lab.add_node(f"{name}-{number}", "hgx-h100", {"example.com/pool": name})
    apply_cluster(lab, [pool(name, **keys) for name, keys in POOLS.items()])
    for name in POOLS:
        settled(lab, name, ready=2)
    return lab


def seen(lab, name):
    cluster = Reader(lab.api).read()
    return overview(cluster, evaluate(cluster.snapshot)).of_pool(name)


def start(lab, name, size):
    """The pod's name once it runs, or None once the scheduler has turned it down."""
    pod, base = f"vm-{next(_serial)}", f"gpu-fabric.io/{name}"
    spec = {"nodeSelector": {"example.com/pool": name}, "restartPolicy": "Never"}
    asked = {"limits": {f"{base}-x{size}": size, f"{base}-slots": size} if name == "flexible" else {base: size}}
    if "dra" in POOLS[name]:
        claim = claim_spec(f"{name}.gpu-fabric.io", size, partitioned=name == "claims")
        metadata = {"name": pod, "namespace": "default"}
        lab.api.create(
            {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": metadata, "spec": claim}
        )
        spec["resourceClaims"], asked = [{"name": "gpus", "resourceClaimName": pod}], {"claims": [{"name": "gpus"}]}
    spec["containers"] = [{"name": "vm", "image": "vm", "resources": asked}]
    lab.api.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod, "namespace": "default"}, "spec": spec})

    def outcome():
        status = lab.api.get(kinds.POD, pod, "default")["status"]
        assert status["phase"] != "Failed", status
        said = "".join(each.get("message", "") for each in status.get("conditions", ()))
        return "runs" if status["phase"] == "Running" else "Insufficient" in said or "cannot allocate" in said

    if wait_for(outcome, f"pod {pod} to run or be turned down") == "runs":
        return pod
    lab.api.delete(kinds.POD, pod, "default")
    return None


def await_held(lab, name, gpus):
    """The pool, once its agents and its claims agree on how many GPUs are held."""

    def agreed():
        reports = [lab.api.get(kinds.GPU_NODE, f"{name}-{number}")["status"] for number in (1, 2)]
        reported = sum("holder" in each for report in reports for each in report["devices"])
        return reported == gpus and (found := seen(lab, name)).pools[0].gpus_held == gpus and found

    return wait_for(agreed, f"{gpus} GPUs of {name} to be held")


def test_two_boards_with_one_small_vm(boards):
    vm = start(boards, "flexible", 2)
    await_held(boards, "flexible", 2)
    arguments = ["status", "--json", "--pool", "flexible", "--kubeconfig", str(boards.plane.kubeconfig)]
    assert json.loads(CliRunner().invoke(root, arguments).stdout)["pools"][0]["free"] == {
        "1": 14,
        "2": 7,
        "4": 3,
        "8": 1,
    }
    boards.stop_workload(vm)
    await_held(boards, "flexible", 0)


def trial(lab, name):
    rng, nodes = random.Random(name), [f"{name}-1", f"{name}-2"]
    gpus = [gpu.address for gpu in lab.nodes[nodes[0]].host.layout.gpus]
    broken, cordoned = rng.sample(gpus, 2)
    lab.nodes[nodes[0]].host.remove_from_bus(broken)
    note = {f"cordon.v1.gpu-fabric.io/{cordoned.replace(':', '-')}": "trial"}
    lab.api.patch(kinds.NODE, nodes[0], {"metadata": {"annotations": note}})
    wait_for(lambda: len(seen(lab, name).nodes[0].out_of_service) == 2, "both GPUs to be out of service")
    counts = []
    for size, closed in ((8, False), (4, False), (1, True), (2, rng.random() < 0.5)):
        others = (
            {} if size == 8 else {pod: other for other in rng.sample((1, 2), 2) if (pod := start(lab, name, other))}
        )
        lab.api.patch(kinds.NODE, nodes[1], {"spec": {"unschedulable": closed}})
        said = await_held(lab, name, sum(others.values())).pools[0].free[str(size)]
        started = []
        while pod := start(lab, name, size):
            started.append(pod)
            await_held(lab, name, sum(others.values()) + size * len(started))
        counts.append((size, said, len(started)))
        for pod in (*others, *started):
            lab.stop_workload(pod)
        await_held(lab, name, 0)
    return counts


def test_as_many_vms_start_as_free_says_with_faulty_and_cordoned_gpus_and_a_cordoned_node(boards):
    with ThreadPoolExecutor(len(POOLS)) as threads:
        results = dict(zip(POOLS, threads.map(lambda name: trial(boards, name), POOLS), strict=True))
    assert all(said == started for counts in results.values() for _, said, started in counts), results
    assert all(sum(started for _, _, started in counts) > 4 for counts in results.values()), results

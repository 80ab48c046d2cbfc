"""A tenant's quota and `wholeBoard`, enforced by a real API server."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec
from gpu_fabric.manifests.guest.vm import virtual_machine_objects
from gpu_fabric.manifests.installation import crds
from gpu_fabric.manifests.pool import pool_objects
from gpu_fabric.manifests.quota import quota_objects
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.quota import QuotaSpec
from tests.manifests.conftest import Scope
from tests.manifests.schemas import launcher_pod, open_crd
from tests.spec.declarations import OWN_DRA, SHARED, pool, vm

pytestmark = pytest.mark.lab

QUOTA = kinds.Kind("v1", "ResourceQuota", "resourcequotas")
HGX, CLASS = "gpu-fabric.io/q-hgx", "q-hgx.gpu-fabric.io"
LONG = f"q.example/{'n' * 60}"
NAMED = {
    "q-hgx": pool("q-hgx", **SHARED),
    "q-own": pool("q-own", devicePlugin={"resourceName": "q.example/own"}),
    "q-pods": pool("q-pods", workload="container"),
}
LATER = [
    pool("q-later", devicePlugin={"resourceName": "q.example/later"}),
    pool("q-long", devicePlugin={"resourceName": LONG}),
    pool("q-twin", devicePlugin={"resourceName": "q.example/own"}),
    pool("q-jobs", workload="container"),
]
_serial = itertools.count()


def pod(*limits, init=(), **spec):
    def containers(every, prefix):
        return [{"name": f"{prefix}{n}", "image": "app", "resources": {"limits": each}} for n, each in enumerate(every)]

    spec |= {"containers": containers(limits or [{}], "main"), "initContainers": containers(init, "init")}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": f"p{next(_serial)}"}, "spec": spec}


def on(name, *limits, **spec):
    return pod(*limits, nodeSelector={"example.com/pool": name}, **spec)


def claim(*requests, kind="ResourceClaim", spec=None):
    spec = spec or {"devices": {"requests": [{"name": f"r{n}"} | each for n, each in enumerate(requests)]}}
    content = spec if kind == "ResourceClaim" else {"spec": spec}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": kind,
        "metadata": {"name": f"c{next(_serial)}"},
        "spec": content,
    }


def exactly(device_class=CLASS, count=1, **more):
    return {"exactly": {"deviceClassName": device_class, **(more or {"count": count})}}


def machine(*device_names):
    gpus = [{"name": f"d{n}", "deviceName": name} for n, name in enumerate(device_names)]
    spec = {"template": {"spec": {"domain": {"devices": {"gpus": gpus}}}}}
    return {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": {"name": "vm"}, "spec": spec}


def give_quota(scope, gpus, **keys):
    for obj in quota_objects(QuotaSpec.parse({"namespace": scope.name, "gpus": gpus, **keys}), NAMED).values():
        scope.create(obj)
    wait_for(lambda: scope.api.get(QUOTA, names.QUOTA, scope.name).get("status", {}).get("used"), "the quota's status")
    for closed in ("gpu-fabric.io/other", "q.example/later"):
        wait_for(lambda closed=closed: "closed" in (scope.refusal(pod({closed: 1})) or ""), "the policies", 90)


@pytest.fixture(scope="module")
def pools(module_scope):
    module_scope.define(crds.definitions()["crd-gpupools"])
    for kind in ("VirtualMachine", "VirtualMachineInstance"):
        module_scope.define(open_crd(kind))
    for each in (*NAMED.values(), *LATER):
        module_scope.create(pool_objects(each, DeploymentOptions())["object"])


@pytest.fixture(scope="module")
def tenant(pools, module_scope):
    give_quota(module_scope, {"q-hgx": 4, "q-own": 2, "q-pods": 2}, sizes=[1, 2])
    return module_scope


@pytest.mark.parametrize(
    "allowed",
    [
        pod(),
        pod({"example.com/nic": 3, "devices.kubevirt.io/kvm": 1}),
        pod({HGX: 2, f"{HGX}-audio": 2}),
        pod({f"{HGX}-x2": 2, f"{HGX}-slots": 2}, init=[{f"{HGX}-x2": 2}]),
        on("q-own", {"q.example/own": 2}),
        on("q-pods", {"nvidia.com/gpu": 1}),
        on("elsewhere", {"q.example/later": 1}),  # no node of that pool can have it
        claim(exactly(), exactly(), exactly("nic.example.com", 5)),
        machine(f"{HGX}-x2", f"{HGX}-x2"),
        machine(),
    ],
)
def test_what_is_within_the_quota_is_admitted(tenant, allowed):
    assert tenant.refusal(allowed) is None


@pytest.mark.parametrize(
    ("refused", "why"),
    [
        (pod({"gpu-fabric.io/not-yet": 1}), "gpu-fabric.io/not-yet is closed to this namespace"),
        (pod({}, init=[{"gpu-fabric.io/q-hgx2-x1": 1}]), "has 4 GPUs of pool q-hgx, 2 GPUs of pool q-own"),
        (pod({f"deviceclass.resource.kubernetes.io/{CLASS}": 1}), ""),
        (pod({"q.example/later-x2": 2}), "pool q-later, which is closed"),
        (machine("q.example/later"), "pool q-later, which is closed"),
        (pod({f"q.example/{'n' * 48}-0a1b2c3d-slots": 1}), "pool q-long, which is closed"),
        (pod({"q.example/own": 1}), "pool q-twin, which is closed"),
        (on("q-twin", {"q.example/own": 1}), "pool q-twin, which is closed"),
        (on("q-jobs", {"nvidia.com/gpu": 1}), "pool q-jobs, which is closed"),
        (on("q-pods", {"nvidia.com/mig-1g.10gb": 1}), "does not count nvidia.com/mig-1g.10gb"),
        (machine("gpu-fabric.io/not-yet"), "is closed"),
        (claim(exactly("not-yet.gpu-fabric.io")), "not-yet.gpu-fabric.io is closed"),
        (claim(exactly("vfio.gpu.nvidia.com"), kind="ResourceClaimTemplate"), "vfio.gpu.nvidia.com is closed"),
        (claim({"firstAvailable": [{"name": "a", "deviceClassName": "gpu.nvidia.com"}]}), "is closed"),
        (pod({f"{HGX}-x4": 4}), "allows 1 or 2 GPUs in one VM"),
        (pod({HGX: 2}, {f"{HGX}-x2": 2}), "allows 1 or 2 GPUs"),
        (pod({HGX: 1}, init=[{HGX: 3}]), "allows 1 or 2 GPUs"),
        (machine(HGX, HGX, HGX), "allows 1 or 2 GPUs"),
        (claim(exactly(count=2), exactly()), "allows 1 or 2 GPUs"),
        (claim(exactly(allocationMode="All")), "allows 1 or 2 GPUs"),
        (claim({"firstAvailable": [{"name": "a", "deviceClassName": CLASS, "count": 4}]}), "allows 1 or 2 GPUs"),
        (on("q-hgx", resourceClaims=[{"name": n, "resourceClaimName": n} for n in "ab"]), "in one claim"),
        (pod({f"{HGX}-nvswitch": 1}), "exceeded quota"),
        (claim(exactly(f"{CLASS}.nvswitch")), "exceeded quota"),
        (pod({f"example.com/r{n}": 1 for n in range(300)}), "over 256 resources"),
    ],
)
def test_no_name_size_claim_or_pool_leads_around_it(tenant, refused, why):
    assert why in (tenant.refusal(refused) or "admitted") != "admitted"


def test_a_claim_of_nvidias_driver_must_keep_off_a_closed_pool(tenant):
    live = tenant.api.get(kinds.GPU_POOL, "q-later")
    counts = dict.fromkeys(("total", "ready", "progressing", "waiting", "failed"), 0)
    status = {"observedGeneration": 1, "progress": "", "phase": "Ready", "nodes": counts, "gpus": 0, "publisher": "dra"}
    tenant.api.replace(live | {"status": status}, "status")
    claims = {"resourceClaims": [{"name": "gpus", "resourceClaimName": "mine"}]}
    assert "pool q-later" in wait_for(lambda: tenant.refusal(pod(**claims)), "the policy to see the status")
    assert tenant.refusal(on("q-hgx", **claims)) is None


@pytest.mark.parametrize("keys", [SHARED, SHARED | OWN_DRA], ids=["plugin", "dra"])
def test_the_guests_that_we_generate_are_admitted(tenant, keys):
    objects = virtual_machine_objects(vm(pool("q-hgx", **keys), gpus=2), "vm")
    guests = [*objects.values(), launcher_pod(objects["virtual-machine"], tenant.name)]
    assert list(map(tenant.refusal, guests)) == [None] * len(guests)


def test_gpus_are_summed_over_names_and_claims_even_when_asked_for_at_once(pools, scope):
    give_quota(scope, {"q-hgx": 4})
    kinds_of_request = [
        lambda: pod({HGX: 2}),
        lambda: pod({f"{HGX}-x2": 2}),
        lambda: pod({f"{HGX}-x1": 1}, {f"{HGX}-x1": 1}),
        lambda: claim(exactly(count=2)),
    ]

    def attempt(make):
        try:
            return scope.create(scope.inside(make()))
        except ApiError as error:
            return str(error)

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(attempt, kinds_of_request * 4))
    answers += map(attempt, kinds_of_request)  # a burst may be refused whole
    first, _ = (each for each in answers if isinstance(each, dict))
    assert any("has 4 GPUs of pool q-hgx, and 4 are in use" in each for each in answers if isinstance(each, str))

    scope.api.delete(kinds.kind_of(first), first["metadata"]["name"], scope.name, gracePeriodSeconds=0)
    wait_for(lambda: isinstance(attempt(kinds_of_request[1]), dict), "the GPUs to be given back")


def test_a_quota_that_names_no_pool_closes_all_and_leaves_other_namespaces_alone(pools, scope, control_plane):
    give_quota_without_status = quota_objects(QuotaSpec.parse({"namespace": scope.name, "gpus": {}}), {})
    for obj in give_quota_without_status.values():
        scope.create(obj)
    assert "has no pool" in wait_for(lambda: scope.refusal(pod({HGX: 1})), "the policies")
    assert scope.refusal(pod()) is None
    other = Scope(control_plane)
    assert other.refusal(pod({HGX: 8})) is None
    other.close()


BOARD = "gpu-fabric.io/q-board"
WHOLE = {"wholeBoard": True, "devices": {"ids": ["10de:2330"]}}


def board_claim(gpus, switches=0, *, partitioned=False):
    return claim(spec=claim_spec("q-board.gpu-fabric.io", gpus, partitioned=partitioned, nvswitches=switches))


def test_with_whole_board_part_of_a_board_is_refused(pools, scope):
    for role, obj in pool_objects(pool("q-board", **WHOLE), DeploymentOptions()).items():
        if role != "object":
            scope.create(obj)
    parts = [
        pod({f"{BOARD}-nvswitch": 1}),
        pod({BOARD: 8}),
        pod({BOARD: 7, f"{BOARD}-nvswitch": 4}),
        pod({BOARD: 8, f"{BOARD}-nvswitch": 3}),
        pod({BOARD: 8}, {f"{BOARD}-nvswitch": 4}),
        pod({f"{BOARD}-x4": 4, f"{BOARD}-slots": 4}),
        machine(BOARD),
        board_claim(8),
        board_claim(0, 1),
        board_claim(4, partitioned=True),
    ]
    wait_for(lambda: all(map(scope.refusal, parts)), "the policies")
    assert [each for each in map(scope.refusal, parts) if "gives no part of a board. Ask for" not in each] == []
    generated = virtual_machine_objects(vm(pool("q-board", **WHOLE), gpus=8, nvswitches=4), "vm")["virtual-machine"]
    wholes = [generated, launcher_pod(generated, scope.name), pod({f"{BOARD}-x8": 8, f"{BOARD}-slots": 8}), pod()]
    wholes += [board_claim(8, 4), board_claim(8, partitioned=True)]
    assert list(map(scope.refusal, wholes)) == [None] * len(wholes)

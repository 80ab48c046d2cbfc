"""The request policies, enforced by a real API server."""

import pytest
import yaml

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.guest.vm import kata_pod_spec, virtual_machine_objects
from gpu_fabric.manifests.publishers import device_plugin_objects
from gpu_fabric.spec.cluster import DeploymentOptions
from tests.manifests.schemas import launcher_pod, open_crd
from tests.spec.declarations import SHARED, kata, pool, vm

pytestmark = pytest.mark.lab

FLEXIBLE = {"name": "flex", "devicePlugin": {"resourceName": "t.example/flex"}}
FIXED = {"name": "fixed", "devicePlugin": {"resourceName": "t.example/fixed", "partitions": [4, 2, 1, 1]}}
TWO = {"flex-x2": 2, "flex-slots": 2}


def container(limits, name="main", **fields):
    resources = {"limits": {f"t.example/{key}": count for key, count in limits.items()}}
    return {"name": name, "image": "example.com/app", "resources": resources, **fields}


def pod(*containers, init=()):
    spec = {"containers": list(containers), "initContainers": list(init)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}


def machine(*names, slots=None, key="gpus"):
    domain = {"devices": {key: [{"name": f"d{n}", "deviceName": f"t.example/{name}"} for n, name in enumerate(names)]}}
    if slots:
        domain["resources"] = {"limits": {"t.example/flex-slots": slots}}
    spec = {"runStrategy": "Always", "template": {"spec": {"domain": domain}}}
    return {"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachine", "metadata": {"name": "vm"}, "spec": spec}


@pytest.fixture(scope="module")
def cluster(module_scope):
    for kind in ("VirtualMachine", "VirtualMachineInstance"):
        module_scope.define(open_crd(kind))
    module_scope.create(module_scope.inside(machine("fixed-x8") | {"metadata": {"name": "older"}}))
    for keys in (FLEXIBLE, FIXED):
        # As a pool's own stack renders them when the mode is declared elsewhere.
        for obj in device_plugin_objects(pool(**keys), DeploymentOptions()).values():
            module_scope.create(obj)
    wrong = [make(name) for name in ("flex-x2", "fixed-x2") for make in (machine, lambda n: pod(container({n: 1})))]
    wait_for(lambda: all(map(module_scope.refusal, wrong)), "the policies")
    return module_scope


@pytest.mark.parametrize(
    "allowed",
    [
        pod({"name": "main", "image": "example.com/app"}),
        pod(container({"other-x2": 3})),
        pod(container({"flex": 3, "flex-audio": 3, "flex-nvswitch": 4})),
        pod(container({"flex-nvswitch": 4})),
        pod(container({"flex-x2": "2000m", "flex-slots": "2.0"})),
        pod(container({"fixed-x4": 4}), {"name": "helper", "image": "example.com/app"}),
        pod(container(TWO), container({"flex-x1": 1, "flex-slots": 1}, "second")),
        pod(container(TWO), init=[container(TWO, "prepare")]),
        pod(container({}), init=[container(TWO, "sidecar", restartPolicy="Always")]),
        machine(),
        machine("flex", "flex", "flex"),
        machine("flex-x2", "flex-x2", slots=2),
        machine("flex-x2", "flex-x2", slots="2", key="hostDevices"),
        machine() | {"spec": {"instancetype": {"name": "large"}}},
    ],
)
def test_a_right_request_is_admitted(cluster, allowed):
    assert cluster.refusal(allowed) is None


@pytest.mark.parametrize(
    ("refused", "advice"),
    [
        (pod(container({"flex-x2": 1, "flex-slots": 1})), "write: {t.example/flex-x2: 2, t.example/flex-slots: 2}"),
        (pod(container({"flex-x2": 4, "flex-slots": 4})), "write: {t.example/flex-x2: 2, t.example/flex-slots: 2}"),
        (pod(container({"flex-x4": 4})), "write: {t.example/flex-x4: 4, t.example/flex-slots: 4}"),
        (pod(container({"flex-x8": 8, "flex-slots": 1})), "write: {t.example/flex-x8: 8, t.example/flex-slots: 8}"),
        (pod(container({"flex-slots": 8})), "only counts the GPUs of a partition"),
        (pod(container({"flex-x2": 2, "flex-x1": 1, "flex-slots": 3})), "exactly one partition"),
        (pod(container({}), init=[container(TWO, "prepare")]), "only an init container"),
        (pod(container({}), init=[container({"flex": 1}, "prepare")]), "only an init container"),
        (pod(container(TWO), init=[container({"flex-x2": 1}, "prepare")]), "is asked for whole"),
        (pod(container({"flex-audio": 1})), "at least as many of t.example/flex"),
        (pod(container({"fixed-x2": 3})), "write: {t.example/fixed-x2: 2}"),
        (pod(container({"fixed-x8": 8})), "has the layout [4, 2, 1, 1], with no partition of 8"),
        (pod(container({"fixed-x2": 2, "fixed-slots": 2})), "Remove t.example/fixed-slots"),
        (machine("flex-x2", slots=2), "{name: gpu1, deviceName: t.example/flex-x2}]"),
        (machine("flex-x2", "flex-x2"), "domain.resources.limits: {t.example/flex-slots: 2}"),
        (machine("fixed-x2", "fixed-x2", "fixed-x1"), "exactly one partition"),
        (machine("fixed-x8"), "with no partition of 8"),
        (machine("flex-audio", key="hostDevices"), "at least as many of t.example/flex"),
        (
            machine() | {"kind": "VirtualMachineInstance", "spec": machine("fixed-x4")["spec"]["template"]["spec"]},
            "t.example/fixed-x4 is a partition of 4 GPUs",
        ),
    ],
)
def test_a_wrong_request_is_refused_with_the_lines_to_write(cluster, refused, advice):
    assert advice in cluster.refusal(refused)


def test_the_advice_can_be_pasted(cluster):
    wrong = pod(container({"flex-x4": 1}))
    wrong["spec"]["containers"][0]["resources"]["limits"] = yaml.safe_load(cluster.refusal(wrong).split("write: ")[1])
    assert cluster.refusal(wrong) is None


@pytest.mark.parametrize(("keys", "gpus"), [(FLEXIBLE, 1), (FLEXIBLE, 8), (FIXED, 2)])
def test_the_guests_that_we_generate_are_admitted(cluster, keys, gpus):
    generated = virtual_machine_objects(vm(pool(**keys, **SHARED), gpus=gpus), "vm")["virtual-machine"]
    kata_spec = kata_pod_spec(kata(pool(workload="kata", **keys, **SHARED), gpus=gpus, runtimeClassName=f"k{gpus}"))
    cluster.create(
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": f"k{gpus}"}, "handler": "kata"}
    )
    for guest in (generated, launcher_pod(generated, cluster.name), pod() | {"spec": kata_spec}):
        assert cluster.refusal(guest) is None


def test_a_vm_from_before_the_layout_can_still_be_stopped(cluster):
    halted = cluster.api.patch(kinds.kind_of(machine()), "older", {"spec": {"runStrategy": "Halted"}}, cluster.name)
    assert halted["spec"]["runStrategy"] == "Halted"


def test_the_pod_policy_passes_the_type_checker(cluster):
    policy = device_plugin_objects(pool(**FLEXIBLE), DeploymentOptions())["pod-request-policy"]

    def checked():
        status = cluster.api.get(kinds.kind_of(policy), policy["metadata"]["name"]).get("status", {})
        return status if "typeChecking" in status else None

    assert wait_for(checked, "the type check")["typeChecking"] == {}

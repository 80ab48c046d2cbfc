"""What a VM can have besides GPUs."""

import pytest

from gpu_fabric.lab.kubevirt.admission import refusals
from gpu_fabric.manifests.guest.vm import kata_pod_spec, virtual_machine_objects
from gpu_fabric.spec import SpecError
from tests.manifests.schemas import check_vm
from tests.spec.declarations import kata, pool, vm

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5 me@example.com"
APART = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "kubernetes.io/hostname"}
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
EVERYTHING = {
    "networks": [
        {"name": "storage", "networkName": "nets/storage"},
        {"name": "ib", "networkName": "ib", "binding": "sriov"},
    ],
    "disks": [{"name": "scratch", "size": "2Ti", "storageClass": "local"}, {"name": "data", "claimName": "datasets"}],
    "sshKeys": [f"{KEY}\r\n"],
    "annotations": {"example.com/owner": "team a: ${x}"},
    "priorityClassName": "training",
    "affinity": {"podAffinity": {PREFERRED: [{"weight": 1, "podAffinityTerm": APART}]}},
    "patch": {"template": {"spec": {"hostname": "big", "evictionStrategy": None, "domain": {"devices": {"rng": {}}}}}},
}


@pytest.fixture(scope="module")
def objects():
    return virtual_machine_objects(vm(pool(), **EVERYTHING), "vm")


def test_kubevirts_own_schemas_and_rules_accept_it(upstream, objects):
    check_vm(upstream, objects["virtual-machine"])
    assert refusals(objects["virtual-machine"], {}) == []


def test_each_option_reaches_its_place(objects):
    machine = objects["virtual-machine"]
    template = machine["spec"]["template"]
    spec, devices = template["spec"], template["spec"]["domain"]["devices"]
    assert spec["networks"][1] == {"name": "storage", "multus": {"networkName": "nets/storage"}}
    assert devices["interfaces"][1:] == [{"name": "storage", "bridge": {}}, {"name": "ib", "sriov": {}}]
    assert [each["name"] for each in devices["disks"]] == ["root", "cloud-init", "scratch", "data"]
    assert spec["volumes"][2:] == [
        {"name": "scratch", "dataVolume": {"name": "vm-scratch"}},
        {"name": "data", "persistentVolumeClaim": {"claimName": "datasets"}},
    ]
    assert [each["spec"]["source"] for each in machine["spec"]["dataVolumeTemplates"]] == [{"blank": {}}]
    assert objects["ssh-keys"]["stringData"] == {"key0": KEY}
    assert spec["accessCredentials"][0]["sshPublicKey"]["source"]["secret"]["secretName"] == "vm-ssh-keys"
    assert machine["metadata"]["annotations"] == template["metadata"]["annotations"] == EVERYTHING["annotations"]
    assert [term["weight"] for term in spec["affinity"]["podAffinity"][PREFERRED]] == [1, 12, 25, 50]
    assert (spec["priorityClassName"], spec["hostname"], "evictionStrategy" in spec) == ("training", "big", False)
    assert (devices["rng"], len(devices["gpus"])) == ({}, 1)


def test_a_kata_pod_takes_a_priority_class_and_an_affinity():
    spec = kata_pod_spec(kata(pool(workload="kata"), priorityClassName="low", affinity=EVERYTHING["affinity"]))
    assert (spec["priorityClassName"], spec["affinity"]) == ("low", EVERYTHING["affinity"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"sshKeys": ["-----BEGIN OPENSSH PRIVATE KEY-----\nhush"]}, r"sshKeys\[0\]: is not one public SSH key"),
        ({"sshKeys": [f"{KEY}\n{KEY}"]}, "is not one public SSH key"),
        ({"disks": [{"name": "a"}]}, "give either size"),
        ({"disks": [{"name": "a", "claimName": "a", "storageClass": "b"}]}, "has no effect on an existing claim"),
        ({"disks": [{"name": "root", "size": "1Gi"}]}, "is taken in this VM"),
        ({"networks": [{"name": "a", "networkName": "a"}] * 2}, r"networks\[1\].name"),
        ({"affinity": {"node_affinity": {}}}, "use one of nodeAffinity"),
        ({"waitUntilRunning": True, "runStrategy": "Halted"}, "would wait in vain"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(keys, message):
    with pytest.raises(SpecError, match=message):
        vm(pool(), **keys)

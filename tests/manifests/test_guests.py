import json

import jsonschema
import pytest

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.guest.vm import kata_pod_spec, virtual_machine_objects
from gpu_fabric.spec import SpecError
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from tests.manifests.schemas import check_vm
from tests.spec.declarations import SHARED, dra_pool, kata, pool, vm

FIXED = pool(devicePlugin={"partitions": [4, 2, 1, 1]}, **SHARED)
GRACE = pool(nodeImage={"os": "ubuntu", "cpu": "grace"})
KATA = pool(workload="kata")
EVERYTHING = {
    "name": "trainer",
    "namespace": "team",
    "labels": {"app": "trainer"},
    "diskSize": "200Gi",
    "storageClass": "fast",
    "imagePullSecret": "registry",
    "userDataSecret": "boot",
    "numaPinning": True,
    "runStrategy": "RerunOnFailure",
    "tolerations": [{"key": "team", "value": "a", "effect": "NoExecute", "tolerationSeconds": 30}],
}


def machine(on, **keys):
    return virtual_machine_objects(vm(on, **keys), "vm")["virtual-machine"]


def instance(on, **keys):
    return machine(on, **keys)["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("on", "keys"),
    [
        (pool(), {"userData": "#cloud-config\n", "imagePullSecret": "registry", "audio": 1}),
        (pool(), {"gpus": 8, "nvswitches": 4} | EVERYTHING),
        (pool(**SHARED), {"gpus": 2}),
        (FIXED, {"gpus": 4, "hugepageSize": "2Mi"}),
        (dra_pool(**SHARED), {"gpus": 2} | EVERYTHING),
        (GRACE, {}),
    ],
)
def test_a_vm_passes_kubevirts_schemas(upstream, on, keys):
    check_vm(upstream, machine(on, **keys))


def test_those_schemas_catch_a_misspelt_field(upstream):
    misspelt = machine(pool())
    misspelt["spec"]["template"]["spec"]["domain"]["devices"]["gpus"][0]["devicename"] = "a"
    with pytest.raises(jsonschema.ValidationError, match="devicename"):
        check_vm(upstream, misspelt)


def test_a_vm_can_map_large_bars_and_never_blocks_a_drain():
    spec = instance(pool(), gpus=2)
    assert spec["domain"]["cpu"] == {"model": "host-passthrough", "cores": 8}
    assert spec["domain"]["memory"] == {"guest": "32Gi"}
    assert spec["domain"]["machine"] == {"type": "q35"}
    assert spec["domain"]["firmware"] == {"bootloader": {"efi": {"secureBoot": False}}}
    assert spec["evictionStrategy"] == "None"
    assert spec["nodeSelector"] == {"example.com/pool": "hgx"}
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


def test_a_vm_on_arm_gets_that_machine_type():
    spec = instance(GRACE)
    assert (spec["architecture"], spec["domain"]["machine"]["type"]) == ("arm64", "virt")


def test_numa_pinning_sets_all_three_things_that_it_needs():
    domain = instance(pool(), numaPinning=True)["domain"]
    assert domain["cpu"]["dedicatedCpuPlacement"] is True
    assert domain["cpu"]["numa"] == {"guestMappingPassthrough": {}}
    assert domain["memory"]["hugepages"] == {"pageSize": "1Gi"}


@pytest.mark.parametrize(
    ("on", "name", "resources"),
    [
        (pool(), "gpu-fabric.io/hgx", None),
        (pool(**SHARED), "gpu-fabric.io/hgx-x2", {"limits": {"gpu-fabric.io/hgx-slots": "2"}}),
        (FIXED, "gpu-fabric.io/hgx-x2", None),
    ],
)
def test_a_vm_asks_for_what_its_pool_offers(on, name, resources):
    assert list(virtual_machine_objects(vm(on, gpus=2), "vm")) == ["virtual-machine"]
    domain = instance(on, gpus=2)["domain"]
    assert domain["devices"]["gpus"] == [{"name": "gpu0", "deviceName": name}, {"name": "gpu1", "deviceName": name}]
    assert domain.get("resources") == resources


def test_switches_and_audio_are_host_devices():
    entries = instance(pool(), gpus=8, nvswitches=4, audio=1)["domain"]["devices"]["hostDevices"]
    assert [each["deviceName"] for each in entries] == ["gpu-fabric.io/hgx-nvswitch"] * 4 + ["gpu-fabric.io/hgx-audio"]


def test_a_whole_board_without_its_switches_is_warned_of():
    assert "get no NVLink" in str(*vm(pool(), gpus=8).warnings())
    assert [*vm(pool(), gpus=8, nvswitches=4).warnings(), *vm(pool(**SHARED), gpus=8).warnings()] == []


def test_by_dra_each_gpu_has_its_own_request_in_one_partition():
    objects = virtual_machine_objects(vm(dra_pool(**SHARED), gpus=2, namespace="team"), "vm")
    template, spec = objects["claim-template"], objects["virtual-machine"]["spec"]["template"]["spec"]
    claim = template["spec"]["spec"]["devices"]

    assert template["metadata"]["namespace"] == "team"
    assert spec["resourceClaims"] == [{"name": "gpus", "resourceClaimTemplateName": template["metadata"]["name"]}]
    assert [(each["claimName"], each["requestName"]) for each in spec["domain"]["devices"]["gpus"]] == [
        ("gpus", request["name"]) for request in claim["requests"]
    ]
    assert [request["exactly"]["count"] for request in claim["requests"]] == [1, 1]
    assert claim["constraints"] == [{"matchAttribute": "gpu.nvidia.com/partition2"}]
    (config,) = claim["config"]
    assert config["opaque"]["parameters"]["iommu"] == {"backendPolicy": "LegacyOnly", "enableAPIDevice": True}


def test_the_claim_template_is_renamed_only_when_the_claim_changes():
    def name(**keys):
        return virtual_machine_objects(vm(dra_pool(), **keys), "vm")["claim-template"]["metadata"]["name"]

    assert name(gpus=2) == name(gpus=2, memory="8Gi") != name(gpus=3)


def test_user_data_stays_text_and_is_the_same_as_windows_saves_it():
    text = "#cloud-config\nruncmd: [\"echo $(id) 'é'\"]\n"
    clean, saved = instance(pool(), userData=text), instance(pool(), userData="\ufeff" + text.replace("\n", "\r\n"))
    assert clean == saved
    assert clean["volumes"][1]["cloudInitNoCloud"] == {"userData": text}


def test_an_output_survives_a_stack_reference_and_later_keys():
    output = json.loads(json.dumps(pool_output(pool(**SHARED))), parse_int=float)
    output |= {"nodeImage": {"userData": "x"}, "later": 1, "resources": output["resources"] | {"later": "a.io/b"}}
    arguments = {"pool": output, "image": "example.com/disk:1", "gpus": 2.0, "memory": "32gi"}
    assert VirtualMachineSpec.parse(arguments) == vm(pool(**SHARED), gpus=2, memory="32Gi")


@pytest.mark.parametrize(
    ("make", "on", "keys", "expected"),
    [
        (vm, pool(**SHARED), {"gpus": 3}, "gpus = 3: is not a partition size of pool hgx; write 1 or 2 or 4 or 8"),
        (vm, dra_pool(**SHARED), {"gpus": 3}, "is not a partition size"),
        (vm, FIXED, {"gpus": 8}, "write 1 or 2 or 4"),
        (vm, pool(), {"gpus": 0}, "asks for nothing"),
        (vm, pool(), {"gpus": 10**9}, "less than or equal to 16"),
        (vm, pool(**SHARED), {"nvswitches": 4}, "keeps its NVSwitches on the host"),
        (vm, dra_pool(), {"audio": 1}, "offers no audio functions"),
        (vm, pool(), {"audio": 2}, "write at most 1"),
        (vm, KATA, {}, "has the workload kata; use kata_pod"),
        (vm, pool(devicePlugin={"enabled": False}), {}, "has both devicePlugin and dra off"),
        (vm, pool(), {"pool": "hgx"}, 'pass cluster.pools["NAME"]'),
        (vm, pool(), {"pool": {"hgx": pool_output(pool())}}, "is not the output of one pool"),
        (vm, pool(), {"pool": pool_output(pool()) | {"formatVersion": 2}}, "upgrade gpu-fabric in this stack"),
        (vm, pool(), {"memory": "64GB"}, "such as 64Gi"),
        (vm, pool(), {"memory": "1500Mi", "numaPinning": True}, "whole number of 1Gi huge pages"),
        (vm, pool(), {"userData": "é" * 1025}, "has 2050 bytes"),
        (vm, pool(), {"userData": "a", "userDataSecret": "b"}, "not both"),
        (vm, pool(), {"storageClass": "fast"}, "add diskSize"),
        (vm, pool(), {"nodeSelector": {"example.com/pool": "other"}}, "contradicts pool hgx"),
        (vm, pool(), {"tolerations": [{"value": "a"}]}, "tolerations[0].key: is required"),
        (vm, pool(), {"gpu": 2}, "did you mean gpus?"),
        (kata, pool(), {}, "use GpuVirtualMachine"),
        (kata, KATA, {"gpus": 2, "nvswitches": 4}, "panics NVIDIA's Kata guest"),
    ],
)
def test_a_guest_that_could_not_start_is_refused_with_the_fix(make, on, keys, expected):
    with pytest.raises(SpecError) as caught:
        make(on, **keys)
    (problem,) = caught.value.problems
    assert expected in str(problem)


@pytest.mark.parametrize(
    ("on", "keys", "devices"),
    [
        (KATA, {"gpus": 8, "nvswitches": 4}, {"gpu-fabric.io/hgx": "8", "gpu-fabric.io/hgx-nvswitch": "4"}),
        (KATA, {"gpus": 0, "nvswitches": 4}, {"gpu-fabric.io/hgx-nvswitch": "4"}),
        (pool(workload="kata", **SHARED), {"gpus": 4}, {"gpu-fabric.io/hgx-x4": "4", "gpu-fabric.io/hgx-slots": "4"}),
    ],
)
def test_a_kata_pod_asks_for_what_its_pool_offers(on, keys, devices):
    spec = kata_pod_spec(kata(on, cpus=2, memory="8Gi", **keys))
    assert spec["runtimeClassName"] == "kata-qemu-nvidia-gpu"
    assert spec["nodeSelector"] == {"example.com/pool": "hgx"}
    assert spec["containers"][0]["resources"] == {"limits": {"cpu": "2", "memory": "8Gi", **devices}}

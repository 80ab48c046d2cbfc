import json

import jsonschema
import pytest

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.guest.vm import kata_pod_spec, virtual_machine_objects
from gpu_fabric.spec import SpecError
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from gpu_fabric.spec.resources import reserved
from tests.manifests.schemas import check_vm
from tests.spec.declarations import SHARED, dra_pool, kata, pool, vm

FIXED = pool(devicePlugin={"partitions": [4, 2, 1, 1]}, **SHARED)
GRACE = pool(nodeImage={"os": "ubuntu", "cpu": "grace"})
KATA = pool(workload="kata")
GH200 = {"devices": {"ids": ["10de:2342"]}}
H100 = {"devices": {"ids": ["10de:2330"]}}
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
        (pool(**GH200), {"hugepageSize": "512Mi"}),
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
    assert spec["domain"]["cpu"] == {"model": "host-passthrough", "cores": 8, "sockets": 1, "maxSockets": 1}
    assert spec["domain"]["memory"] == {"guest": "32Gi"}
    assert spec["domain"]["machine"] == {"type": "q35"}
    assert spec["domain"]["firmware"] == {"bootloader": {"efi": {"secureBoot": False}}}
    assert spec["evictionStrategy"] == "None"
    assert spec["nodeSelector"] == {"example.com/pool": "hgx"}
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]


def test_a_vm_on_arm_gets_that_machine_type():
    spec = instance(GRACE)
    assert (spec["architecture"], spec["domain"]["machine"]["type"]) == ("arm64", "virt")


@pytest.mark.parametrize(("keys", "page"), [({}, "2Mi"), ({"numaPinning": True}, "1Gi")])
def test_a_vm_on_a_grace_gpu_has_what_kubevirt_needs_to_convert_it(keys, page):
    spec = instance(pool(**GH200), **keys)
    assert (spec["architecture"], spec["domain"]["machine"]["type"]) == ("arm64", "virt")
    assert spec["domain"]["cpu"]["dedicatedCpuPlacement"] is True
    assert spec["domain"]["cpu"]["numa"] == {"guestMappingPassthrough": {}}
    assert spec["domain"]["memory"]["hugepages"] == {"pageSize": page}


@pytest.mark.parametrize(
    "on", [GRACE, dra_pool(**GH200), pool(devices={"ids": ["10de:31c2"]})], ids=["no-id", "dra", "gb300"]
)
def test_a_vm_is_not_pinned_where_kubevirt_sees_no_grace_gpu(on):
    spec = instance(on)
    assert (spec["architecture"], "dedicatedCpuPlacement" in spec["domain"]["cpu"]) == ("arm64", False)


def test_the_selector_that_kubevirt_reads_last_is_one_that_it_knows_as_grace():
    entries = pool_output(pool(devices={"ids": ["10de:2342", "10de:2345"]}))["kubevirt"]["pciHostDevices"]
    assert [each["pciVendorSelector"] for each in entries if each["resourceName"] == "gpu-fabric.io/hgx"] == [
        "10DE:2342"
    ]


def test_more_than_255_cpus_are_warned_of_on_amd64():
    (warning,) = vm(pool(), cpus=256).warnings()
    assert (warning.path, "at most 255" in warning.message) == (("cpus",), True)
    assert [*vm(pool(), cpus=255).warnings(), *vm(GRACE, cpus=256).warnings()] == []


def test_numa_pinning_sets_all_three_things_that_it_needs():
    domain = instance(pool(), numaPinning=True)["domain"]
    assert domain["cpu"]["dedicatedCpuPlacement"] is True
    assert domain["cpu"]["numa"] == {"guestMappingPassthrough": {}}
    assert domain["memory"]["hugepages"] == {"pageSize": "1Gi"}


@pytest.mark.parametrize(
    ("on", "name", "resources"),
    [
        (pool(), "gpu-fabric.io/hgx", {}),
        (pool(**SHARED), "gpu-fabric.io/hgx-x2", {"limits": {"gpu-fabric.io/hgx-slots": "2"}}),
        (FIXED, "gpu-fabric.io/hgx-x2", {}),
    ],
)
def test_a_vm_asks_for_what_its_pool_offers(on, name, resources):
    assert list(virtual_machine_objects(vm(on, gpus=2), "vm")) == ["virtual-machine"]
    domain = instance(on, gpus=2)["domain"]
    assert domain["devices"]["gpus"] == [{"name": "gpu0", "deviceName": name}, {"name": "gpu1", "deviceName": name}]
    assert domain["resources"] == {"requests": {"memory": "32Gi"}} | resources


def test_switches_and_audio_are_host_devices():
    entries = instance(pool(), gpus=8, nvswitches=4, audio=1)["domain"]["devices"]["hostDevices"]
    assert [each["deviceName"] for each in entries] == ["gpu-fabric.io/hgx-nvswitch"] * 4 + ["gpu-fabric.io/hgx-audio"]


def test_a_whole_board_without_its_switches_is_warned_of():
    assert "get no NVLink" in str(*vm(pool(), gpus=8).warnings())
    assert [*vm(pool(), gpus=8, nvswitches=4).warnings(), *vm(pool(**SHARED), gpus=8).warnings()] == []


@pytest.mark.parametrize(
    "guest",
    [
        vm(pool(**H100), gpus=2),
        vm(pool(**H100), gpus=7, nvswitches=4),
        vm(pool(**H100), gpus=8, nvswitches=2),
        vm(dra_pool(**H100), gpus=8),
        kata(pool(workload="kata", **H100), gpus=2),
    ],
)
def test_part_of_an_hgx_board_is_told_that_cuda_will_not_start(guest):
    (warning,) = guest.warnings()
    assert "error 802" in warning.message
    assert "NVreg_NvLinkDisable=1" in warning.message


@pytest.mark.parametrize(
    "guest",
    [
        vm(pool(**H100)),
        vm(pool(**H100), gpus=8, nvswitches=4),
        vm(pool(**H100, **SHARED), gpus=2),
        vm(pool(devices={"ids": ["10de:2331"]}), gpus=2),
    ],
)
def test_shapes_that_nvidia_supports_get_no_warning(guest):
    assert list(guest.warnings()) == []


@pytest.mark.parametrize("length", [54, 55, 60, 61, 63])
def test_a_long_resource_name_is_kept_and_the_names_made_from_it_fit(length):
    base, sibling = (f"nvidia.com/{'G' * (length - 1)}{last}" for last in "AB")
    names, others = (reserved(pool(devicePlugin={"resourceName": name})) for name in (base, sibling))
    assert names.gpus == base
    assert max(len(name.partition("/")[2]) for name in names.all()) == 63
    assert len({*names.all(), *others.all()}) == 16
    assert (names.nvswitches == f"{base}-nvswitch") == (length <= 54)
    assert (names.partitions[2] == f"{base}-x2") == (length <= 60)


def test_a_shortened_name_never_changes():
    base = "nvidia.com/GB202GL_RTX_PRO_6000_BLACKWELL_MAXQ_WORKSTATION_EDITION"
    assert pool_output(pool(devicePlugin={"resourceName": base}))["resources"] == {
        "gpus": base,
        "audio": f"{base}-audio",
        "nvswitches": "nvidia.com/GB202GL_RTX_PRO_6000_BLACKWELL_MAXQ_WORKSTATI-66c04b6b-nvswitch",
    }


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


def test_on_arm_a_kata_pod_gets_the_only_class_that_is_installed_there():
    on = pool(workload="kata", **GH200)
    assert kata_pod_spec(kata(on))["runtimeClassName"] == "kata-qemu-nvidia-gpu-runtime-rs"
    assert list(kata(on).warnings()) == []
    given = kata(on, runtimeClassName="kata-qemu-nvidia-gpu")
    assert kata_pod_spec(given)["runtimeClassName"] == "kata-qemu-nvidia-gpu"
    assert "amd64 only" in str(*given.warnings())

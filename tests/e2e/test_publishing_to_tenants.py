"""KubeVirt's configuration and the tenants' examples, through `pulumi up`."""

from pathlib import Path

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.nvidia import SimulatedNvidia
from gpu_fabric.lab.processes import wait_for
from tests.e2e.stacks import pool
from tests.manifests.schemas import check_vm, kubevirt_crd, launcher_pod, open_crd
from tests.spec.declarations import DRA, SHARED

pytestmark = pytest.mark.lab

EXAMPLES = Path(__file__).parents[2] / "examples"
VM = kinds.Kind("kubevirt.io/v1", "VirtualMachine", "virtualmachines")
TEMPLATE = kinds.Kind("resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates")
NIC = {"pciVendorSelector": "15B3:1021", "resourceName": "example.com/nic"}
THEIRS = {
    "developerConfiguration": {"featureGates": ["Snapshot"]},
    "permittedHostDevices": {"pciHostDevices": [NIC]},
}
POOLS = [pool("hgx", **SHARED), pool("claims", **SHARED, **DRA), pool("kata", workload="kata")]


def example(stacks, name, **config):
    stack = stacks.new(name, (EXAMPLES / name / "__main__.py").read_text())
    (stack.folder / "Pulumi.yaml").write_text((EXAMPLES / name / "Pulumi.yaml").read_text())
    stack.configure(platform="organization/platform/test", **config)
    return stack


def install_kubevirt(lab, upstream):
    def created():
        metadata = {"name": "kubevirt", "namespace": "default"}
        try:
            return lab.api.create(
                {
                    "apiVersion": "kubevirt.io/v1",
                    "kind": "KubeVirt",
                    "metadata": metadata,
                    "spec": {"configuration": THEIRS},
                }
            )
        except ApiError as error:
            if error.code != 404:
                raise

    lab.api.apply(open_crd("VirtualMachine"))
    lab.api.apply(kubevirt_crd(upstream))
    wait_for(created, "KubeVirt's definition")


def configuration(lab):
    return lab.api.get(kinds.KUBEVIRT, "kubevirt", "default")["spec"]["configuration"]


def running(lab, node, prefix):
    def found():
        pods = [pod for pod in lab.pods(node=node) if pod.name.startswith(prefix)]
        return pods[0] if pods and lab.workload_phase(pods[0].name) == "Running" else None

    return wait_for(found, f"{prefix} to run on {node}")


def test_tenants_get_their_gpus_and_kubevirt_is_left_as_it_was(lab, stacks, upstream):
    nodes = {each["name"]: lab.add_node(each["name"], "hgx-h100", each["nodeSelector"]) for each in POOLS}
    platform = stacks.new("platform").declare(POOLS)
    exported = platform.up().outputs["pools"].value

    install_kubevirt(lab, upstream)
    wait_for(lambda: configuration(lab) != THEIRS, "our entries")
    merged = configuration(lab)
    assert merged["developerConfiguration"]["featureGates"] == ["Snapshot", "GPUsWithDRA"]
    assert merged["permittedHostDevices"]["pciHostDevices"] == [NIC, *exported["hgx"]["kubevirt"]["pciHostDevices"]]

    tenant = example(stacks, "tenant-vm")
    assert tenant.up().outputs["name"].value == "trainer"
    machine = lab.api.get(VM, "trainer", "default")
    check_vm(upstream, {key: machine[key] for key in ("apiVersion", "kind", "spec")})
    permitted = [entry["resourceName"] for entry in merged["permittedHostDevices"]["pciHostDevices"]]
    assert machine["spec"]["template"]["spec"]["domain"]["devices"]["gpus"][0]["deviceName"] in permitted
    lab.api.create(launcher_pod(machine, "default"))
    pod, nvidia = running(lab, "hgx", "virt-launcher"), SimulatedNvidia(nodes["hgx"].host)
    (active,) = nvidia.active()
    assert pod.admission.env["PCI_RESOURCE_GPU-FABRIC_IO_HGX-X2"] == ",".join(nvidia.partitions()[active])
    lab.stop_workload(pod.name)

    # The same program on a DRA pool. Its claim template shows in the preview.
    tenant.configure(platform="organization/platform/test", pool="claims", gpus=4)
    assert tenant.preview().change_summary.get("create") == 1
    tenant.up()
    tenant.preview(expect_no_changes=True)
    machine = lab.api.get(VM, "trainer", "default")
    check_vm(upstream, {key: machine[key] for key in ("apiVersion", "kind", "spec")})
    wait_for(lambda: lab.workload_phase(pod.name) is None, "the first VM to stop")
    lab.api.create(launcher_pod(machine, "default"))
    lab.stop_workload(running(lab, "claims", "virt-launcher").name)

    tenant.configure(platform="organization/platform/test", gpus=3)
    said = tenant.failing_up()
    assert "is not a partition size of pool hgx" in said
    assert "Traceback" not in said
    tenant.destroy()
    assert lab.api.items(VM) == lab.api.items(TEMPLATE) == []

    runtime = {"metadata": {"name": "kata-qemu-nvidia-gpu"}, "handler": "kata-qemu-nvidia-gpu"}
    lab.api.create({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", **runtime})
    service = example(stacks, "kata-service-vm")
    service.up()
    granted = running(lab, "kata", "fabric-manager-vm").admission
    assert sorted(granted.addresses) == [switch.address for switch in nodes["kata"].host.layout.nvswitches]
    service.destroy()

    platform.destroy()
    assert configuration(lab) == THEIRS

    # Where KubeVirt's resource is someone else's, the entries are only an output.
    version = lab.api.get(kinds.KUBEVIRT, "kubevirt", "default")["metadata"]["resourceVersion"]
    output = platform.declare([pool("hgx", "nowhere")], kubevirt={"manage": False}).up().outputs["pools"].value["hgx"]
    assert (output["kubevirt"]["featureGates"], len(output["kubevirt"]["pciHostDevices"])) == (["HostDevices"], 3)
    assert lab.api.get(kinds.KUBEVIRT, "kubevirt", "default")["metadata"]["resourceVersion"] == version

"""The table's checks, by the real agent on a simulated host."""

import shutil

import pytest

from gpu_fabric.agent.node import Node
from gpu_fabric.agent.system import system_of
from gpu_fabric.host import Host
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.support import boards
from tests.agent.rig import DRA, pod, pool

KATA = pool(None, {"workload": "kata"})
TALOS = 'NAME="Talos"\nID=talos\nVERSION_ID=v1.12.11\n'
BOTTLEROCKET = "ID=bottlerocket\nVARIANT_ID=aws-k8s-1.34-nvidia\nVERSION_ID=1.66.0\n"


def warnings(node, spec):
    node.serve(spec)
    return " ".join(node.seen.steps["HostReady"].warnings)


def write(host, name, text):
    host.path(name).parent.mkdir(parents=True, exist_ok=True)
    host.path(name).write_text(text)


@pytest.fixture
def card(make_node):
    return make_node("workstation")


def test_without_fuser_a_dra_node_fails_only_while_no_vm_could_start(card):
    vms = pool(None, DRA)
    assert warnings(card, vms) == ""
    card.host.path("usr/bin/fuser").unlink()
    seen = card.settle(vms)
    assert (seen.phase, seen.obstacle.reason) == ("Failed", "FuserMissing")
    assert "psmisc" in seen.obstacle.message
    assert seen.steps["Published"].done
    assert warnings(card, pool(None, DRA | {"workload": "container"})) == ""
    # Another build may not need it.
    assert "no fuser" in warnings(card, pool(None, DRA | {"dra": {"enabled": True, "image": "own"}}))
    card.host.path("usr/bin/fuser").symlink_to("/only/in/the/hosts/root")
    assert warnings(card, vms) == ""


def test_a_dra_node_that_booted_on_vfio_says_so_and_needs_no_fuser_yet(make_node):
    node, vms = make_node("workstation", vfio_ids=["10de:1e04", "10de:10f7", "10de:1ad6", "10de:1ad7"]), pool(None, DRA)
    node.host.path("usr/bin/fuser").unlink()
    told = warnings(node, vms)
    assert "2 GPU(s) are on vfio (0000:3d:00.0, 0000:3f:00.0), and claims account for 0" in told
    assert "NeedNotMet: The host has no fuser" in told
    results = [{"driver": "gpu.nvidia.com", "pool": "n", "device": f"gpu-vfio-{n}"} for n in (0, 1)]
    claim = {
        "metadata": {"name": "c", "namespace": "tenant"},
        "status": {"allocation": {"devices": {"results": results}}},
    }
    node.kubelet.admit(pod("vm"), [claim])
    assert "on vfio (" not in warnings(node, vms)


def test_a_kata_node_names_the_gate_and_the_cdevs_that_it_lacks_and_keeps_its_offer(card):
    assert warnings(card, KATA) == ""
    offered = card.seen.offered
    card.kubelet.serves_get = False
    assert "KubeletPodResourcesGet" in warnings(card, KATA)
    card.kubelet.serves_get = True
    shutil.rmtree(card.host.path("dev/vfio/devices"))
    assert "no node for 0000:3d:00.0, 0000:3f:00.0" in warnings(card, KATA)
    card.host.path("dev/iommu").unlink()
    assert "no /dev/iommu" in warnings(card, KATA)
    assert card.seen.offered == offered != {}


def test_the_first_ready_pass_already_knows_of_missing_cdevs(card):
    card.host.load_module("vfio_pci")
    card.host.path("dev/iommu").unlink()
    card.run_pass(KATA)
    assert "iommufd" in card.seen.steps["HostReady"].warnings[0]


def test_a_pool_with_no_node_image_is_judged_by_what_its_node_runs(card):
    write(card.host, "etc/os-release", TALOS)
    told = warnings(card, pool(None, DRA | {"workload": "container"}))
    assert told.startswith('Unsupported: This node has 10de:1e04 and runs talos 1.12.11. nodeImage.version = "1.12.11"')
    assert warnings(card, pool(None, DRA | {"workload": "container", "nodeImage": {"os": "talos"}})) == ""
    write(card.host, "usr/lib/os-release", BOTTLEROCKET)
    assert warnings(card, pool(None)) == ""
    write(card.host, "sys/fs/selinux/enforce", "1")
    assert "virt-handler" in warnings(card, pool(None))


def test_a_stored_pool_that_is_refused_now_is_still_served_and_released(card):
    keys = DRA | {"workload": "container", "nodeImage": {"os": "talos", "version": "1.12"}}
    stored = PoolSpec.parse({"name": "hgx", "nodeSelector": {"a": "b"}} | keys, provisional=True)
    assert warnings(card, stored).startswith("Unsupported: ")
    card.release()


@pytest.mark.parametrize(
    ("version", "old"), [("v1.34.1-eks-113cf36", True), ("v1.34.2+k3s1", False), ("v1.100.0", False)]
)
def test_a_dra_node_warns_of_an_old_kubelet(card, version, old):
    card.agent.close()
    callbacks = {"patch_status": lambda _: None, "wake": lambda: None, "kubelet_version": lambda: version}
    card.agent = Node(card.host, card.state_dir, pod="gpu-fabric/agent", **callbacks)
    assert (f"The kubelet is {version}" in warnings(card, pool(None, DRA))) == old


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TALOS, {"os": "talos", "version": "1.12.11"}),
        (BOTTLEROCKET, {"os": "bottlerocket", "version": "1.66.0", "variant": "aws-k8s-1.34-nvidia"}),
        ("ID=bottlerocket\nVARIANT_ID=aws-ecs-2\n", {"os": "bottlerocket"}),
        ('ID="amzn"\r\nVERSION_ID="2023"\r\n', {"os": "al2023", "version": "2023"}),
        ('ID="rhel"\nVERSION_ID="9.6"\n', {"os": "rhel", "version": "9.6"}),
        (
            'ID="rhel"\nVERSION_ID="9.6"\nVARIANT_ID=coreos\nOPENSHIFT_VERSION="4.19"',
            {"os": "openshift", "version": "4.19"},
        ),
        ('ID="rhcos"\nVERSION_ID="4.18"\n', {"os": "openshift", "version": "4.18"}),
        ('ID="amzn"\nVERSION_ID="2"\n', None),
        ("ID=debian\n", None),
        ("", None),
    ],
)
def test_a_system_is_known_by_its_os_release(tmp_path, text, expected):
    write(Host(tmp_path), "etc/os-release", text)
    system = system_of(Host(tmp_path))
    assert (system and system.model_dump(exclude_defaults=True)) == expected


def test_a_node_tells_a_pool_with_no_ids_that_its_gpu_is_graces(make_node):
    node = make_node("gh200")
    assert "This node has 10de:2342. devices.ids: must name the GPU" in warnings(node, pool(None))
    assert warnings(node, pool(None, {"devices": {"ids": ["10de:2342"]}})) == ""


@pytest.mark.parametrize(
    ("machine", "row"),
    [("hgx-a100", "shared-mode-a100"), ("workstation", "shared-mode"), ("gh200", "shared-mode-no-switch")],
)
def test_a_row_that_another_step_enforces_gives_the_reason_that_the_table_names(make_node, machine, row):
    (expected,) = (each.reported_as for each in boards.ROWS if each.name == row)
    assert make_node(machine).settle(pool()).obstacle.reason == expected

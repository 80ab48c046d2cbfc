"""A platform with a tenant: previews, quotas, a tenant's view, and a destroy. The tests run in order."""

import json
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import yaml
from click.testing import CliRunner

from gpu_fabric.cli.commands import root
from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.common import grant, rule, service_account
from tests.e2e.stacks import IMAGE, diagnostics, on_vfio, pool

pytestmark = pytest.mark.lab

HGX = pool("hgx", fabricManager={"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}})
POOLS = [HGX, pool("desk")]
TYPO = [HGX | {"nodeSelector": {"example.com/pool": "hgz"}}, pool("desk")]
PLATFORM = """
    import pulumi
    import pulumi_kubernetes as k8s
    from pulumi_gpu_fabric import GpuPassthroughCluster, GpuQuota

    config = pulumi.Config()
    opts = pulumi.ResourceOptions(provider=k8s.Provider("lab", kubeconfig=open(config.require("kubeconfig")).read()))
    cluster = GpuPassthroughCluster(
        "gpus", image=config.require("image"), pools=config.require_object("pools"), timeout_seconds=240, opts=opts
    )
    GpuQuota("team-a", namespace="team-a", gpus={"hgx": 3}, sizes=[1, 2], opts=opts)
    pulumi.export("pools", cluster.pools)
"""
TENANT = """
    import pulumi
    from pulumi_gpu_fabric import GpuVirtualMachine, pool_named

    pools = pulumi.StackReference("organization/platform/test").require_output("pools")
    for name in pulumi.Config().require_object("vms"):
        GpuVirtualMachine(
            name,
            pool=pool_named(pools, "hgx"),
            gpus=2,
            image="disk",
            namespace="team-a",
            user_data="#cloud-config\\npassword: hush-user-data",
            ssh_keys=["ssh-ed25519 AAAAhushkey me@example.com"],
            annotations={"example.com/owner": "a"},
            wait_until_running=True,
            timeout_seconds=60 if name == "trainer" else 10,
        )
"""


@pytest.fixture(scope="module")
def lab():
    pulumi_cli.install()
    with running_lab(kubevirt=True) as running:
        running.add_node("hgx-1", "hgx-h100", {"example.com/pool": "hgx"}, nvidia_driver=False)
        running.add_node("desk-1", "workstation", {"example.com/pool": "desk"})
        running.api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "team-a"}})
        yield running


@pytest.fixture(scope="module")
def platform(lab, stacks):
    stack = stacks.new("platform", PLATFORM, env={"KUBECONFIG": "/nowhere"})  # only the provider knows the cluster
    stack.declare(POOLS, kubeconfig=str(lab.plane.kubeconfig)).up()
    return stack


@pytest.fixture(scope="module")
def tenant(stacks, platform):
    return stacks.new("tenant", TENANT)


def command(lab, *arguments, kubeconfig=None):
    return CliRunner().invoke(root, [*map(str, arguments), "--kubeconfig", str(kubeconfig or lab.plane.kubeconfig)])


def plan(lab, pools, *flags, image=IMAGE):
    file = lab.folder / "cluster.yaml"
    file.write_text(json.dumps({"image": image, "pools": pools}))
    return command(lab, "plan", file, *flags)


def preview(lab, platform, pools, **keys):
    platform.declare(pools, kubeconfig=str(lab.plane.kubeconfig), **keys)
    return diagnostics(platform.preview().stdout)


def test_an_update_waits_for_its_vm_and_fails_with_the_reason_why_one_does_not_run(lab, tenant):
    tenant.configure(vms=["trainer"])
    tenant.up()
    assert lab.api.get(kinds.VIRTUAL_MACHINE_INSTANCE, "trainer", "team-a")["status"]["phase"] == "Running"
    tenant.configure(vms=["trainer", "second"])
    failure = tenant.failing_up()
    assert "VM team-a/second does not run: QuotaExceeded: its namespace's quota refuses it" in failure
    assert "Traceback" not in failure
    lab.api.delete(kinds.VIRTUAL_MACHINE, "second", "team-a")


def test_a_preview_of_a_mistyped_selector_names_the_vm_and_its_node_and_so_does_plan(lab, platform):
    assert "hgx-1 waits for VM team-a/trainer" in preview(lab, platform, TYPO)
    said = plan(lab, TYPO)
    assert (said.exit_code, "hgx-1 waits for VM team-a/trainer" in said.stdout) == (3, True)
    ((node,),) = (each["nodes"] for each in json.loads(plan(lab, TYPO, "--json").stdout)["pools"])
    assert (node["name"], node["effect"], node["waitsFor"][0]["vm"]) == ("hgx-1", "released", "team-a/trainer")


def test_a_preview_of_a_new_image_names_neither(lab, platform):
    previewed = preview(lab, platform, POOLS, image=f"{IMAGE}-next")
    assert [word for word in ("hgx", "trainer", "cannot tell") if word in previewed] == []
    said = plan(lab, POOLS, image=f"{IMAGE}-next")
    assert (said.exit_code, "1 restarted" in said.stdout, "trainer" in said.stdout) == (0, True, False)
    assert plan(lab, POOLS).stdout == "No pool changes.\n"


def test_a_tenant_is_told_about_its_own_pod_and_nothing_of_others(lab, platform):
    reading = [
        rule("", ["pods"], "get list"),
        rule("kubevirt.io", ["virtualmachines", "virtualmachineinstances"], "get"),
    ]
    for obj in (service_account("dev", "x", "team-a"), *grant("dev", "x", "team-a", reading, within="team-a")):
        lab.api.create(obj)
    token = lab.api.post(kinds.SERVICE_ACCOUNT.path("team-a", "dev", "token"), {"spec": {}})["status"]["token"]
    kubeconfig = lab.plane.write_kubeconfig(lab.folder / "dev", token)
    for name, size in (("secret-project", 4), ("secret-side", 2)):
        lab.start_workload(name, {f"gpu-fabric.io/hgx-x{size}": size, "gpu-fabric.io/hgx-slots": size})
        wait_for(lambda name=name: lab.workload_phase(name) == "Running", "the other tenant's pod")
    limits = {"gpu-fabric.io/hgx-x1": 1, "gpu-fabric.io/hgx-slots": 1}
    spec = {"containers": [{"name": "main", "image": "vm", "resources": {"limits": limits}}]}
    lab.api.create(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "late", "namespace": "team-a"}, "spec": spec}
    )

    def explained(*subject):
        return command(lab, "explain", *subject, "-n", "team-a", kubeconfig=kubeconfig).output

    assert "secret" not in wait_for(lambda: "GpusTaken" in (said := explained("late")) and said, "the scheduler")
    assert "secret-project" in command(lab, "explain", "team-a/late").output
    assert explained("vm", "trainer").startswith("vm team-a/trainer: ready: Running")
    assert "there is no vm or pod named gone" in explained("gone")


def test_the_controller_counts_room_use_and_demand(lab, platform):
    url = f"http://{lab.pods('controller')[0].address}:9465/metrics"
    expected = [
        'gpu_fabric_pool_free_full_size_vms{pool="hgx"} 0.0',
        'gpu_fabric_pool_gpus_held{pool="hgx",tenant="team-a"} 2.0',
        'gpu_fabric_pool_gpus_held{pool="hgx",tenant="default"} 6.0',
        'gpu_fabric_pool_pending_vms{pool="hgx",size="1",tenant="team-a"} 1.0',
    ]
    wait_for(lambda: set(expected) <= set(httpx2.get(url, trust_env=False).text.splitlines()), "the metrics")
    lab.api.delete(kinds.POD, "late", "team-a")


def test_discover_gives_a_file_that_drains_nothing(lab, platform):
    found = yaml.safe_load(command(lab, "discover", "--image", IMAGE).stdout)
    assert {each["name"]: each for each in found["pools"]} == {each["name"]: each for each in POOLS}


def test_a_support_bundle_has_no_secret_and_no_user_data(lab, platform, tmp_path):
    lab.api.patch(kinds.NODE, "hgx-1", {"metadata": {"annotations": {"example.com/bmc": "hush-annotation"}}})
    done = command(lab, "support-bundle", "-o", tmp_path / "bundle.tar.gz")
    with tarfile.open(tmp_path / "bundle.tar.gz") as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    assert (done.exit_code, "hgx-1" in files["objects/gpunodes.json"], "hgx-1" in files["status.json"]) == (
        0,
        True,
        True,
    )
    assert "logs/hgx-1/" in files["errors.txt"]  # the lab's kubelet serves no logs
    assert [name for name, text in files.items() if "hush" in text] == []
    again = command(lab, "support-bundle", "-o", tmp_path / "bundle.tar.gz")
    assert (again.exit_code, "File exists" in again.output) == (1, True)


def test_a_destroy_releases_the_pools_side_by_side_and_shows_no_old_event(lab, platform):
    lab.start_workload("desk-job", {"gpu-fabric.io/desk": 1})
    wait_for(lambda: lab.workload_phase("desk-job") == "Running", "the workstation's pod")
    lab.set_reachable("desk-1", False)
    selector = "involvedObject.kind=GpuPool,involvedObject.name=desk"
    wait_for(lambda: "Unreachable" in str(lab.api.items(kinds.EVENT, "default", fieldSelector=selector)), "an event")
    lab.set_reachable("desk-1", True)
    wait_for(lambda: lab.api.get(kinds.GPU_POOL, "desk")["status"]["phase"] == "Ready", "the node to be back")

    with ThreadPoolExecutor(1) as thread:
        destroy = thread.submit(platform.declare(POOLS, kubeconfig=str(lab.plane.kubeconfig)).destroy)
        # Each pool waits for its workloads, so both can be deleting only if neither waits for the other.
        wait_for(lambda: [p["status"]["phase"] for p in lab.api.items(kinds.GPU_POOL)] == ["Deleting"] * 2, "both", 60)
        lab.api.delete(kinds.VIRTUAL_MACHINE, "trainer", "team-a")
        for name in ("secret-project", "secret-side", "desk-job"):
            lab.stop_workload(name)
        assert "Unreachable" not in destroy.result().stdout
    assert (on_vfio(lab, "hgx-1"), on_vfio(lab, "desk-1")) == ([], [])


def test_an_unreachable_cluster_does_not_fail_a_preview(lab, stacks):
    stack = stacks.new("offline")
    stack.declare([pool("desk")], wait="accepted").up()
    lab.plane.kill_api_server()
    stack.declare([pool("desk", "dusk")], wait="accepted")
    assert "cannot tell what this update does to live nodes" in diagnostics(stack.preview().stdout)

"""Other publishers on the node, and their pods."""

import contextlib
import socket

import pytest

from gpu_fabric import pci
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.publish.kubelet import rivals
from gpu_fabric.publish.kubelet.plugin_server import PluginServer, allocate_response
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from tests.agent.rig import BASE, pod
from tests.publish.rig import pool

PLUGINS = "var/lib/kubelet/device-plugins"
DRA_SOCKET = "var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock"
MARKER = "etc/nvidia-dra-driver-gpu/enabled"
UUID = "GPU-5c1e0e6a-0000-4000-8000-00000000003d"
slow = pytest.mark.slow


def listening(host, relative):
    path = host.path(relative)
    path.parent.mkdir(parents=True, exist_ok=True)
    server = socket.socket(socket.AF_UNIX)
    with contextlib.chdir(path.parent):
        server.bind(path.name)
    server.listen()
    return server


class Anything:
    def prefer(self, resource, available, required, size):
        return available[:size]

    def allocate(self, resource, ids):
        return allocate_response()


@contextlib.contextmanager
def plugin(rig, resource, ids):
    server = PluginServer(KubeletPaths.of(rig.host), "anonymous.sock", resource, Anything(), rig.clock)
    server.offer(dict.fromkeys(ids, True))
    server.maintain()
    rig.until(lambda: rig.kubelet.allocatable().get(resource))
    try:
        yield
    finally:
        server.stop()
    rig.until(lambda: not rig.kubelet.allocatable().get(resource))


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("f")
    made = SimulatedHost.create(folder, "workstation")
    pci.Binder(made, folder / "state").bind(pci.Selection(addresses=["0000:3f:00.0"]))
    return made


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (f"{PLUGINS}/nvidia-gpu.sock", "nvidia-device-plugin"),
        (f"{PLUGINS}/nvidia-mig-1g.10gb.sock", "nvidia-device-plugin"),
        (f"{PLUGINS}/kubevirt-GH100_H100_SXM5_80GB.sock", "vfio-plugin"),
        (f"{PLUGINS}/kubevirt-nvidia.com-TU104GL_TESLA_T4.sock", "vfio-plugin"),
        (f"{PLUGINS}/sandbox-pgpu.sock", "vfio-plugin"),
        (DRA_SOCKET, "dra"),
        ("var/lib/kubelet/plugins/gpu.nvidia.com/dra.sock", "dra"),
        (f"{PLUGINS}/kubevirt-kvm.sock", None),
        (f"{PLUGINS}/nvidia.com_hostdev.sock", None),
        ("var/lib/kubelet/plugins_registry/compute-domain.nvidia.com-reg.sock", None),
    ],
)
def test_a_socket_names_a_publisher_only_while_something_listens(host, path, kind):
    with listening(host, path):
        found = rivals.scan(host, {})
        assert [(each.kind, each.evidence) for each in found] == [(kind, f"it listens on /{path}")] * bool(kind)
    assert host.exists(path)
    assert rivals.scan(host, {}) == []


@pytest.mark.parametrize(
    ("resource", "ids", "kind"),
    [
        ("nvidia.com/gpu", ["0"], "nvidia-device-plugin"),
        ("nvidia.com/renamed", [f"{UUID}::1"], "nvidia-device-plugin"),
        ("nvidia.com/pgpu", ["3"], "vfio-plugin"),
        ("example.com/by-address", ["0000:3F:00.0"], "vfio-plugin"),
        ("example.com/by-group", ["49"], "vfio-plugin"),
        ("example.com/fuse", [str(n) for n in range(100)], None),
        ("nvidia.com/hostdev", ["0000:04:00.0"], None),
        ("devices.kubevirt.io/kvm", ["kvm0"], None),
        ("nvidia.com/gpu", ["pci-0000-3f-00.0"], None),
    ],
)
def test_a_resource_names_a_publisher_by_its_name_or_its_devices(host, resource, ids, kind):
    assert [each.kind for each in rivals.scan(host, {resource: frozenset(ids)})] == [kind] * bool(kind)


def test_we_pause_for_a_rival_and_return_when_it_has_gone(rig):
    desk = rig("workstation")
    desk.publish()
    desk.run("vm", {BASE: 1})
    assert desk.step("SolePublisher").done
    with plugin(desk, "example.com/gpu", desk.gpus):
        outcome = desk.step("SolePublisher")
        assert (outcome.state, outcome.reason) == ("blocked", "ForeignPublisher")
        assert "another passthrough device plugin (it offers example.com/gpu)" in outcome.message
        desk.until(lambda: desk.kubelet.allocatable()[BASE] == 0)
        assert desk.run_pass(desk.pool) == outcome
        assert desk.kubelet.allocatable()[BASE] == 0
        refusal = desk.refusal_of(BASE)
        assert "grants no devices now" in refusal
        assert "drain" not in refusal
        desk.kubelet.pre_start(pod("vm"))
    assert desk.step("SolePublisher").done
    assert desk.publish().done
    assert desk.kubelet.allocatable()[BASE] == 2


def test_a_pools_own_publisher_is_no_rival(rig):
    desk = rig("workstation", workload="container")
    off = {"devicePlugin": {"enabled": False}}
    bottlerocket = {"nodeImage": {"os": "bottlerocket", "version": "1.66.0", "variant": "aws-k8s-1.34-nvidia"}}
    pools = {
        "ours": pool(),
        "plugin": pool(workload="container"),
        "dra": pool(workload="container", dra={"enabled": True}, **off),
        "host-dra": pool(workload="container", dra={"enabled": True}, **off, **bottlerocket),
        "none-vfio": pool(**off),
        "none-nvidia": pool(workload="container", **off),
    }

    def content():
        gpus = [gpu.address for gpu in desk.host.layout.gpus]
        return {name for name, each in pools.items() if desk.publishing.rivals(resolve(each).primary, gpus).done}

    with listening(desk.host, f"{PLUGINS}/nvidia-gpu.sock"):
        assert content() == {"plugin", "none-nvidia"}
    with listening(desk.host, DRA_SOCKET):
        assert content() == {"dra", "host-dra", "none-nvidia"}
    with listening(desk.host, f"{PLUGINS}/sandbox-pgpu.sock"):
        assert content() == {"none-vfio", "none-nvidia"}
    marker = desk.host.path(MARKER)
    marker.parent.mkdir(parents=True)
    marker.write_text("\n")
    assert content() == set(pools)
    marker.write_text("true\n")
    assert content() == {"host-dra", "none-nvidia"}
    assert (
        f"Bottlerocket's own DRA driver (/{MARKER} turns it on)"
        in desk.publishing.rivals(resolve(pools["ours"]).primary, ()).message
    )


def test_workloads_are_found_through_any_publisher_but_daemons_are_not(rig):
    desk = rig("workstation", workload="container")
    desk.host.hold(desk.gpus, "dcgm-exporter", pod="monitoring/dcgm")

    def claim(driver):
        results = [{"driver": driver, "pool": "node", "device": "gpu-0"}]
        return {
            "metadata": {"name": "c", "namespace": "tenant"},
            "status": {"allocation": {"devices": {"results": results}}},
        }

    desk.kubelet.admit(pod("claims-a-nic"), [claim("nic.example.com")])
    assert desk.workloads() == []
    desk.kubelet.admit(pod("claims"), [claim("gpu.nvidia.com")])
    with plugin(desk, "nvidia.com/gpu", [UUID]):
        desk.kubelet.admit(pod("trains", {"nvidia.com/gpu": 1}))
    assert desk.workloads() == ["tenant/claims", "tenant/trains"]


@slow
def test_only_the_pools_own_gpus_count(rig):
    desk = rig("workstation")
    desk.publish()
    desk.pool = pool(devices={"addresses": ["0000:3f:00.0"]})
    with plugin(desk, "example.com/gpu", desk.gpus):
        desk.kubelet.admit(pod("on-3d", {"example.com/gpu": 1}))
        desk.kubelet.admit(pod("on-3f", {"example.com/gpu": 1}))
    assert desk.workloads() == ["tenant/on-3f"]
    desk.kubelet.remove(pod("on-3f"))
    with desk.host.hold(["0000:3d:00.0"]), desk.host.hold(["0000:3f:00.0"], "qemu-by-hand") as process:
        assert desk.workloads() == [f"qemu-by-hand (pid {process.pid})"]

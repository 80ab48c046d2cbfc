"""From `pulumi up` to a guest that sees its GPUs, and back. Only the PCI devices and their host drivers are faked."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.claims import claim_spec
from gpu_fabric.spec import names
from tests.dra.contract import CLASS, template
from tests.e2e.stacks import CLUSTER_PROGRAM, Stack, node_status, pool
from tests.image.builder import IMAGE
from tests.kubelet.emulated import emulated_node
from tests.kubelet.node import NODE
from tests.spec.declarations import OWN_DRA
from tests.whole_stack.launcher import Launcher

pytestmark = [pytest.mark.vm, pytest.mark.lab, pytest.mark.timeout(2400)]

GPUS = ["0000:01:00.0", "0000:02:00.0", "0000:03:00.0"]
SWITCH = "0000:04:00.0"
RESOURCE = "gpu-fabric.io/hgx"
NEXT_IMAGE = f"{IMAGE}-next"
PATIENCE_SECONDS = 600


def bindings(node):
    """Each function's driver, override and the inode of its `driver` link, which every new bind makes afresh."""
    fields = "$f,$(readlink driver),$(<driver_override),$(stat -c %i driver)"
    script = f'for f; do cd "/sys/bus/pci/devices/$f"; echo "{fields}"; done'
    rows = (line.split(",") for line in node.run("bash", "-c", script, "bash", *GPUS, SWITCH).stdout.splitlines())
    return {address: (link.rpartition("/")[2], override, inode) for address, link, override, inode in rows}


def drivers(node):
    return {address: (driver, override) for address, (driver, override, _) in bindings(node).items()}


def our_images(node):
    """The image that each of our pods runs, if it is ready, and how often it has restarted."""
    pods = node.api.items(kinds.POD, names.DEFAULT_NAMESPACE)
    return sorted(
        (status["name"], pod["spec"]["containers"][0]["image"], status["restartCount"])
        for pod in pods
        for status in pod["status"].get("containerStatuses", ())
        if status["ready"]
    )


@pytest.fixture
def say(capsys):
    began = time.monotonic()

    def say(*lines):
        with capsys.disabled():
            print(f"\n[{time.monotonic() - began:3.0f} s]", "\n        ".join(lines), end="", flush=True)

    return say


@pytest.fixture
def node(builder, say):
    pulumi_cli.install()
    archive = builder.archive()
    say("Booting the emulated host, with three GPUs and an NVSwitch")
    with emulated_node("gpu*3,switch", shares=[archive.parent]) as node:
        say(f"It has joined as {NODE}, on Linux {node.guest.release}. Loading the image")
        node.import_image(archive)
        node.run("ctr", "--namespace=k8s.io", "images", "tag", IMAGE, NEXT_IMAGE)
        node.api.patch(kinds.NODE, NODE, {"metadata": {"labels": pool("hgx")["nodeSelector"]}})
        yield node
        with contextlib.suppress(Exception):
            print(node.logs())  # shown if the test has failed


def test_a_guest_gets_its_gpus_and_keeps_them_through_an_upgrade_and_a_destroy(node, say):
    assert node.run("stat", "-fc", "%T", "/sys/fs/cgroup").stdout == "cgroup2fs\n"
    say("First through our device plugin")
    live_through(node, say, "plugin", pool("hgx"))
    say("Now through our DRA driver, from the addresses in its metadata files")
    live_through(node, say, "claims", pool("hgx", **OWN_DRA))


def ask_for_devices(node, declared):
    if "dra" not in declared:
        assert node.status()["allocatable"][RESOURCE] == "3"
        return Launcher(node, "guest", {RESOURCE: "2", f"{RESOURCE}-nvswitch": "1"})
    node.api.create(template("guest", claim_spec(CLASS, 2, partitioned=False, nvswitches=1)))
    return Launcher(node, "guest", template="guest")


def live_through(node, say, project, declared):
    at_boot = drivers(node)
    assert {at_boot[gpu] for gpu in GPUS} == {("nvidia", "(null)")}
    stack = Stack(SimpleNamespace(plane=node.plane, folder=node.plane.folder.parent), project, CLUSTER_PROGRAM)

    say("pulumi up")
    stack.declare([declared], image=IMAGE, timeoutSeconds=PATIENCE_SECONDS).up()
    assert drivers(node) == dict.fromkeys([*GPUS, SWITCH], ("vfio-pci", "vfio-pci"))
    assert our_images(node) == [("agent", IMAGE, 0), ("controller", IMAGE, 0)]
    bound = bindings(node)

    say("All four are on vfio. A pod asks for two GPUs and the switch, and starts QEMU")
    vm = ask_for_devices(node, declared)
    listing = vm.boot()
    say("The guest's firmware lists:", *listing)
    ours = ["10de:22a3", "10de:2330", "10de:2330"]
    assert sorted(line.rpartition("id=")[2] for line in listing if "id=10de" in line) == ours
    process = vm.status()
    assert (process["Uid"], process["CapEff"], process["NoNewPrivs"]) == (["107"] * 4, ["0" * 16], ["1"])

    def assert_undisturbed():
        assert sorted(each for each in vm.plugged() if each.startswith("10de")) == ours
        assert bindings(node) == bound

    say("pulumi up with a new image, under that guest")
    stack.declare([declared], image=NEXT_IMAGE, timeoutSeconds=PATIENCE_SECONDS).up()
    assert our_images(node) == [("agent", NEXT_IMAGE, 0), ("controller", NEXT_IMAGE, 0)]
    assert node_status(node, NODE)["phase"] == "Ready"
    assert_undisturbed()

    say("The guest has kept its devices. pulumi destroy")
    output = []
    with ThreadPoolExecutor(1) as threads:
        destroy = threads.submit(stack.destroy, on_output=output.append)
        try:
            waiting = wait_for(
                lambda: next((line for line in output if "default/guest" in line), None),
                "the destroy to name the guest",
                PATIENCE_SECONDS,
            )
            say("It waits:", waiting.strip())
            assert_undisturbed()
            assert not destroy.done()
        finally:
            node.api.delete(kinds.POD, vm.name, "default")
        destroy.result()

    assert drivers(node) == at_boot
    assert node.api.items(kinds.RESOURCE_SLICE) == []
    say("The guest has stopped, the destroy has passed, and every function is back on its first driver\n")

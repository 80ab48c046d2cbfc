"""`pulumi up` from the first release to the working tree, under running VMs."""

import contextlib
import itertools
import threading

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab.processes import PYTHON, wait_for
from tests.compatibility import release, surface
from tests.compatibility.installation import NEW_IMAGE, OLD_IMAGE, released_installation
from tests.e2e.stacks import diagnostics, settled

pytestmark = pytest.mark.lab

# Taking something out of the release makes it new in the working tree, however that tree is arranged.
NEW_KEY = "allowBootDisplay"
LATER_CHANGES = {
    "gpu_fabric/spec/pool.py": ("allow_boot_display: bool = False", "allow_boot_display: ClassVar[bool] = False"),
    "gpu_fabric/fabric/scripts.py": ("exec nvidia-driver init\n", "# A comment.\nexec nvidia-driver init\n"),
    "gpu_fabric/manifests/dra.py": ("_HEALTH_PORT = 51516", "_HEALTH_PORT = 51515"),
}


@contextlib.contextmanager
def versions_of(lab, kind, namespace=""):
    """A list that gets every version of every such object."""
    seen, listed = [], threading.Event()
    informer = Informer(lab.api, kind, listed.set, namespace=namespace, trim=lambda obj: seen.append(obj) or obj)
    informer.start()
    try:
        assert listed.wait(60)
        yield seen
    finally:
        informer.stop()


def order(obj):
    """The lab has one etcd, so resource versions order the changes of every kind."""
    return int(obj["metadata"]["resourceVersion"])


def untouchable(installation):
    """Everything that an upgrade must leave as it is."""
    lab, hosts, boards = installation.lab, installation.hosts, installation.boards
    drivers = [*lab.pods("driver"), *lab.pods("dra-driver")]
    return {
        "sysfs writes": {name: host.writes() for name, host in hosts.items()},
        "unplug requests": {name: host.unplug_requests() for name, host in hosts.items()},
        "open devices": {name: host.processes() for name, host in hosts.items()},
        "VMs": installation.launchers(),
        "driver pods": {pod.obj["metadata"]["uid"]: pod.process and pod.process.pid for pod in drivers},
        "active partitions": {name: board.active() for name, board in boards.items()},
        "disturbed partitions": {name: board.disturbed() for name, board in boards.items()},
        "driver and Fabric Manager events": {name: board.events() for name, board in boards.items()},
    }


def programs(installation, component):
    """By node: the image of that pod, and whether the release's code runs in it."""
    return {
        pod.node.name: (pod.obj["spec"]["containers"][0]["image"], str(installation.old_tree) in pod.process.args)
        for pod in installation.lab.pods(component)
    }


def time_away(node, pods, gpu_nodes):
    """From the deletion of a node's old agent until the new one reports it ready."""
    agents = [pod for pod in pods if pod["metadata"]["name"].startswith("gpu-fabric-agent")]
    left = min(order(p) for p in agents if p["spec"].get("nodeName") == node and "deletionTimestamp" in p["metadata"])
    own = [obj for obj in gpu_nodes if obj["metadata"]["name"] == node]
    old = own[0]["status"]["agentRevision"]
    return left, min(order(o) for o in own if o["status"]["agentRevision"] != old and o["status"]["phase"] == "Ready")


@pytest.mark.parametrize("changes", [{}, LATER_CHANGES], ids=["as-released", "new-key-and-edited-pods"])
def test_an_upgrade_is_paced_and_disturbs_nothing(tmp_path, changes):
    tree = release.unpack(tmp_path)
    for name, (now, earlier) in changes.items():
        text = (tree / name).read_text()
        assert text.count(now) == 1
        (tree / name).write_text(text.replace(now, earlier))

    with released_installation(tree) as installation:
        lab, old, new = installation.lab, (OLD_IMAGE, True), (NEW_IMAGE, False)
        before = untouchable(installation)
        assert (len(before["driver pods"]), len(before["active partitions"]["shared"])) == (2, 1)
        assert programs(installation, "agent") == dict.fromkeys(installation.hosts, old)
        assert list(programs(installation, "controller").values()) == [old]
        children = {each["urn"] for each in installation.stack.raw.export_stack().deployment["resources"]}

        def has_new_key(node):
            return NEW_KEY in lab.api.get(kinds.GPU_NODE, node)["spec"]["pool"].get("devices", ())

        with versions_of(lab, kinds.GPU_NODE) as gpu_nodes, versions_of(lab, kinds.POD, "gpu-fabric") as pods:
            upgraded = installation.up(release.ROOT, NEW_IMAGE)
            assert "pool shared is paused" in diagnostics(upgraded.stdout)
            assert programs(installation, "agent") == dict.fromkeys(installation.hosts, new) | {"shared": old}
            assert list(programs(installation, "controller").values()) == [new]
            assert (has_new_key("plain-1"), has_new_key("shared")) == (True, not changes)
            assert {obj["spec"]["intent"] for obj in gpu_nodes} == {"Serve"}, "a node was drained"
            assert untouchable(installation) == before

            lab.api.patch(kinds.GPU_POOL, "shared", {"spec": {"paused": False}})
            settled(lab, "shared", ready=1)
            assert (programs(installation, "agent")["shared"], has_new_key("shared")) == (new, True)
            assert untouchable(installation) == before

        assert not {"delete", "replace"} & upgraded.summary.resource_changes.keys()
        assert children <= {each["urn"] for each in installation.stack.raw.export_stack().deployment["resources"]}
        assert {obj["spec"]["intent"] for obj in gpu_nodes} == {"Serve"}
        assert [obj["status"] for obj in gpu_nodes if obj["status"]["phase"] == "Failed"] == []
        away = sorted(time_away(node, pods, gpu_nodes) for node in installation.hosts if node.startswith("plain"))
        assert all(back < next_left for (_, back), (next_left, _) in itertools.pairwise(away)), away

        if not changes:
            now = installation.live_surface([*PYTHON, "-m", "gpu_fabric"])
            assert surface.breaks(surface.load(surface.LIVE.read_text()), now) == [], surface.ADVICE
            check_that_the_old_grant_still_counts(installation, before["active partitions"]["shared"])
            check_that_it_can_be_destroyed(installation)


def check_that_the_old_grant_still_counts(installation, old_partition):
    """The new agent gives the other half of the board to a new VM, and frees the old VM's half when that ends."""
    lab, board = installation.lab, installation.boards["shared"]
    lab.start_workload("later", {"gpu-fabric.io/shared-x4": 4, "gpu-fabric.io/shared-slots": 4})
    wait_for(lambda: lab.workload_phase("later") == "Running", "a new VM to run")
    (new_partition,) = set(board.active()) - set(old_partition)
    lab.api.patch(kinds.VIRTUAL_MACHINE, "shared", {"spec": {"runStrategy": "Halted"}}, "default")
    wait_for(lambda: board.active() == [new_partition], "the old VM's partition to be freed")
    assert board.disturbed() == []


def check_that_it_can_be_destroyed(installation):
    """At the first try, although the namespace's guard is newer than the namespace in Pulumi's state."""
    lab = installation.lab
    with pytest.raises(ApiError, match="delete the pools first"):
        lab.api.delete(kinds.NAMESPACE, "gpu-fabric", dryRun=["All"])
    lab.stop_workload("later")
    installation.stack.destroy()
    assert lab.api.get(kinds.NAMESPACE, "gpu-fabric") is None

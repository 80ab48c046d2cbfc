from gpu_fabric.spec import names
from tests.controller.world import World

SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}


def standalone(kind, **spec):
    metadata = {"name": "a.standalone"}
    return {"apiVersion": names.API_VERSION, "kind": kind, "metadata": metadata, "spec": {"pool": "a", **spec}}


def test_the_older_pool_keeps_a_node_and_both_warn():
    world = World("n1").declare({"name": "z"}).settle().declare({}).settle()
    assert world.labels("n1")[names.POOL_LABEL] == "z"
    assert world.status("a")["warnings"] == world.status("z")["warnings"] != []


def test_a_successor_with_the_same_resource_name_adopts_a_node_under_its_vm():
    same = {"devicePlugin": {"resourceName": "example.com/gpu"}}
    world = World("n1").declare(same).settle()
    world.vms["n1"] = ["tenant/vm"]
    world.declare(same | {"name": "b"}).delete("GpuPool", "a")
    assert list(world.settle().objects["GpuPool"]) == ["b"]
    assert world.intents["n1"] == ["Serve"]
    assert "example.com/gpu" in world.objects["Node"]["n1"]["metadata"]["annotations"][names.RESOURCES_ANNOTATION]


def test_a_policy_declared_both_ways_fails_the_pool_and_changes_no_node():
    world = World("n1").declare(SHARED).settle()
    world.put(standalone("FabricManagerPolicy", mode="vgpu"))
    assert "DeclaredTwice" in world.settle().status()["errors"][0]
    assert world.intents["n1"] == ["Serve"]
    world.delete("FabricManagerPolicy", "a.standalone")
    assert world.settle().status()["phase"] == "Ready"
    assert list(world.objects["FabricManagerPolicy"]) == ["a"]


def test_objects_that_contradict_each_other_fail_the_pool():
    world = World("n1").declare({"workload": "kata", "devicePlugin": {"enabled": False}}).settle()
    world.put(standalone("DraDriver", enabled=True))
    assert "InvalidPool" in world.settle().status()["errors"][0]
    assert world.objects["DraDriver"]["a.standalone"]["status"]["phase"] == "Failed"


def test_a_policy_goes_only_once_its_nodes_are_back_to_the_default():
    world = World("n1").declare({}).settle()
    world.put(standalone("FabricManagerPolicy", mode="shared-nvswitch"))
    world.settle().vms["n1"] = ["tenant/vm"]
    world.delete("FabricManagerPolicy", "a.standalone")
    assert world.settle().objects["FabricManagerPolicy"]
    assert any("tenant/vm" in message for message in world.events)
    world.vms.clear()
    assert world.settle().objects["FabricManagerPolicy"] == {}
    assert "fabricManager" not in world.spec("n1")["pool"]


def test_a_finalizer_that_was_dropped_is_put_back():
    world = World("n1").declare({}).settle()
    world.objects["GpuPool"]["a"]["metadata"]["finalizers"] = ["example.com/theirs"]
    assert world.settle().objects["GpuPool"]["a"]["metadata"]["finalizers"] == ["example.com/theirs", names.FINALIZER]


def test_the_installation_outlives_every_pool_and_names_it():
    world = World("n1").declare({}).settle()
    world.delete("ConfigMap", names.INSTALLATION)
    assert "pool.gpu-fabric.io/a" in world.settle().objects["ConfigMap"][names.INSTALLATION]["metadata"]["finalizers"]
    world.delete("GpuPool", "a")
    assert world.settle().objects["ConfigMap"] == {}


def test_a_pull_error_is_passed_on_without_the_image():
    world = World("n1").declare({}).settle()
    image = "registry.example.com:5000/hush/agent:1"
    message = f'Back-off pulling image "{image}": HEAD https://registry.example.com:5000/v2/hush/agent/manifests/1: 401'
    waiting = {"waiting": {"reason": "ImagePullBackOff", "message": message}}
    world.pods("n1", "agent")[0]["status"]["containerStatuses"] = [{"image": image, "state": waiting}]
    assert "(Back-off pulling image <image> HEAD <image> 401)" in world.settle().status()["errors"][0]

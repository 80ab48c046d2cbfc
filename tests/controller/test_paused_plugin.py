import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.manifests.cluster import render
from gpu_fabric.spec import ClusterSpec

pytestmark = pytest.mark.lab


def test_a_live_daemon_set_takes_a_pause_and_its_end_by_server_side_apply(control_plane):
    def strategy_after(paused):
        pool = {"name": "paused", "nodeSelector": {"pool": "paused"}, "workload": "container", "paused": paused}
        objects = render(ClusterSpec.parse({"image": "image:1", "pools": [pool]}))
        (plugin,) = (
            o for o in objects if (o["kind"], o["metadata"]["name"]) == ("DaemonSet", "gpu-fabric-plugin-paused")
        )
        plugin["metadata"]["namespace"] = "default"
        return control_plane.api.apply(plugin)["spec"]["updateStrategy"]["type"]

    assert [strategy_after(each) for each in (False, True, False)] == ["RollingUpdate", "OnDelete", "RollingUpdate"]
    control_plane.api.delete(kinds.DAEMON_SET, "gpu-fabric-plugin-paused", "default")

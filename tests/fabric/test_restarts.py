"""What a start of Fabric Manager does to the rest of the host: systemd's reload, and the reset of the GPUs."""

import pytest

from gpu_fabric.fabric import scripts
from gpu_fabric.fabric.host_unit import HostUnit
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia
from tests.agent.rig import IMAGE, pool

PODS = pool("full-passthrough", {"workload": "container"})
DROP_INS = "etc/systemd/system/nvidia-fabricmanager.service.d"


def test_systemd_is_reloaded_for_our_drop_in_alone(tmp_path):
    host = SimulatedHost.create(tmp_path, "hgx-h100")
    unit, nvidia = HostUnit(host), SimulatedNvidia(host)

    def reloads_for(*actions):
        before = nvidia.reloads()
        for action in actions:
            action()
        return nvidia.reloads() - before

    assert reloads_for(unit.start, unit.stop, unit.remove_hook) == 0
    assert reloads_for(unit.install_hook, unit.start, unit.stop, unit.start) == 1
    script, drop_in = host.path(f"{DROP_INS}/gpu-fabric.sh"), host.path(f"{DROP_INS}/gpu-fabric.conf")
    script.write_text("# An earlier release's.")
    assert (reloads_for(unit.install_hook), script.read_text()) == (0, scripts.BEFORE_UNIT_START)
    assert reloads_for(unit.remove_hook, unit.start) == 1
    for text in ("[Service]\n", "[Unit]\n"):  # a new one and a changed one, each of an agent that died at once
        drop_in.parent.mkdir(exist_ok=True)
        drop_in.write_text(text)
        assert reloads_for(unit.start, unit.start) == 1


@pytest.mark.slow
def test_a_dead_fabric_manager_is_started_after_a_reset_or_with_a_warning(node):
    node.serve(PODS)
    node.nvidia.crash_fabric_manager()
    assert node.serve(PODS).warnings == ()
    assert node.nvidia.events()[1:] == ["fabric-manager crashed", "gpus reset", "fabric-manager started"]

    with node.nvidia.start_monitor():
        node.nvidia.crash_fabric_manager()
        (warning,) = node.serve(PODS).warnings
    assert ("no reset of the GPUs" in warning, node.nvidia.events().count("gpus reset")) == (True, 1)
    node.restart_agent()
    assert node.serve(PODS).warnings == (warning,)

    node.host.run(["systemctl", "stop", "nvidia-fabricmanager"])
    assert (node.serve(PODS).warnings, node.nvidia.events().count("gpus reset"), node.nvidia.reloads()) == ((), 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("machine", "warnings"), [("hgx-a100", 0), ("hgx-h100", 1), ("hgx-b200", 1)])
def test_a_restart_by_someone_else_is_warned_of_from_h100_on_until_a_reboot(make_node, machine, warnings):
    node = make_node(machine)
    node.serve(PODS)
    node.host.run(["systemctl", "restart", "nvidia-fabricmanager"])
    assert len(node.serve(PODS).warnings) == warnings
    node.reboot()
    assert (node.serve(PODS).warnings, "gpus reset" in node.nvidia.events()) == ((), False)


@pytest.mark.slow
def test_a_restart_in_the_drivers_pod_is_warned_of_until_the_driver_is_loaded_again(make_node):
    node, spec = make_node(nvidia_driver=False), pool("full-passthrough", {"workload": "container"}, driver=IMAGE)
    node.start_pod(spec)
    node.serve(spec)
    node.nvidia.crash_fabric_manager()
    (warning,) = node.serve(spec).warnings
    assert "delete this node's gpu-fabric-driver pod" in warning
    node.delete_pod()
    node.start_pod(spec)
    assert node.serve(spec).warnings == ()

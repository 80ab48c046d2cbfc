import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from gpu_fabric.cli.fabric import fabric
from gpu_fabric.lab.hardware import MACHINES
from tests.agent.rig import CONFIG, pool


def run(node, *arguments):
    return CliRunner().invoke(fabric, [*arguments, "--host-root", str(node.host.root)], catch_exceptions=False)


def test_a_board_is_drawn_changed_and_listed(node):
    node.serve(pool())
    assert run(node, "activate", "3").stdout == "Partition 3 is active: 0000:52:00.0, 0000:61:00.0\n"
    assert run(node, "list").stdout.splitlines()[:7] == [
        "module     1     2     3     4     5     6     7     8",
        "PCI bus    52    1b    61    43    c3    d1    9d    df",
        "ID 0      ----  ----  ----  ----  ----  ----  ----  ----   overlaps",
        "ID 1      ----  ----  ----  ----                           overlaps",
        "ID 2                              ----  ----  ----  ----   free",
        "ID 3      ####        ####                                 active",
        "ID 4            ----        ----                           free",
    ]
    listed = json.loads(run(node, "list", "--json").stdout)["partitions"]
    assert listed[3] == {"id": 3, "addresses": ["0000:52:00.0", "0000:61:00.0"], "active": True, "modules": [1, 3]}
    assert json.loads(run(node, "map", "--json").stdout)["modules"][1] == {"id": 2, "address": "0000:1b:00.0"}
    node.run_pass(pool())
    assert node.reported_active() == [3]

    with node.host.hold(node.nvidia.partitions()[3], pod="tenant/trainer"):
        refused = run(node, "deactivate", "3")
        assert (refused.exit_code, "tenant/trainer" in refused.stderr, node.nvidia.active()) == (1, True, [3])
        assert (run(node, "deactivate", "3", "--force").exit_code, node.nvidia.active()) == (0, [])

    (node.state_dir / "module-map.json").unlink()
    unknown = run(node, "map")
    assert (unknown.exit_code, "?  0000:1b:00.0" in unknown.stdout) == (1, True)


def test_a_host_that_was_set_up_by_hand(node):
    path = node.host.path(CONFIG)
    path.write_text(path.read_text().replace("FABRIC_MODE=0", "FABRIC_MODE=1"))
    node.nvidia.install_on_host(enabled=True)
    assert run(node, "activate", "7").stdout == "Partition 7 is active: 0000:52:00.0\n"


@pytest.mark.parametrize(
    ("machine", "arguments", "status", "words"),
    [
        ("workstation", ["list"], 1, "no NVSwitch"),
        ("hgx-h100", ["list"], 1, "not running"),
        ("hgx-h100", ["activate", "two"], 2, "not a valid integer"),
        ("hgx-h100", ["activate", "1", "--vf", "10de:2330"], 2, "not a PCI address"),
    ],
)
def test_mistakes(make_node, machine, arguments, status, words):
    result = run(make_node(machine), *arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert words in result.stderr


@pytest.mark.slow
def test_vgpu_mode_keeps_the_gpus_and_activates_with_virtual_functions(make_node):
    hgx = MACHINES["hgx-h100"]
    vfs = [replace(g, address=g.address[:-1] + "4", physfn=g.address, group=g.group + 100) for g in hgx.gpus]
    node = make_node(replace(hgx, devices=(*hgx.devices, *vfs)))
    node.serve(pool("vgpu"))
    assert (node.gpu_drivers(), node.host.writes(), node.seen.fabric.mode) == ({"nvidia"}, [], "vgpu")
    assert "--vf" in run(node, "activate", "5").stderr
    assert (
        "each of 0000:c3:00.0, 0000:9d:00.0" in run(node, "activate", "5", "--vf", "9d:00.4", "--vf", "1b:00.4").stderr
    )
    assert run(node, "activate", "5", "--vf", "9d:00.4", "--vf", "00000000:C3:00.4").exit_code == 0
    node.host.run(["systemctl", "restart", "nvidia-fabricmanager"])
    node.serve(pool("vgpu"))
    assert node.nvidia.active() == node.reported_active() == [5]
    assert node.settle(pool("vgpu"), "Observe").workloads == ["vGPU partition 5"]
    node.nvidia.crash_fabric_manager()
    node.restart_agent()
    assert node.settle(pool("vgpu"), "Observe").workloads == ["vGPU partition 5"]

import json

import pytest

from gpu_fabric.fabric import module_map
from tests.agent.rig import eventually, pod, pool


def stored(node):
    return node.state_dir / "module-map.json"


@pytest.mark.parametrize(
    "field", ["    Module ID : 4", "    GPU Module Id  : 4", "    Platform Info\n        Module Id : 4"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_spelling_of_nvidia_smi(field, newline):
    output = f"GPU 00000000:3B:00.0\n    Module ID : N/A\n\nGPU 00010000:4C:00.0\n    Minor Number : 0\n{field}\n"
    assert module_map.parse_query(output.replace("\n", newline)) == {"10000:4c:00.0": 4}


def test_the_first_format_opens(make_node):
    node = make_node(vfio_ids=["10de:2330"])
    gpus = {gpu.address: gpu.id for gpu in node.host.layout.gpus}
    modules = {str(module): address for module, address in node.nvidia.modules().items()}
    node.state_dir.mkdir()
    stored(node).write_text(json.dumps({"version": 1, "machine": "", "bootId": "a", "gpus": gpus, "modules": modules}))
    node.serve(pool())
    assert (node.reported_modules(), node.host.writes()) == (node.nvidia.modules(), [])


@pytest.mark.slow
def test_gpus_that_boot_on_vfio_are_asked_once_for_good(make_node):
    node = make_node(vfio_ids=["10de:2330"])
    node.serve(pool())
    assert (node.reported_modules(), node.gpu_drivers()) == (node.nvidia.modules(), {"vfio-pci"})
    writes = node.host.writes()
    node.reboot()
    node.serve(pool())
    assert (node.reported_modules(), node.host.writes()) == (node.nvidia.modules(), writes)


@pytest.mark.parametrize("damage", ["missing", "corrupt", "another machine", "other gpus"])
@pytest.mark.slow
def test_a_lost_map_is_read_from_idle_gpus_and_busy_ones_are_reported(node, damage):
    node.serve(pool())
    vm = node.start_vm(3, "tenant/trainer")
    node.serve(pool())
    granted = node.grant("starting", 1)
    busy = {*node.nvidia.partitions()[3], *node.nvidia.partitions()[granted]}
    document = json.loads(stored(node).read_text()) | {"bootId": "earlier"}
    stored(node).unlink()
    if damage == "corrupt":
        stored(node).write_text('{"version": 1, "gpus"')
    elif damage == "another machine":
        stored(node).write_text(json.dumps(document | {"machine": "0123"}))
    elif damage == "other gpus":
        stored(node).write_text(json.dumps(document | {"gpus": dict.fromkeys(document["gpus"], "10de:2335")}))
    node.restart_agent()
    first = len(node.host.writes())

    outcome = node.run_pass(pool())
    assert (outcome.state, outcome.reason) == ("blocked", "ModuleMapIncomplete")
    assert all(word in outcome.message for word in ("tenant/trainer", *busy))
    assert node.reported_modules() == {m: a for m, a in node.nvidia.modules().items() if a not in busy}
    assert not any(a in write.path + write.text for write in node.host.writes()[first:] for a in busy)
    assert (node.nvidia.active(), node.nvidia.disturbed(), node.host.unplug_requests()) == ([3, granted], [], [])

    vm.release()
    node.kubelet.remove(pod("starting"))
    eventually(lambda: node.settle(pool()).phase == "Ready")
    assert (node.reported_modules(), node.gpu_drivers()) == (node.nvidia.modules(), {"vfio-pci"})


@pytest.mark.slow
def test_a_rewired_board_replaces_the_map_at_the_next_boot(node):
    node.serve(pool())
    modules = node.nvidia.modules()
    node.nvidia.misreport_modules({modules[1]: 2, modules[2]: 1})
    node.reboot()
    node.serve(pool())
    assert node.reported_modules() == modules | {1: modules[2], 2: modules[1]}


@pytest.mark.parametrize(
    ("module", "reason"), [(0, "WaitingForModuleMap"), (4, "ModuleMapInvalid"), (99, "ModuleMapInvalid")]
)
@pytest.mark.slow
def test_a_module_id_is_never_guessed(node, module, reason):
    node.nvidia.misreport_modules({"0000:1b:00.0": module})
    outcome = node.run_pass(pool())
    assert (outcome.reason, "0000:1b:00.0" in outcome.message, node.host.writes()) == (reason, True, [])


def test_nothing_is_bound_when_the_map_cannot_be_stored(node):
    (node.state_dir / ".module-map.json.new").mkdir(parents=True)
    outcome = node.run_pass(pool())
    assert (outcome.state, outcome.reason, node.host.writes()) == ("failed", "FileUnwritable", [])


def test_a_newer_format_is_left_alone(node):
    node.state_dir.mkdir()
    stored(node).write_text('{"version": 2}')
    assert (node.run_pass(pool()).reason, stored(node).read_text()) == ("RecordTooNew", '{"version": 2}')


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"vfio_ids": ["10de:2330"]}])
def test_gpus_that_were_lent_are_released_to_nvidia(make_node, options):
    node = make_node(**options)
    for _ in range(2):
        node.serve(pool())
        assert node.reported_modules() == node.nvidia.modules()
        stored(node).unlink()
    node.release()
    assert node.gpu_drivers() == {"nvidia"}

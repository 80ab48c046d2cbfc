"""What the stack files put on nodes stays as released, to the byte."""

import difflib

import pytest

from tests.compatibility import golden

_DRAINS = (
    "drains every node that runs this pod, waits for its VMs and replaces the pod. Any other byte leaves running pods "
    "as they are, so old and new ones must work side by side"
)
EFFECTS = {
    "user-data": "A changed byte makes a new launch template or machine configuration, which replaces or reboots every "
    "node of such a pool, and ends its VMs.",
    "schematic": "A changed byte can name another Talos image, which every node of such a pool must reboot into.",
    "driver": f"A changed DRIVER_CONFIG_DIGEST {_DRAINS}.",
    "dra-driver": f"A changed IMAGE_NAME, FEATURE_GATES or NVIDIA_DRIVER_ROOT {_DRAINS}.",
    "device-plugin": "A changed byte restarts NVIDIA's plugin on every node, even in a paused pool, and no container "
    "gets a GPU there meanwhile.",
}
ACCEPT = (
    "If that is meant, or you edited the stack file, run `python -m tests.compatibility.golden`, check that "
    "tests/compatibility/test_upgrade.py passes, and say in the commit what users' nodes will go through."
)


def differences(stack):
    stored, rendered = golden.stored(stack), golden.rendered(stack)
    found = []
    for name in sorted(stored.keys() | rendered.keys()):
        if stored.get(name) != rendered.get(name):
            before, after = (files.get(name, b"").decode().splitlines(keepends=True) for files in (stored, rendered))
            diff = "".join(difflib.unified_diff(before, after, f"golden/{stack}/{name}", "now", n=1))
            found.append(f"{diff}\n{EFFECTS[name.split('.')[-2]]}\n{ACCEPT}")
    return "\n\n".join(found)


@pytest.mark.parametrize("stack", golden.STACKS)
def test_a_stack_file_puts_on_nodes_what_it_did(stack):
    if found := differences(stack):
        pytest.fail(found, pytrace=False)


def test_every_golden_file_has_its_stack_file():
    assert {path.name for path in golden.FOLDER.iterdir()} <= golden.STACKS.keys()


def test_a_change_fails_with_what_it_does_to_nodes(monkeypatch, tmp_path):
    edited = tmp_path / "Pulumi.ubuntu.yaml"
    edited.write_text(golden.STACKS["ubuntu"].read_text().replace("amd", "intel").replace("595.91.07", "595.91.08"))
    monkeypatch.setitem(golden.STACKS, "ubuntu", edited)
    found = differences("ubuntu")
    assert all(text in found for text in ("595.91.08", EFFECTS["driver"], EFFECTS["user-data"], ACCEPT))

"""A user's conditional reboot, joined with ours."""

import subprocess

import pytest
import yaml

from gpu_fabric.node_image import render
from gpu_fabric.node_image.systems import linux
from tests.node_image.helpers import parts, pool, warnings

THEIRS = {"mode": "reboot", "delay": 5, "condition": "test -f /var/run/reboot-required"}
BOTH = "test -e /run/gpu-fabric-reboot-needed || sh -c 'test -f /var/run/reboot-required'"


@pytest.mark.parametrize("condition", ['test -f "it\'s due" # why', ["test", "-f", "it's due"]])
@pytest.mark.parametrize(("present", "status"), [([], 1), (["ours"], 0), (["it's due"], 0), (["ours", "it's due"], 0)])
def test_either_condition_reboots(tmp_path, condition, present, status):
    for name in present:
        (tmp_path / name).touch()
    merged = render(pool("ubuntu"), {"power_state": THEIRS | {"condition": condition}}).data["power_state"]
    command = merged["condition"].replace(linux.REBOOT_MARKER, "ours")
    assert subprocess.run(["sh", "-c", command], cwd=tmp_path).returncode == status


def test_the_rest_is_kept_and_merging_again_changes_nothing():
    image = render(pool("ubuntu"), {"power_state": THEIRS})
    assert image.data["power_state"] == THEIRS | {"condition": BOTH}
    assert render(pool("ubuntu"), image.text).text == image.text


def test_in_a_mime_message_a_last_part_replaces_the_condition():
    configs = ({"power_state": THEIRS}, {"a": 1})
    bodies = "".join(f"--b\nContent-Type: text/cloud-config\n\n{yaml.dump(each)}" for each in configs)
    text = render(pool("ubuntu"), f"Content-Type: multipart/mixed; boundary=b\n\n{bodies}--b--\n").text
    assert yaml.safe_load(parts(text)[-1][1]) == {"power_state": THEIRS | {"condition": BOTH}}


def test_a_template_that_sets_its_own_is_warned_of():
    template = "## template: jinja\n#cloud-config\npower_state: {mode: halt}"
    assert "in a template replaces ours" in warnings(pool("ubuntu"), template)

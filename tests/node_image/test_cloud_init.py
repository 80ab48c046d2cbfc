"""Debian's cloud-init, unpacked and never installed. Only code that reads a given file runs: no data source."""

import json
import shutil
import subprocess

import pytest

from gpu_fabric.node_image import render
from tests import vmlab
from tests.node_image.helpers import files, parts, pool

pytestmark = pytest.mark.slow

PYTHON = "/usr/bin/python3"
SPLIT_AND_MERGE = """
import json, sys
from cloudinit import helpers, user_data, util
from cloudinit.handlers.cloud_config import CloudConfigPartHandler
paths = helpers.Paths({"cloud_dir": sys.argv[1], "run_dir": sys.argv[1]})
handler, scripts = CloudConfigPartHandler(paths), []
handler.cloud_buf = {}
for part in user_data.UserDataProcessor(paths).process(sys.stdin.buffer.read()).walk():
    if part.get_content_type() == "text/cloud-config":
        handler._merge_part(util.fully_decoded_payload(part), dict(part))
    elif part.get_content_type() == "text/x-shellscript":
        scripts.append(util.fully_decoded_payload(part))
print(json.dumps([handler.cloud_buf, scripts]))
"""
TEXT = 'echo "it\'s $(date)" grüße 日本語'
THEIRS = f"""\
Content-Type: multipart/mixed; boundary="b"
MIME-Version: 1.0

--b
Content-Type: text/cloud-config

runcmd:
  - {TEXT}
write_files:
  - {{path: /etc/motd, content: hello}}
--b
Content-Type: text/x-shellscript

#!/bin/sh
{TEXT}
--b--
"""


@pytest.fixture(scope="module")
def cloud_init():
    imports = "import configobj, jinja2, jsonpatch, jsonschema, requests, yaml"
    if not (shutil.which("apt-get") and shutil.which(PYTHON)) or subprocess.run([PYTHON, "-c", imports]).returncode:
        pytest.skip("cloud-init needs Debian's packages in .ci/packages/node-image.txt")
    tree = vmlab.unpacked("cloud-init")

    def run(*arguments, text=""):
        environment = {"PYTHONPATH": str(tree / "usr/lib/python3/dist-packages"), "LANG": "C.UTF-8"}
        return subprocess.run([PYTHON, *arguments], env=environment, input=text, capture_output=True, encoding="utf-8")

    return run


def check_schema(cloud_init, path, text):
    path.write_text(text)
    return cloud_init("-m", "cloudinit.cmd.main", "schema", "--config-file", path)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(lambda: render(pool("ubuntu", {"vfioIds": ["10de:1aef"]})).text, id="ubuntu"),
        pytest.param(lambda: render(pool("rhel", {"distribution": "rke2"}), {"runcmd": [TEXT]}).text, id="rhel"),
        pytest.param(lambda: parts(render(pool("ubuntu"), THEIRS).text)[-1][1], id="part"),
    ],
)
def test_cloud_init_schema(cloud_init, tmp_path, text):
    done = check_schema(cloud_init, tmp_path / "user-data", text())
    assert done.returncode == 0, done.stderr
    assert "Valid cloud-config" in done.stdout


def test_cloud_init_schema_can_fail(cloud_init, tmp_path):
    text = render(pool("ubuntu")).text.replace("mode: reboot", "mode: restart")
    assert "power_state.mode" in check_schema(cloud_init, tmp_path / "user-data", text).stderr


@pytest.mark.parametrize("system", ["ubuntu", "al2023"])
def test_cloud_init_reads_the_users_parts_back_and_keeps_ours(cloud_init, tmp_path, system):
    done = cloud_init("-c", SPLIT_AND_MERGE, tmp_path, text=render(pool(system), THEIRS).text)
    assert done.returncode == 0, done.stderr
    config, scripts = json.loads(done.stdout)
    assert (config["runcmd"][0], scripts[0], files(config)["/etc/motd"]) == (TEXT, f"#!/bin/sh\n{TEXT}", "hello")
    if system == "ubuntu":
        assert config["runcmd"][1][0] in files(config)
        assert config["power_state"]["mode"] == "reboot"
    else:
        assert "grubby" in scripts[1]


def test_cloud_init_ends_with_both_reboot_conditions(cloud_init, tmp_path):
    theirs = THEIRS.replace("runcmd:", "power_state: {mode: reboot, delay: 5, condition: test -f /a}\nruncmd:")
    done = cloud_init("-c", SPLIT_AND_MERGE, tmp_path, text=render(pool("ubuntu"), theirs).text)
    config, _ = json.loads(done.stdout)
    both = "test -e /run/gpu-fabric-reboot-needed || sh -c 'test -f /a'"
    assert config["power_state"] == {"mode": "reboot", "delay": 5, "condition": both}
    assert config["runcmd"] == [TEXT, ["/usr/local/sbin/gpu-fabric-prepare-node"]]

"""Version 1 of Fabric Manager's files. Never change these texts: they are what released versions have written."""

import pytest

from gpu_fabric.fabric import ModuleMap
from gpu_fabric.fabric.setup import Setup
from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.spec.fabric import FabricManagerSettings

ORIGINAL = b"# \xe9\r\nFABRIC_MODE=0\r\n"  # not UTF-8
SETUP = r"""{
 "version": 1,
 "applied": {
  "config": {
   "FABRIC_MODE": "1"
  },
  "source": "host",
  "image": null
 },
 "wasActive": false,
 "original": "# \udce9\r\nFABRIC_MODE=0\r\n",
 "keys": {
  "FABRIC_MODE": "1",
  "FM_CMD_UNIX_SOCKET_PATH": "/run/nvidia-fabricmanager/socket",
  "STATE_FILE_NAME": "/run/nvidia-fabricmanager/fabricmanager.state"
 },
 "outdated": null,
 "resetAfter": ""
}
"""
MODULE_MAP = """{
 "version": 1,
 "machine": "m",
 "bootId": "b",
 "gpus": {
  "0000:1b:00.0": "10de:2330"
 },
 "modules": {
  "2": "0000:1b:00.0"
 }
}
"""


@pytest.fixture
def host(tmp_path):
    return SimulatedHost.create(tmp_path / "host", "hgx-h100")


@pytest.fixture
def config(host):
    return host.path("usr/share/nvidia/nvswitch/fabricmanager.cfg")


def test_the_setup_is_written_as_version_1(host, config, tmp_path):
    config.write_bytes(ORIGINAL)
    settings = FabricManagerSettings.model_validate({"mode": "shared-nvswitch", "driver": {"source": "host"}})
    Setup(host, tmp_path, lambda: None).run_on_host(settings, nvlink5=False)
    assert (tmp_path / "fabric-manager.json").read_text() == SETUP


def test_a_setup_of_version_1_is_undone(host, config, tmp_path):
    (tmp_path / "fabric-manager.json").write_text(SETUP)
    config.write_bytes(ORIGINAL.replace(b"=0", b"=1"))
    Setup(host, tmp_path, lambda: None).undo()
    assert config.read_bytes() == ORIGINAL


def test_the_module_map_is_written_as_version_1(tmp_path):
    ModuleMap("m", "b", {"0000:1b:00.0": "10de:2330"}, {2: "0000:1b:00.0"}).save(tmp_path)
    assert (tmp_path / "module-map.json").read_text() == MODULE_MAP

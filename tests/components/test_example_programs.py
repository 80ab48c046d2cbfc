"""The example programs under Pulumi's mocks, each in a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
HARNESS = """
import runpy, sys, pulumi

class Platform(pulumi.runtime.Mocks):
    def new_resource(self, args):
        return args.name, {"outputs": {"pools": {"hgx": {}, "kata": {}}}}

    def call(self, args):
        raise NotImplementedError

pulumi.runtime.set_mocks(Platform())
pulumi.runtime.test(lambda: runpy.run_path(sys.argv[1]) and None)()
"""


@pytest.mark.parametrize("example", ["tenant-vm", "kata-service-vm"])
def test_a_mistyped_pool_is_answered_with_the_names_that_exist(example):
    settings = {"platform": "org/platform/test", "pool": "kato", "gpus": "1", "namespace": "team"}
    config = json.dumps({f"project:{key}": value for key, value in settings.items()})
    command = [sys.executable, "-c", HARNESS, str(EXAMPLES / example / "__main__.py")]
    ended = subprocess.run(command, env=os.environ | {"PULUMI_CONFIG": config}, capture_output=True, text=True)
    assert ended.returncode == 1
    assert "there is no pool kato; did you mean kata? The pools are hgx, kata" in ended.stderr

"""`gpu-fabric lab up`, then plain Pulumi: the README's session, its program, and every example."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from gpu_fabric.lab import programs, pulumi_cli
from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.spec import PoolSpec
from tests.e2e import readme

pytestmark = pytest.mark.lab

EXAMPLES = sorted(path.parent.name for path in readme.ROOT.glob("examples/*/__main__.py"))


class Shell:
    def __init__(self, checkout, cache):
        self.checkout = checkout
        self.environment = os.environ | {"GPU_FABRIC_CACHE": str(cache), "PULUMI_SKIP_CONFIRMATIONS": "true"}
        self.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def run(self, script, folder="."):
        done = subprocess.run(
            ["bash", "-euc", script],
            cwd=self.checkout / folder,
            env=self.environment,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
        return done.stdout

    def in_lab(self, script, folder="."):
        return self.run(f'eval "$(gpu-fabric lab up)"\n{script}', folder)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    """With a cache of its own, so that a lab which the developer has up is left alone."""
    pulumi_cli.install()
    cache, checkout = tmp_path_factory.mktemp("cache"), readme.copy_checkout(tmp_path_factory.mktemp("checkout"))
    for folder in filter(Path.is_dir, programs.cache_dir().iterdir()):
        (cache / folder.name).symlink_to(folder)
    (checkout / ".venv").symlink_to(sys.prefix)
    started = Shell(checkout, cache)
    yield started
    started.run("gpu-fabric lab down")


def test_the_readmes_session_runs_and_changes_no_file(shell):
    (session,) = readme.blocks("sh")[1:]
    output = shell.run(f"{session}\n! gpu-fabric status 2>/dev/null")
    assert all(expected in output for expected in ("hgx-1", "hgx-2", "workstation-1", "Ready"))
    lab_stack = "stacks/Pulumi.lab.yaml"
    assert (shell.checkout / lab_stack).read_text() == (readme.ROOT / lab_stack).read_text()


@pytest.fixture(scope="module")
def platform(shell):
    """A stack for the tenants' examples to refer to."""
    pools = [{"name": "hgx", "fabricManager": {"mode": "shared-nvswitch"}}, {"name": "kata", "workload": "kata"}]
    outputs = {pool["name"]: pool_output(PoolSpec.parse(pool | {"nodeSelector": {"a": "b"}})) for pool in pools}
    folder = shell.checkout / "platform"
    folder.mkdir()
    (folder / "Pulumi.yaml").write_text("name: platform\nruntime: python\n")
    (folder / "__main__.py").write_text(f"import pulumi\npulumi.export('pools', {outputs!r})\n")
    shell.in_lab("pulumi stack init lab && pulumi up --skip-preview", "platform")
    return "organization/platform/lab"


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_previews(shell, platform, example):
    folder = f"examples/{example}"
    config = f"--config platform={platform}" * ("platform:" in (shell.checkout / folder / "Pulumi.yaml").read_text())
    assert " to create" in shell.in_lab(f"pulumi stack init preview && pulumi preview {config}", folder)


def test_the_readmes_program_takes_both_kinds_of_board_to_ready(shell):
    assert readme.blocks("python") == [(readme.ROOT / "examples/hgx-kubevirt/__main__.py").read_text()]
    shell.in_lab("pulumi stack init lab && pulumi up", "examples/hgx-kubevirt")
    status = json.loads(shell.in_lab("kubectl get gpupool hgx -o jsonpath={.status}"))
    assert (status["phase"], status["nodes"]["ready"], status["gpus"]) == ("Ready", 2, 16)


def test_the_workflows_steps_post_the_plan_of_a_project_of_ones_own(shell):
    """On the stack of the test above. A shell function stands in for GitHub's command."""
    workflow = yaml.safe_load((readme.ROOT / "examples/ci/deploy.yaml").read_text())
    steps = {step.get("name"): step.get("run") for step in workflow["jobs"]["pulumi"]["steps"]}
    program = shell.checkout / "examples/hgx-kubevirt/__main__.py"
    program.write_text(program.read_text().replace('pool": "hgx"', 'pool": "hgz"'))
    runner = "STACK=lab PULL_REQUEST=7 RUNNER_TEMP=$PWD; gh() { cat > comment; }"
    shell.in_lab("\n".join([runner, steps["Preview"], steps["Post the plan"]]), program.parent)
    assert "waits for VM default/trainer" in program.with_name("comment").read_text()


def test_the_tutorial_can_be_followed(shell):
    page = (readme.ROOT / "docs/tutorial.md").read_text()
    (folder := shell.checkout / "tutorial").mkdir()
    for language, name in (("yaml", "Pulumi.yaml"), ("python", "__main__.py")):
        (folder / name).write_text("".join(readme.blocks(language, page)))
    shell.run("gpu-fabric lab down")
    assert "vm default/trainer: ready: Running" in shell.run("".join(readme.blocks("sh", page)), "tutorial")

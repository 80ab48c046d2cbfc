"""The repository's Pulumi projects."""

from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]


def test_every_python_project_names_its_toolchain():
    """Pulumi 3.227 and later look for a uv.lock in every parent folder otherwise, and fail where there is no uv."""
    files = [ROOT / "Pulumi.yaml", ROOT / "components/PulumiPlugin.yaml", *ROOT.glob("examples/*/Pulumi.yaml")]
    runtimes = {str(path.relative_to(ROOT)): yaml.safe_load(path.read_text())["runtime"] for path in files}
    with_pip = {"name": "python", "options": {"toolchain": "pip"}}
    assert {name: each for name, each in runtimes.items() if each != with_pip} == {"examples/yaml/Pulumi.yaml": "yaml"}

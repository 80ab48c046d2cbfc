"""Writes every generated file. With --check, fails if one is out of date instead."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from tools import (
    command_reference,
    editor_schema,
    key_reference,
    kubelet_stubs,
    metric_reference,
    package_schema,
    python_args,
    reasons,
    support_table,
)

_ROOT = Path(__file__).parent.parent


def _formatted(source: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True, cwd=_ROOT).stdout


def _json(data: object) -> str:
    return json.dumps(data, indent=2) + "\n"


def generated() -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    return {
        "components/pulumi_gpu_fabric/args.py": _formatted(python_args.render()),
        "components/pulumi_gpu_fabric/schema.json": _json(package_schema.render()),
        "docs/reference/commands.md": command_reference.render(),
        "docs/reference/keys.md": key_reference.render(),
        "docs/reference/metrics.md": metric_reference.render(),
        "docs/reference/reasons.md": reasons.render(),
        "docs/reference/support-table.md": support_table.render(),
        "schemas/cluster.schema.json": _json(editor_schema.render()),
        **kubelet_stubs.render(),
    }


def stale(root: Path = _ROOT) -> dict[str, str]:
    """The files under `root` that differ from what would be generated."""
    return {
        name: text
        for name, text in generated().items()
        if not (root / name).exists() or (root / name).read_text(encoding="utf-8") != text
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check
    outdated = stale()
    if outdated and check:
        sys.exit(f"out of date, so run `make generated`: {', '.join(outdated)}")
    for name, text in outdated.items():
        (_ROOT / name).parent.mkdir(exist_ok=True)
        (_ROOT / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()

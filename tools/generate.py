"""Writes every generated file. With --check, fails if one is out of date instead."""

import subprocess
import sys
from pathlib import Path

from tools import python_args

_ROOT = Path(__file__).parent.parent


def _formatted(source: str) -> str:
    command = [sys.executable, "-m", "ruff", "format", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True, check=True, cwd=_ROOT).stdout


def generated() -> dict[Path, str]:
    return {_ROOT / "components/pulumi_gpu_fabric/args.py": _formatted(python_args.render())}


def main() -> None:
    stale = {path: text for path, text in generated().items() if not path.exists() or path.read_text() != text}
    if stale and "--check" in sys.argv:
        sys.exit(f"out of date, so run `make generated`: {', '.join(path.name for path in stale)}")
    for path, text in stale.items():
        path.write_text(text)


if __name__ == "__main__":
    main()

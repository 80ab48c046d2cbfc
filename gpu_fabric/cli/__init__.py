"""The `gpu-fabric` command."""

import io
import sys

from gpu_fabric.cli.commands import root

__all__ = ["main"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a Latin-1 terminal has no line-drawing characters
    root(prog_name="gpu-fabric")

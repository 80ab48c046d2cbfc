"""The `gpu-fabric` command."""

import gc
import io
import sys

__all__ = ["main"]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a Latin-1 terminal has no line-drawing characters
    if sys.argv[1:2] in (["bind"], ["restore"], ["unbind"]):
        gc.disable()  # importing makes many objects and no garbage
        from gpu_fabric.cli import moving, shortcut

        gc.freeze()  # or the way out scans every imported object, which takes longer than the checks
        gc.enable()
        if request := shortcut.read(sys.argv[1], sys.argv[2:]):
            raise SystemExit(moving.carry_out(request))
    from gpu_fabric.cli.commands import root

    root(prog_name="gpu-fabric")

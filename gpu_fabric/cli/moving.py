"""What `bind`, `restore` and `unbind` do once their command line is read."""

import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from gpu_fabric.cli.hosts import notice_lines, open_host, resolve_state_dir
from gpu_fabric.host import HostError
from gpu_fabric.pci import Binder, Report, Selection

__all__ = ["DEFAULT_TIMEOUT", "MAX_TIMEOUT", "Request", "carry_out"]

DEFAULT_TIMEOUT, MAX_TIMEOUT = 30, 3600


class Request(NamedTuple):
    verb: str
    selection: Selection
    host_root: Path
    state_dir: Path | None
    timeout: int
    dry_run: bool
    as_json: bool
    to_host: bool = False


def carry_out(request: Request) -> int:
    """Returns the exit status."""
    try:
        report = _move(request)
        _show(report, request)
    except HostError as error:
        print(f"Error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("\nAborted!", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python tries again on its way out, and complains
    else:
        return 0 if report.ok else 1
    return 1


def _move(request: Request) -> Report:
    host = open_host(request.host_root)
    host.may_fork = True
    binder = Binder(host, resolve_state_dir(host, request.state_dir), timeout=request.timeout)
    if request.verb == "restore":
        return binder.restore(request.selection, request.dry_run, to_host=request.to_host)
    return {"bind": binder.bind, "unbind": binder.unbind}[request.verb](request.selection, request.dry_run)


def _show(report: Report, request: Request) -> None:
    if request.as_json:
        print(json.dumps(report.to_json(), indent=2), flush=True)
    elif report.moves:
        lines = (f"{m.address}  {m.from_driver or '(none)'} -> {m.to_driver or '(none)'}" for m in report.moves)
        print("\n".join(lines), flush=True)
    for line in (*notice_lines("warning", report.warnings), *notice_lines("refused", report.refusals)):
        print(line, file=sys.stderr)
    if request.dry_run:
        print("Dry run: nothing was changed.", file=sys.stderr)
    elif report.ok and not report.moves:
        print("Nothing to move.", file=sys.stderr)

"""How the lab's commands end on an error."""

import contextlib
import signal
import sys
from collections.abc import Iterator

import click


@contextlib.contextmanager
def lab_errors() -> Iterator[None]:
    try:
        from gpu_fabric.kube.api import ApiError
        from gpu_fabric.lab.console import LabError
    except ModuleNotFoundError as error:
        raise click.ClickException(f"the lab needs the whole package, and {error.name} is missing here") from None
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        yield
    except (LabError, ApiError) as error:
        raise click.ClickException(str(error)) from None

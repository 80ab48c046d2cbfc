"""`gpu-fabric` in this process, reached through its public entry point alone."""

import functools
import sys
from unittest import mock

import click
from click.testing import CliRunner

from gpu_fabric.cli import main


@functools.cache
def root():
    """The click group that `main` runs."""
    with mock.patch.object(click.Command, "main", autospec=True) as run, mock.patch.object(sys, "argv", ["gpu-fabric"]):
        main()
    return run.call_args.args[0]


def run(*arguments):
    return CliRunner().invoke(root(), list(map(str, arguments)), catch_exceptions=False)

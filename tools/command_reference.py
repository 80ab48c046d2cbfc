"""docs/reference/commands.md, from the commands' own help."""

import inspect
from collections.abc import Iterator
from typing import Any

import click

from gpu_fabric.cli.commands import root
from tools.keys import one_line
from tools.markdown import escaped, heading, table


def render() -> str:
    return "\n\n".join([heading("Commands", "gpu_fabric/cli"), *_command(root, "gpu-fabric")]) + "\n"


def _command(command: click.Command, path: str) -> Iterator[str]:
    context = click.Context(command, info_name=path)
    yield f"## {path}"
    yield f"```text\n{' '.join([path, *command.collect_usage_pieces(context)])}\n```"
    for paragraph in "\n\n".join(inspect.cleandoc(text) for text in (command.help, command.epilog) if text).split(
        "\n\n"
    ):
        verbatim = paragraph.startswith("\b")
        yield f"```text\n{inspect.cleandoc(paragraph[1:])}\n```" if verbatim else escaped(one_line(paragraph))
    flags = [record for each in command.params if isinstance(each, click.Option) and (record := _flag(each, context))]
    if flags:
        yield table(("Flag", "Meaning"), flags)
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            subcommand: Any = command.get_command(context, name)
            if not subcommand.hidden:
                yield from _command(subcommand, f"{path} {name}")


def _flag(option: click.Option, context: click.Context) -> tuple[str, str] | None:
    record = option.get_help_record(context)
    return record and (f"`{record[0]}`", one_line(record[1]))

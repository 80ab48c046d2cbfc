"""`bind`, `restore` and `unbind`."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import click

from gpu_fabric.cli.device_options import boot_display_option, device_option, nvswitches_option, selected
from gpu_fabric.cli.host_options import host_root_option, json_option, resolve_state_dir, state_dir_option, working_on
from gpu_fabric.cli.notices import notice_lines
from gpu_fabric.pci import Binder, Report

__all__ = ["bind", "restore", "unbind"]

_Decorator = Callable[[click.Command], click.Command]


class _GoFlagsCommand(click.Command):
    """Also takes the spellings that vfio-manage's flag parser does: `-all`, `--all=true`, `-d=ADDR`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name.lstrip("-"): p for p in self.params if isinstance(p, click.Option) for name in p.opts}
        translated = []
        for argument in args:
            match = re.fullmatch(r"--?([a-z-]+)(?:=(.*))?", argument)
            if not match or not (option := options.get(match[1])):
                translated.append(argument)
            elif match[2] is None:
                translated.append(option.opts[0])
            elif not option.is_flag:
                translated += [option.opts[0], match[2]]
            elif not match[2].strip():  # click reads it as false, so `--dry-run=$UNSET` would move devices
                raise click.UsageError(f"{option.opts[0]}= has no value. Write true or false, or leave out the =.", ctx)
            elif click.BOOL.convert(match[2], option, ctx):
                translated.append(option.opts[0])
            else:
                translated += option.secondary_opts
        return super().parse_args(ctx, translated)


def _show(report: Report, *, dry_run: bool, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(report.to_json(), indent=2))
    else:
        for move in report.moves:
            click.echo(f"{move.address}  {move.from_driver or '(none)'} -> {move.to_driver or '(none)'}")
    for line in (*notice_lines("warning", report.warnings), *notice_lines("refused", report.refusals)):
        click.echo(line, err=True)
    if dry_run:
        click.echo("Dry run: nothing was changed.", err=True)
    elif report.ok and not report.moves:
        click.echo("Nothing to move.", err=True)


def _command(name: str, option: _Decorator, summary: str) -> click.Command:
    @click.command(name, cls=_GoFlagsCommand, help=summary)
    @click.option("--all", "-a", "everything", is_flag=True, help="Every NVIDIA GPU.")
    @device_option
    @nvswitches_option(name)
    @click.option("--dry-run", is_flag=True, help="Only read, and say what would happen.")
    @click.option(
        "--timeout",
        type=click.IntRange(1, 3600),
        default=30,
        show_default=True,
        metavar="SECONDS",
        help="How long a driver may take over one function, and how long to wait for another run.",
    )
    @host_root_option
    @state_dir_option
    @json_option
    def command(
        everything: bool,
        addresses: tuple[str, ...],
        nvswitches: bool,
        dry_run: bool,
        timeout: int,
        host_root: Path,
        state_dir: Path | None,
        as_json: bool,
        allow_boot_display: bool = False,
        to_host: bool = False,
    ) -> None:
        if everything == bool(addresses):
            raise click.UsageError("Give either --all or --device-id ADDR. `gpu-fabric inventory` lists the addresses.")
        selection = selected(addresses, nvswitches, allow_boot_display)
        with working_on(host_root) as host:
            binder = Binder(host, resolve_state_dir(host, state_dir), timeout=timeout)
            if name == "restore":
                report = binder.restore(selection, dry_run, to_host=to_host)
            else:
                report = (binder.bind if name == "bind" else binder.unbind)(selection, dry_run)
        _show(report, dry_run=dry_run, as_json=as_json)
        raise SystemExit(0 if report.ok else 1)

    return option(command)


bind = _command(
    "bind",
    boot_display_option,
    """Move whole cards to vfio.

    Every function of a card moves, and cards move in parallel. A card that cannot move is refused before anything of
    it is touched, and the others carry on.""",
)
restore = _command(
    "restore",
    click.option("--to-host", is_flag=True, help="Give even a GPU that began on vfio to its host driver."),
    """Give cards back the drivers they had.

    Undoes `bind` and `unbind`; --all covers every NVSwitch that they moved. A GPU that the journal does not know goes
    to its host driver, and its other functions stay as they are.""",
)
unbind = _command(
    "unbind",
    boot_display_option,
    """Take functions off their drivers.

    Only the functions given are touched, and they are left with no driver. `restore` undoes that.""",
)

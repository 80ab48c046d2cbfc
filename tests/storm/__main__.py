"""Throws seeded faults at the real controller and agents: python -m tests.storm --faults 10000 --seed 1000"""

import gc
import itertools
import os
import sys
import time
import traceback

import click

from tests.storm.faults import FAULTS
from tests.storm.storm import FAULTS_PER_STORM, Result, run_storm
from tests.storm.world import SETUPS


@click.command(help=f"Run storms of about {FAULTS_PER_STORM} faults each, with one seed after another.")
@click.option("--faults", type=click.IntRange(min=1), default=2000, show_default=True, help="At least so many.")
@click.option("--seed", type=int, default=0, show_default=True, help="That of the first storm.")
@click.option("--only", type=click.Choice(sorted(FAULTS)), multiple=True, help="Throw only this fault. Repeatable.")
@click.option("--steps", type=click.IntRange(min=1), default=60, show_default=True, help="How many a failure shows.")
@click.option("--setup", type=click.Choice(list(SETUPS)), default="plugin", show_default=True, help="Of the pools.")
def main(faults, seed, only, steps, setup):
    total, failed, began = Result(), [], time.process_time()
    for each in itertools.count(seed):
        if total.faults.total() + FAULTS_PER_STORM * len(failed) >= faults:
            break
        try:
            total.add(run_storm(each, only, steps, setup))
            click.echo(f"Seed {each} has passed: {total.faults.total()} faults so far", err=True)
        except Exception as error:
            failed.append(each)
            click.echo(
                "".join(traceback.format_exception(error, limit=0 if isinstance(error, AssertionError) else None))
            )
            options = "".join(f" --only {name}" for name in only) + f" --setup {setup}"
            click.echo(f"Replay it: python -m tests.storm --faults 1 --seed {each}{options} --steps 500\n")
    for name, count in sorted(total.faults.items()):
        click.echo(f"{count:6} {name.replace('_', ' ')}")
    for promise, count in sorted(total.timed.items()):
        click.echo(f"{promise}: pending {count} times, for {total.longest[promise]:.0f} s at most")
    click.echo(f"{total.vms['started']} VMs started, and {total.vms['failed']} did not")
    click.echo(f"{total.vms['containers']} containers ran beside them")
    click.echo(f"{total.vms['unknowable']} lost NVLink unseen, as Fabric Manager restarted before it could be asked")
    took = f"{total.seconds / 3600:.1f} virtual hours and {time.process_time() - began:.0f} s of CPU"
    click.echo(f"{total.faults.total()} faults passed in {took}. Failed seeds: {failed or 'none'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set must not change a replay
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    gc.set_threshold(100_000)  # each pass makes thousands of short-lived objects
    main()

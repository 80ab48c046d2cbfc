"""The first release's source, taken from git."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "c93e75e6cea2ee4eb0e4c0599ef7d446f2cc6195"
ROOT = Path(__file__).parents[2]


def unpack(folder, checkout=ROOT):
    """Put both packages into `folder`. A clone that lacks the commit fetches it from its remotes."""

    def git(*arguments):
        environment = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        return subprocess.run(["git", "-C", checkout, *arguments], capture_output=True, env=environment, check=False)

    archive = ("archive", COMMIT, "gpu_fabric", "components")
    done = git(*archive)
    for remote in git("remote").stdout.decode().split():
        if done.returncode:
            # A depth would cut off the history of a clone that has one.
            depth = ["--depth=1"] if git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true" else []
            fetched = git("fetch", "--no-tags", *depth, remote, COMMIT)
            done = fetched if fetched.returncode else git(*archive)
    if done.returncode:
        fix = "add a remote that has it, or run the tests in a full clone"
        raise LookupError(f"{checkout} lacks commit {COMMIT} ({done.stderr.decode().strip()}); {fix}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as source:
        source.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python has none
        source.extractall(folder)
    return folder


def import_path(tree):
    """What `sys.path` must start with to run the packages of a source tree."""
    return [str(tree), str(tree / "components")]


def run_python(tree, *arguments):
    """The output of Python with that tree's packages, and these tests."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*import_path(tree), str(ROOT)])}
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, env=environment, text=True, check=True).stdout

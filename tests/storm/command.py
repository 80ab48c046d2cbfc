"""Storms in a process of their own, as they would be replayed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.storm.faults import FAULTS


def check_storms(*, seed, faults, setup="plugin"):
    command = [sys.executable, "-m", "tests.storm", f"--seed={seed}", f"--faults={faults}", f"--setup={setup}"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    thrown = [int(count) for count in re.findall(r"^ *(\d+) [a-z ]+$", done.stdout, re.MULTILINE)]
    assert sum(thrown) >= faults
    assert len(thrown) >= len(FAULTS) - 4000 // faults, done.stdout  # rare ones may not come up
    assert int(re.search(r"(\d+) VMs started", done.stdout)[1]) >= faults / 10

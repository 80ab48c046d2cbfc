"""The README's code blocks, so that tests run what it says."""

import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(language, text=None):
    return re.findall(rf"^```{language}\n(.*?)^```", text or (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands(block):
    return [line.partition(" #")[0].strip() for line in block.splitlines()]


def copy_checkout(folder):
    """What a clone would hold, with any change that is not committed yet."""
    listing = subprocess.run(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    for name in filter(lambda name: (ROOT / name).is_file(), listing.stdout.splitlines()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder

import contextlib
import tempfile
from pathlib import Path

import pytest

from gpu_fabric.publish import ledger, plugin, pod_resources
from tests.publish.rig import Rig


@pytest.fixture
def rig(monkeypatch):
    """Makes a Rig, with the plugin's waits cut short. `tmp_path` is too long for a socket."""
    monkeypatch.setattr(plugin, "_POLL_SECONDS", 0.03)
    monkeypatch.setattr(pod_resources, "SETTLE_SECONDS", 0.05)
    monkeypatch.setattr(ledger, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(ledger, "_RESCAN_SECONDS", 0.02)
    with contextlib.ExitStack() as stack:

        def make(machine="hgx-h100", **keys):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gfp-", dir="/tmp")))
            return stack.enter_context(contextlib.closing(Rig(folder, machine, keys)))

        yield make

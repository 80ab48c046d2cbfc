import os
import tempfile
from pathlib import Path

import pytest

from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.pci import Binder


@pytest.fixture
def memory_path():
    """Like tmp_path, in memory where possible: the journal's fsync would otherwise be most of these tests' time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as folder:
        yield Path(folder)


@pytest.fixture
def machine(memory_path):
    """Makes a simulated host and its binder."""

    def create(name, **options):
        host = SimulatedHost.create(memory_path / "host", name, **options)
        return host, Binder(host, host.path("var/lib/gpu-fabric"))

    return create

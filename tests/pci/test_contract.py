"""Runs contract.py on the simulated kernel, and on Linux 6.1 and 6.12 in the emulated host."""

import pytest

from tests import vmlab
from tests.pci import contract, rigs


@pytest.mark.parametrize("name", contract.SHARED + contract.WITHOUT_IOMMU)
def test_simulated_kernel(name, memory_path):
    getattr(contract, name)(rigs.SimulatedRig(memory_path, iommu=name in contract.SHARED))


@pytest.fixture(scope="module", params=vmlab.KERNELS)
def guest(request):
    vmlab.require()
    with vmlab.boot(rigs.TOPOLOGY, kernel=request.param) as guest:
        assert guest.release.startswith(f"{request.param}.")
        yield guest


@pytest.mark.vm
@pytest.mark.parametrize("name", contract.SHARED + contract.REAL_ONLY)
def test_real_kernel(guest, name):
    guest.call(contract.__name__, "on_real_kernel", name)


@pytest.mark.vm
@pytest.mark.parametrize("kernel", vmlab.KERNELS)
def test_real_kernel_without_iommu(kernel):
    vmlab.require()
    with vmlab.boot(rigs.TOPOLOGY, kernel=kernel, append="intel_iommu=off") as guest:
        for name in contract.WITHOUT_IOMMU:
            guest.call(contract.__name__, "on_real_kernel", name)

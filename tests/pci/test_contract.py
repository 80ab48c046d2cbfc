"""Runs contract.py and health_contract.py on the simulated kernel, and on Linux 6.1 and 6.12 in the emulated host."""

import pytest

from tests import vmlab
from tests.pci import contract, health_contract, rigs


@pytest.mark.parametrize("name", contract.SHARED + contract.WITHOUT_IOMMU)
def test_simulated_kernel(name, memory_path):
    getattr(contract, name)(rigs.SimulatedRig(memory_path, iommu=name in contract.SHARED))


@pytest.mark.parametrize("name", health_contract.SHARED + health_contract.POOR_FIRMWARE)
def test_health_on_the_simulated_kernel(name, memory_path):
    rig = rigs.SimulatedRig(memory_path)
    if name in health_contract.POOR_FIRMWARE:
        rig.use_poor_firmware()
    getattr(health_contract, name)(rig)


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
@pytest.mark.parametrize("name", health_contract.SHARED + health_contract.REAL_ONLY)
def test_health_on_a_real_kernel(guest, name):
    guest.call(health_contract.__name__, "on_real_kernel", name)


@pytest.mark.vm
@pytest.mark.parametrize("kernel", vmlab.KERNELS)
def test_real_kernel_with_poor_firmware(kernel):
    vmlab.require()
    with vmlab.boot(rigs.TOPOLOGY, kernel=kernel, reserved=health_contract.RESERVED) as guest:
        for name in health_contract.POOR_FIRMWARE:
            guest.call(health_contract.__name__, "on_real_kernel", name)


@pytest.mark.vm
@pytest.mark.parametrize("kernel", vmlab.KERNELS)
def test_real_kernel_without_iommu(kernel):
    vmlab.require()
    with vmlab.boot(rigs.TOPOLOGY, kernel=kernel, append="intel_iommu=off") as guest:
        for name in contract.WITHOUT_IOMMU:
            guest.call(contract.__name__, "on_real_kernel", name)

import contextlib
import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.setdefault("GOGC", "400")  # Kubernetes and Pulumi then take more memory, and less time
gc.set_threshold(50_000)  # the default costs a twentieth of the tests' time
pytest.register_assert_rewrite("tests.agent.rig", "tests.dra.contract")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if any(item.get_closest_marker(name) for name in ("lab", "vm", "kubelet")):
            item.add_marker(pytest.mark.slow)
    # Long files first, so that no worker idles at the end while the other begins one. An emulated host starves beside
    # a lab's many processes, so the files that need only one core come next.
    emulated, labs, kubelets, slow = (
        {item.path for item in items if item.get_closest_marker(name)} for name in ("vm", "lab", "kubelet", "slow")
    )
    crowded = labs | kubelets
    items.sort(key=lambda item: (item.path not in emulated, item.path not in slow, item.path in crowded))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all the modules and items again


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"CI may not skip a test: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _log_levels():
    """A command that a test runs in this process sets levels, which would hide a later test's logs."""
    yield
    for name in ("gpu_fabric", "gpu_fabric.kube"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def upstream():
    """The folder that holds upstream-crds/ and upstream-schemas/."""
    folder = os.environ.get("GPU_FABRIC_UPSTREAM")
    if not folder:
        pytest.skip("GPU_FABRIC_UPSTREAM does not name the folder of upstream schemas")
    return Path(folder)


@pytest.fixture(scope="session")
def control_plane():
    """A real control plane with no nodes, shared by every test: use names of your own, and clean up."""
    from gpu_fabric.lab.control_plane import running_control_plane

    with running_control_plane() as plane:
        yield plane


@pytest.fixture(scope="session")
def builder():
    """A store of images that holds ours, built from the Containerfile."""
    from tests.image.builder import built_image

    with built_image() as builder:
        yield builder


@pytest.fixture
def make_node():
    """Makes a simulated node with the real agent on it."""
    from tests.agent.rig import Rig

    with contextlib.ExitStack() as stack:
        yield lambda *machine, **options: stack.enter_context(contextlib.closing(Rig(*machine, **options)))


@pytest.fixture
def node(make_node):
    """An HGX H100 whose image has NVIDIA's driver and Fabric Manager."""
    return make_node()

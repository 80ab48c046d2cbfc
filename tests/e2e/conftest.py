"""A lab for each test module, and Pulumi stacks that run against it through the Automation API."""

import pytest

from gpu_fabric.lab import pulumi_cli
from gpu_fabric.lab.cluster import running_lab
from tests.e2e.stacks import Stacks


@pytest.fixture(scope="module")
def lab():
    pulumi_cli.install()
    with running_lab() as running:
        yield running


@pytest.fixture(scope="module")
def stacks(lab):
    return Stacks(lab)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    lab = getattr(item, "funcargs", {}).get("lab")
    if report.failed and lab:
        for log in sorted(lab.folder.glob("pods/*.log"), key=lambda path: path.stat().st_mtime)[-6:]:
            report.sections.append((log.name, log.read_text(errors="replace")[-2500:]))
    return report

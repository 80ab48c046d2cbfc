"""Every combination of the table's axes: preview, the node's step and the manual's page must agree.

The page is read as a user would read it, and nothing of the table's own matching is used to find its rows.
"""

import functools
import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest

from gpu_fabric import hardware, pci
from gpu_fabric.agent.step import NodeFacts
from gpu_fabric.agent.steps.support import CheckSupport
from gpu_fabric.lab.hardware import Device, Machine, SimulatedHost
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import PoolSpec, SpecError
from gpu_fabric.spec.fabric import MODES, DriverSource
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.support import table
from gpu_fabric.spec.support.setup import setup_of
from tests.spec.declarations import DRA, OWN_DRA

pytestmark = pytest.mark.slow


def choices(model, field):
    return get_args(model.model_fields[field].annotation)


SYSTEMS = [
    None,
    *({"os": os} for os in choices(NodeImageSettings, "os")),
    {"os": "al2023", "variant": "nvidia"},
    {"os": "bottlerocket", "variant": "aws-k8s-1.34-nvidia", "version": "1.66.0"},
    {"os": "bottlerocket", "variant": "aws-k8s-1.28-nvidia", "version": "1.15.0"},
    {"os": "talos", "version": "1.10"},
]
PUBLISHING = [{"devicePlugin": {"enabled": True}}, DRA, OWN_DRA, {"devicePlugin": {"enabled": False}}]
DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
POLICIES = [
    None,
    *(
        {"mode": m, "driver": DRIVER if s == "container" else {"source": s}}
        for m in MODES
        for s in get_args(DriverSource)
    ),
]
BOARDS = [None, "10de:ffff", "10de:2345", *{gpu.board: i for i, gpu in reversed(hardware.GPUS.items())}.values()]
# The keys beyond the axes that some row turns on. Each is added to every combination that has its section.
FURTHER = [
    {"fabricManager": {"failureModes": {"nvswitch": "disable-switch"}}},
    {"fabricManager": {"driver": {"image": "own"}}},
    {"fabricManager": {"driver": {"version": "525.60.13", "os": "rhel9.6"}}},
    {"fabricManager": {"driver": DRIVER | {"repoConfigMap": "mirror"}}},
    {"dra": {"version": "v0.4.1", "driverRoot": "/opt"}},
    {"devicePlugin": {"passDeviceSpecs": True}},
    {"containerGpus": 2},
    {"nodeImage": {"cpu": "grace"}},
    {"nodeImage": {"os": "ubuntu", "packages": ["psmisc"], "vfioIds": ["10de:22ba"]}, "dra": {"version": "v0.4.1"}},
    {"nodeImage": {"os": "bottlerocket", "version": "1.15.0"}},
]
FURTHER_BOARDS = [None, "10de:20bd", "10de:2901"]


@dataclass(eq=False)
class PageRow:
    section: str
    name: str
    when: list  # of (word, what follows it)
    verdict: str
    pattern: re.Pattern
    preview: str
    in_cluster: str


def condition(word, rest):
    return word, rest if word in ("with", "without", "before") else frozenset(re.findall("`(.*?)`", rest))


def rows_for(setup):
    return _rows_for(tuple(setup.axes.items()), setup.traits, setup.image and setup.image.version)


@functools.cache
def _rows_for(axes, traits, version):
    axes, has = dict(axes), {trait.value for trait in traits}

    def holds(word, rest):
        if word == "before":
            return version and numbers(version) < numbers(rest)
        return rest & axes[word] if word in axes else (rest in has) == (word == "with")

    return [row for row in page() if all(itertools.starmap(holds, row.when))]


def numbers(version):
    return (*map(int, version.split(".")), 0)[:3]


@functools.cache
def page():
    rows, section = [], ""
    for line in (Path(__file__).parents[2] / "docs/reference/support-table.md").read_text().splitlines():
        section = line[3:] if line.startswith("## ") else section
        if found := re.fullmatch(r'\| <a id="(.*)"></a>(.*) \|', line):
            when, verdict, why, preview, in_cluster, read_in = found[2].split(" | ")
            assert re.match(r".+ \(.+\): `.+`", read_in), f"{found[1]} names no file and version"
            key, text = re.fullmatch(r"(?:`([\w.]+)` )?(.*)", why).groups()
            parts = re.split("those keys|the first that does|their oldest branch|an ID|this GPU", text)
            pattern = re.compile(f"{re.escape(key or '')}( = .*)?: {'.+'.join(map(re.escape, parts))}$")
            conditions = [condition(*each.split(" ", 1)) for each in when.split("; ")]
            rows.append(PageRow(section, found[1], conditions, verdict, pattern, preview, in_cluster))
    return rows


def agree(rows, messages, declaration):
    """Each row has one of the messages, and each message that is a row's at all is one of theirs."""
    assert all(any(row.pattern.search(each) for each in messages) for row in rows), declaration
    for message in messages:
        assert any(row.pattern.search(message) for row in rows) or not of_a_row(message), (message, declaration)


@functools.cache
def of_a_row(message):
    return any(row.pattern.search(message) for row in page() if row.verdict != "works")


class Nodes:
    """For each GPU a host that has all that any row needs, and one that has none of it."""

    def __init__(self, folder):
        self.facts = functools.cache(self._build)
        self._folder = folder

    def _build(self, pci_id, prepared, release):
        root = self._folder / str(self.facts.cache_info().currsize)
        machine = Machine("one", (Device("0000:01:00.0", pci_id, "030200", 1),))
        host = SimulatedHost.create(root, machine, nvidia_driver=prepared, vfio_ids=[] if prepared else [pci_id])
        host.path("etc/os-release").write_text(release)
        inventory = pci.scan(host)
        facts = NodeFacts(host, inventory, pci.select(inventory, pci.Selection()))
        if not prepared:
            assert facts.usable or hardware.GPUS[pci_id].vfio_variant
            for name in ("usr/bin/fuser", "dev/iommu"):
                host.path(name).unlink()
            shutil.rmtree(host.path("sys/module"))
            host.path(f"lib/modules/{host.kernel_release()}/modules.dep").write_text("kernel/ahci.ko:")
            host.path("sys/fs/selinux").mkdir(parents=True)
            host.path("sys/fs/selinux/enforce").write_text("1")
        return facts

    def say(self, pool, system, pci_id, *, prepared):
        publishing = SimpleNamespace(kubelet_refuses_get=lambda: not prepared, claimed=lambda: 0)
        step = CheckSupport(publishing, lambda: "v1.34.2" if prepared else "v1.33.0")
        result = step.apply(resolve(pool), self.facts(pci_id, prepared, os_release(system)))
        assert (result.goes_on, result.ruled_out, result.outcome.done) == (True, {}, True)
        return result.outcome.warnings


def os_release(system):
    if system is None:
        return "ID=debian"
    name = {"al2023": "amzn", "openshift": "rhcos"}.get(system["os"], system["os"])
    version = "2023" if name == "amzn" else system.get("version", "")
    return f"ID={name}\nVERSION_ID={version}\nVARIANT_ID={system.get('variant', '')}"


def combinations(boards):
    workloads = choices(PoolSpec, "workload")
    for system, workload, publishing, policy, pci_id in itertools.product(
        SYSTEMS, workloads, PUBLISHING, POLICIES, boards
    ):
        keys = {"nodeImage": system, "workload": workload, "fabricManager": policy}
        yield {"name": "p", "nodeSelector": {"a": "b"}, "devices": {"ids": pci_id and [pci_id]}} | publishing | keys


def declarations():
    yield from combinations(BOARDS)
    for base, further in itertools.product(combinations(FURTHER_BOARDS), FURTHER):
        system, policy = base["nodeImage"], base["fabricManager"]
        other_os = "nodeImage" in further and further["nodeImage"].get("os") not in (None, system and system["os"])
        other_source = "driver" in further.get("fabricManager", {}) and policy and "source" in policy["driver"]
        if "containerGpus" in further:
            yield base | further
        elif all(base.get(key) for key in further) and not other_os and not other_source:
            yield base | {key: base[key] | value for key, value in further.items()}


def check_preview(declaration, pool, rows, setup):
    refusing = [row for row in rows if row.preview == "refuses"]
    assert refusing == [row for row in rows if row.verdict == "cannot work"]
    try:
        PoolSpec.parse(declaration)
        errors = []
    except SpecError as error:
        errors = list(map(str, error.problems))
    agree(refusing, errors, declaration)
    if not errors:
        met = {f"warns without {trait.value}" for trait in setup.traits}
        warning = [row for row in rows if row.preview.startswith("warns") and row.preview not in met]
        agree(warning, list(map(str, pool.warnings())), declaration)


def check_node(nodes, declaration, told):
    """`told` is the declared pool, or the same with its system and GPUs left for the node to find. Gives its rows."""
    system, (pci_id,) = declaration["nodeImage"], declaration["devices"]["ids"]
    before = rows_for(setup_of(told))
    setup = setup_of(told, system and NodeImageSettings.parse(system), [pci_id])
    checked = [row for row in rows_for(setup) if "` " in row.in_cluster]
    shown = [row for row in checked if "preview" in row.in_cluster]
    repeated = [row for row in shown if row.verdict != "cannot work" and row in before]
    for prepared in (True, False):
        expected = [row for row in (shown if prepared else checked) if row not in repeated]
        agree(expected, nodes.say(told, system, pci_id, prepared=prepared), (declaration, told, prepared))
    return checked


def test_preview_the_nodes_and_the_page_agree_and_no_combination_falls_between_rows(tmp_path):
    assert [row.name for row in page()] == [row.name for rows in table.SECTIONS.values() for row in rows]
    nodes, reached, count = Nodes(tmp_path), set(), 0
    for declaration in declarations():
        pool = PoolSpec.parse(declaration, provisional=True)
        setup = setup_of(pool)
        rows = rows_for(setup)
        assert {row.section for row in rows} == set(table.SECTIONS), declaration
        check_preview(declaration, pool, rows, setup)
        if pool.devices.ids:
            check_node(nodes, declaration, pool)
            if declaration["nodeImage"] in SYSTEMS:
                bare = PoolSpec.parse(declaration | {"nodeImage": None, "devices": None}, provisional=True)
                rows = [*rows, *check_node(nodes, declaration, bare)]
        reached |= {row.name for row in rows}
        count += 1
    assert reached == {row.name for row in page()}
    print(f"{len(reached)} rows, {count} combinations")

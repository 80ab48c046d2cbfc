"""The links, commands and snippets of every page. Slower tests also follow the README, the tutorial and others."""

import ast
import importlib
import json
import pkgutil
import re
import shlex
import subprocess
import sys

import click
import pytest
import yaml

from gpu_fabric.cli.commands import root
from gpu_fabric.manifests.monitoring.dashboard import gpu_hours
from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.model import fold
from tests.e2e.readme import ROOT, blocks
from tools.keys import MODEL_BY_COMPONENT

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for pattern in ("*.md", "docs/**/*.md", "examples/*/*.md")
    for path in sorted(ROOT.glob(pattern))
}
WRITTEN = {name: text for name, text in PAGES.items() if "*Generated from" not in text[:200]}
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)


def spans(text):
    return re.findall("`([^`\n]+)`", FENCED.sub("", text))


def broken_links(page, text):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("`[^`\n]*`", "", FENCED.sub("", text))):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if target.is_file() else []
        anchors = {"", *(re.sub(r"[^-\w ]", "", each.lower()).replace(" ", "-") for each in headings)}
        if not target.exists() or anchor not in anchors:
            yield f"{name}#{anchor}"
    folders = "benchmarks|components|docs|examples|gpu_fabric|stacks|tests|tools"
    paths = [each for each in spans(text) if re.fullmatch(rf"({folders})/\S*", each)]
    if page in WRITTEN:  # the support table names other projects' files
        yield from (path for path in paths if not (ROOT / path).exists())


def wrong_words(text):
    """The subcommands, flags and make targets that do not exist."""
    lines = [*spans(text), *"".join(blocks("(?:sh|console)", text)).splitlines()]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text() + (ROOT / "image.mk").read_text(), re.MULTILINE)
    for line in lines:
        yield from (target for target in re.findall(r"^make ([\w-]+)", line) if target not in targets)
        for arguments in re.findall(r"(?:^|\$\(|\$ |-- )gpu-fabric ((?!is ).*?)(?:\)\"|$)", line):
            command, words = root, shlex.split(arguments, comments=True)
            while words and isinstance(command, click.Group):
                if not (command := command.get_command(click.Context(command), name := words.pop(0))):
                    yield name
            flags = {flag for each in getattr(command, "params", ()) for flag in each.opts}
            yield from (word for word in words if word.startswith("-") and word not in flags)


def unknown_names(source):
    """What a snippet imports from us, or passes to a component, and we do not have."""
    models = {component.__name__: model for component, model in MODEL_BY_COMPONENT.items()}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and "gpu_fabric" in node.module:
            module = importlib.import_module(node.module)
            inside = {each.name for each in pkgutil.iter_modules(getattr(module, "__path__", []))}
            yield from (each.name for each in node.names if not hasattr(module, each.name) and each.name not in inside)
        elif isinstance(node, ast.Call) and (model := models.get(getattr(node.func, "id", None))):
            yield from (each.arg for each in node.keywords if fold(each.arg) not in map(fold, model.model_fields))


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    assert list(broken_links(page, PAGES[page])) == []


@pytest.mark.parametrize("page", WRITTEN)
def test_commands_and_snippets_are_valid(page):
    text = WRITTEN[page]
    assert list(wrong_words(text)) == []
    assert [name for source in blocks("python", text) for name in unknown_names(source)] == []
    subprocess.run(["bash", "-n"], input="".join(blocks("sh", text)), text=True, check=True)
    for data in map(yaml.safe_load, blocks("yaml", text)):
        if data.keys() & {"pools", "monitoring"}:
            ClusterSpec.parse(data | {"image": "image"})


def test_those_checks_find_what_is_wrong():
    text = (
        "[a](index.md#nothing) [b](gone.md) `examples/gone` `gpu-fabric lab upp` `gpu-fabric status --jsn` `make tea`"
    )
    assert list(broken_links("docs/tutorial.md", text)) == ["index.md#nothing", "gone.md#", "examples/gone"]
    assert list(wrong_words(text)) == ["upp", "--jsn", "tea"]
    assert list(unknown_names("from pulumi_gpu_fabric import Gone\nGpuQuota('a', gpu=1)")) == ["Gone", "gpu"]


def test_the_manual_gives_the_dashboards_query_for_gpu_hours():
    assert blocks("promql", PAGES["docs/how-to/monitor.md"]) == [gpu_hours("30d") + "\n"]


def test_the_manual_stays_short_and_says_once_what_has_not_run():
    assert sum(len(text.split()) for text in WRITTEN.values()) <= 16_000
    assert len([name for name, text in PAGES.items() if "on GPU hardware" in text]) <= 3


@pytest.mark.slow
def test_the_site_builds_with_a_search_index(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    assert "Glossary" in [
        each["title"] for each in json.loads((tmp_path / "search/search_index.json").read_text())["docs"]
    ]

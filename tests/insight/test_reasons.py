"""Every reason that the code can emit has a row in the manual."""

import ast
import functools
import re
from pathlib import Path
from typing import get_args

from gpu_fabric.api.gpu_pool import PoolStatus
from gpu_fabric.pci import Reason

ROOT = Path(__file__).parents[2]
WORD = r"(?:[A-Z][a-z0-9]*)+"
REASON_PARAMETERS = ("reason", "success")
# Reasons that are put together at run time.
FILLINGS = {"who": ("Agent", "Publisher"), "phase": get_args(PoolStatus.model_fields["phase"].annotation)}
NEVER_ANNOUNCED = {"PoolProgressing"}


def reason_positions(trees):
    """For each function and record class that takes a reason, where it takes it."""
    positions = {}
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.ClassDef):
            initializer = next((each for each in node.body if getattr(each, "name", "") == "__init__"), None)
            fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
            names = [each.arg for each in initializer.args.args] if initializer else fields
        elif isinstance(node, ast.FunctionDef):
            names = [each.arg for each in node.args.args]
        else:
            continue
        names = [name for name in names if name not in ("self", "cls")]
        positions.setdefault(node.name, set()).update(names.index(each) for each in REASON_PARAMETERS if each in names)
    return positions


def texts(node):
    if isinstance(node, ast.Constant):
        return [str(node.value)]
    if isinstance(node, ast.IfExp):
        return texts(node.body) + texts(node.orelse)
    if isinstance(node, ast.JoinedStr) and re.fullmatch(r"f'[\w{}]+'", ast.unparse(node)):
        (variable,) = (ast.unparse(part.value) for part in node.values if isinstance(part, ast.FormattedValue))
        return [ast.unparse(node)[2:-1].format(**{variable: value}) for value in FILLINGS[variable]]
    return []


def reasons_in(trees):
    """Arguments that are reasons, and notes that start with one, such as "NoNodes: ..."."""
    positions, found = reason_positions(trees), set()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Call):
            places = positions.get(getattr(node.func, "id", None) or getattr(node.func, "attr", None), ())
            given = [node.args[place] for place in places if place < len(node.args)]
            given += [keyword.value for keyword in node.keywords if keyword.arg in REASON_PARAMETERS]
            found.update(text for each in given for text in texts(each) if re.fullmatch(WORD, text))
        elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) in REASON_PARAMETERS:
            found.update(texts(node.value))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.update(re.findall(r"^((?:[A-Z][a-z]+){2,}|Overlap|Incomplete): ", node.value))
    return found


@functools.cache
def emitted():
    packages = ("agent", "controller", "fabric", "insight", "kube", "pci", "publish")
    paths = [
        ROOT / "gpu_fabric/outcome.py",
        *(p for name in packages for p in (ROOT / "gpu_fabric" / name).glob("*.py")),
    ]
    found = reasons_in([ast.parse(path.read_text()) for path in paths]) | set(map(str, Reason))
    return found - NEVER_ANNOUNCED


def listed(page):
    """In the first column of a table, or in the text of a section named Reasons."""
    text = page.read_text()
    section = text.partition("\n## Reasons\n")[2].partition("\n## ")[0]
    places = re.findall(r"^\|([^|]*)\|", text, re.MULTILINE) + re.findall(r"^[^|].*", section, re.MULTILINE)
    return {word for place in places for word in re.findall(f"`({WORD})`", place)}


def test_the_scan_finds_each_way_of_writing_a_reason():
    source = """
class Result:
    state: str
    reason: str
def wait(self, pods, reason): ...
Result("failed", "ByPosition"), replace(old, reason="ByKeyword"), self.wait("NotThis", "One" if x else "Other")
Result("failed", f"{who}Late"), notes.append(f"InNote: {why}")
"""
    expected = {"ByPosition", "ByKeyword", "One", "Other", "AgentLate", "PublisherLate", "InNote"}
    assert reasons_in([ast.parse(source)]) == expected


def test_every_reason_is_on_the_troubleshooting_page_or_on_one_that_it_links_to():
    page = ROOT / "docs/troubleshooting.md"
    linked = {page.with_name(name) for name in re.findall(r"\]\(([-\w]+\.md)", page.read_text())}
    assert sorted(emitted() - {reason for each in (page, *linked) for reason in listed(each)}) == []


def test_the_troubleshooting_page_lists_no_reason_that_has_gone():
    assert sorted(listed(ROOT / "docs/troubleshooting.md") - emitted()) == []

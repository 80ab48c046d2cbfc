"""Raw objects are read only in the views, and publishers are told apart only by their traits."""

import ast
import re
from pathlib import Path

import pytest

import gpu_fabric
from gpu_fabric.plan.publishers import PUBLISHERS

PACKAGE = Path(gpu_fabric.__file__).parent
COMPONENTS = PACKAGE.parent / "components/pulumi_gpu_fabric"
MAY_NAME_PUBLISHERS = ("plan", "spec", "lab", "compat")
# A binder and a cost of change can be "none" too, so that counts only beside the word publisher.
NAMES = PUBLISHERS.keys() - {"none"}


def is_text(node):
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def literal_lookups(source):
    """The lines that read a mapping by a literal key."""

    def looks_up(node):
        match node:
            case ast.Subscript(ctx=ast.Load(), slice=key):
                return is_text(key) and ast.unparse(node.value) != "Literal"
            case ast.Call(func=ast.Attribute(attr="get" | "pop"), args=[key, *_]):
                return is_text(key)
            case ast.Call(func=ast.Name(id="at" | "list_at"), args=path):
                return any(map(is_text, path))
        return False

    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if looks_up(node)})


def branches_on_publishers(source):
    """The lines that compare with a publisher's name, match one, or keep a table or a set of them."""

    def named(nodes):
        return {each.value for node in nodes for each in getattr(node, "elts", [node]) if is_text(each)}

    def branches(node):
        match node:
            case ast.Compare(left=left, comparators=others):
                found = named([left, *others])
                return found & NAMES or (
                    "none" in found and re.search(r"publisher(\.name|\(.*\))?$", ast.unparse(left))
                )
            case ast.MatchValue(value=value):
                return named([value]) & NAMES
            case ast.Dict(keys=items) | ast.Set(elts=items) | ast.Tuple(elts=items) | ast.List(elts=items):
                return len(named(items) & PUBLISHERS.keys()) > 1  # one alone may be a pool's key, or a role
        return False

    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if branches(node)})


@pytest.mark.parametrize("line", ['obj["spec"]', 'obj.get("spec", {})', 'obj.pop("spec")', 'at(obj, "spec")'])
def test_each_kind_of_lookup_is_found(line):
    assert literal_lookups(f'patch["spec"] = Literal["a"], labels.get(KEY)\n{line}') == [2]


@pytest.mark.parametrize(
    "line",
    [
        'name == "dra"',
        'name in ("host-dra", other)',
        'group.publisher.name != "none"',
        'match name:\n case "dra": pass',
        'OURS = ("device-plugin", "none")',
    ],
)
def test_each_kind_of_branch_is_found(line):
    assert branches_on_publishers(f'binder == "none", ("dra", "version")\n{line}') == [2 + line.count("\n")]


def test_the_controller_and_insight_read_no_object_by_literal_keys():
    paths = [path for package in ("controller", "insight") for path in (PACKAGE / package).rglob("*.py")]
    assert len(paths) > 20
    assert [f"{path}:{line}" for path in paths for line in literal_lookups(path.read_text())] == []


def test_no_other_module_branches_on_a_publishers_name():
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] not in MAY_NAME_PUBLISHERS]
    sources = {path: path.read_text() for path in (*paths, *COMPONENTS.glob("*.py"))}
    suspects = {path: text for path, text in sources.items() if any(f'"{name}"' in text for name in PUBLISHERS)}
    assert [f"{path}:{line}" for path, text in suspects.items() for line in branches_on_publishers(text)] == []


def test_insight_uses_none_of_the_controllers_internals():
    source = "\n".join(path.read_text() for path in (PACKAGE / "insight").glob("*.py"))
    used = set(re.findall(r"gpu_fabric\.controller(?:\.| import )(\w+)", source))
    assert used == {"evaluation", "resolved", "snapshot", "sources"}

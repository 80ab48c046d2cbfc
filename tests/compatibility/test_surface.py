"""A program written against the first release still runs. test_upgrade.py checks the part that needs a cluster."""

import re

import pytest

from gpu_fabric import pci
from tests.compatibility import python_names, release, surface

RELEASED = surface.load(surface.OFFLINE.read_text())


def test_nothing_that_was_released_has_gone_or_changed():
    now = surface.load(release.run_python(release.ROOT, "-m", "tests.compatibility.offline"))
    if broken := surface.breaks(RELEASED, now):
        pytest.fail("\n".join([*broken, surface.ADVICE]), pytrace=False)


def test_a_break_in_the_code_is_found(monkeypatch):
    monkeypatch.delattr(pci.Binder, "lend")
    monkeypatch.setattr(pci, "is_vfio", lambda name: False)
    monkeypatch.setattr(pci, "__all__", [name for name in pci.__all__ if name != "Move"])
    released = {
        key: members for key, members in RELEASED.items() if re.match(r"python gpu_fabric\.pci($|\.[A-Z])", key)
    }
    assert surface.breaks(released, python_names.collect(["gpu_fabric.pci"])) == [
        "python gpu_fabric.pci: Move is gone",
        "python gpu_fabric.pci: is_vfio was `(driver)` and is `(name)`",
        "python gpu_fabric.pci.Binder: lend(selection) is gone",
        "python gpu_fabric.pci.Move is gone",
    ]


def breaks(released, now):
    return surface.breaks(*(surface.load(f"subject\n    {members};\n") for members in (released, now)))


COMPATIBLE = [
    ("f(a)", "f(a, b=1, *, c=2); g(d)"),
    ("f(a, *, b)", "f(a=1, b=2)"),
    ("key string max=8 min=2 of=a|b required", "key string max=9 of=a|b|c; other string"),
    ("nodes gauge {pool}", "nodes gauge {node} {pool}"),
]
BREAKING = [
    ("f(a)", "g(a)"),
    ("f(a)", "f"),
    ("f", "f()"),
    ("f(a)", "f(a, b)"),
    ("f(a)", "f(a, *, b)"),
    ("f(a)", "f(*, a)"),
    ("f(a)", "f(a, /)"),
    ("f(a, b)", "f(b, a)"),
    ("f(a=1)", "f(a)"),
    ("f(a=1)", "f(a=2)"),
    ("f(**keys)", "f()"),
    ("unpacks to=a|b", "unpacks to=a|b|c"),
    ("--all flag", "--all value"),
    ("--root value default=/", "--root value default=/host"),
    ("key string", "key string required"),
    ("key string", "key string; other string required"),
    ("key string", "key string max=9"),
    ("key string max=8", "key string max=7"),
    ("key integer min=0", "key integer min=1"),
    ("key string of=a|b", "key string of=a|c"),
    ("key string pattern=512f56", "key string pattern=e3b0c4"),
    ("nodes gauge {pool}", "nodes gauge {name}"),
]


def test_only_compatible_changes_pass():
    assert [change for change in COMPATIBLE if breaks(*change)] == []
    assert [change for change in BREAKING if not breaks(*change)] == []


@pytest.mark.parametrize("path", [surface.OFFLINE, surface.LIVE], ids=["offline", "live"])
def test_every_line_of_a_snapshot_is_read(path):
    assert surface.dump(surface.load(path.read_text())) == path.read_text()

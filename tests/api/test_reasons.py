"""The catalogue has every reason that the code gives, and no other."""

import re
from pathlib import Path

import gpu_fabric
from gpu_fabric import pci
from gpu_fabric.api.reasons import Reason

PACKAGE = Path(gpu_fabric.__file__).parent
SOURCE = "\n".join(path.read_text() for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "lab"))


def test_every_reason_is_given_somewhere():
    used = {*re.findall(r"\bReason\.([A-Z_]+)\b", SOURCE), *pci.Reason.__members__}
    assert sorted(Reason.__members__.keys() - used) == []


def test_no_outcome_or_error_spells_a_reason_out():
    assert re.findall(r'Outcome\(\s*"\w+",\s*"\w+"|FabricError\([^()]*,\s*"[A-Z]\w+"', SOURCE) == []


def test_the_binders_own_reasons_agree_with_it():
    for reason in pci.Reason:
        assert Reason[reason.name] == reason
        assert (Reason[reason.name].state == "waiting") == pci.Notice(None, reason, "").waiting


def test_whatever_holds_something_up_has_a_fix():
    assert [reason for reason in Reason if reason.state in ("failed", "waiting") and not reason.fix] == []

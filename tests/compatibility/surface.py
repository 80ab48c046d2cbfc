"""The public surface as text, and what counts as a compatible change of it.

A surface maps each subject to its members, and each member's name to a signature or to words that describe it.
"""

import ast
import re
from pathlib import Path

OFFLINE = Path(__file__).with_name("surface.txt")
LIVE = Path(__file__).with_name("surface-live.txt")
ADVICE = (
    "Programs written against the first release rely on these. Keep them, as a thin facade if the code has moved. "
    "Edit the snapshot only where the release gave a wrong result."
)

_WIDTH = 120
_SAME = " = "


def dump(surface):
    """A subject that repeats an earlier one only names it."""
    lines, first = [], {}
    for subject, members in surface.items():
        facts = tuple(f"{name}{'' if about[:1] in '(' else ' '}{about};" for name, about in members.items())
        if len(facts) > 3 and first.setdefault(facts, subject) != subject:
            lines.append(f"{subject}{_SAME}{first[facts]}")
            continue
        lines.append(subject)
        for index, fact in enumerate(facts):
            if index == 0 or len(lines[-1]) + len(fact) >= _WIDTH:
                lines.append("   ")
            lines[-1] += f" {fact}"
    return "\n".join(lines) + "\n"


def load(text):
    surface = {}
    for heading, body in re.findall(r"^([^#\s].*)\n((?: .*\n)*)", text, re.MULTILINE):
        subject, _, same = heading.partition(_SAME)
        surface[subject] = surface[same] if same else dict(re.findall(r"\s+([^\s(;]*) ?(.*?);(?=\s)", body))
    return surface


def breaks(released, now):
    """One line for each way in which `now` would break a program that was written against `released`."""
    found = []
    for subject, members in released.items():
        if subject not in now:
            found.append(f"{subject} is gone")
            continue
        for name, old in members.items():
            new = now[subject].get(name)
            if new is None:
                found.append(f"{subject}: {name}{old if old[:1] == '(' else ''} is gone")
            elif not (_takes_every_call if old[:1] == "(" else _allows_as_much)(old, new):
                found.append(f"{subject}: {name} was `{old}` and is `{new}`")
        added = [name for name, new in now[subject].items() if name not in members and "required" in new.split()]
        found += [f"{subject}: {name} is new and required" for name in added]
    return found


def _takes_every_call(old, new):
    if new[:1] != "(":
        return False
    (old_order, old_defaults), (new_order, new_defaults) = _parameters(old), _parameters(new)
    return (
        new_order[: len(old_order)] == old_order
        and all(
            name in new_defaults and default in (None, new_defaults[name]) for name, default in old_defaults.items()
        )
        and all(default is not None for name, default in new_defaults.items() if name not in old_defaults)
    )


def _parameters(signature):
    """The positional names in order, and every parameter's default, which is None for a required one."""
    parsed = ast.parse(f"def function{signature}: ...").body[0].args
    order = [each.arg for each in (*parsed.posonlyargs, *parsed.args)]
    values = [None] * (len(order) - len(parsed.defaults)) + parsed.defaults + parsed.kw_defaults
    names = order + [each.arg for each in parsed.kwonlyargs]
    defaults = {name: value and ast.unparse(value) for name, value in zip(names, values, strict=True)}
    by_position_only = {each.arg for each in parsed.posonlyargs}
    defaults = {f"{name}/" if name in by_position_only else name: value for name, value in defaults.items()}
    return order, defaults | {stars: "" for stars, given in (("*", parsed.vararg), ("**", parsed.kwarg)) if given}


# By digest, a released pattern and the one that takes all it took. Nothing can work that out, so each is listed.
_WIDER_PATTERNS = {"50a1c1": "c701a3"}  # resourceName: 63 characters after the slash, up from 54


def _allows_as_much(old, new):
    """A limit may be eased or lifted, and none added. Every other word must stay."""
    before, after = (dict(word.partition("=")[::2] for word in about.split()) for about in (old, new))
    eased = {
        "required": lambda _was, _now: True,
        "max": lambda was, now: float(now) >= float(was),
        "min": lambda was, now: float(now) <= float(was),
        "of": lambda was, now: set(was.split("|")) <= set(now.split("|")),
        "pattern": lambda was, now: now in (was, _WIDER_PATTERNS.get(was)),
    }
    kept = all(after.get(word) == value for word, value in before.items() if word not in eased)
    limits = all(word in before and eased[word](before[word], now) for word, now in after.items() if word in eased)
    return kept and limits and new[:1] != "("


def add_json(surface, subject, value, depth=9):
    """Take in the keys of a document. A key that is only ever null has no type."""
    if isinstance(value, list):
        for item in value:
            add_json(surface, f"{subject}[]", item, depth)
    elif isinstance(value, dict) and depth:
        members = surface.setdefault(subject, {})
        for key, item in value.items():
            members[key] = members.get(key) or ("" if item is None else type(item).__name__)
            add_json(surface, f"{subject}.{key}", item, depth - 1)

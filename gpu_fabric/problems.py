"""How a mistake in a declaration is reported: its path, the value given and the fix."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

KeyPath = tuple[str | int, ...]

_LONGEST_QUOTED_VALUE = 80
_MOST_LISTED = 50


@dataclass(frozen=True)
class Problem:
    """One mistake or warning. `message` gives the cause and the fix; `given` is None where no value was given."""

    path: KeyPath
    message: str
    given: object = None
    name: str = ""
    """By which a warning can be accepted. Without one, its key serves."""

    def under(self, *prefix: str | int) -> "Problem":
        return replace(self, path=(*prefix, *self.path))

    def without_value(self) -> "Problem":
        return replace(self, given=None)

    def __str__(self) -> str:
        where = format_path(self.path)
        if self.given is not None:
            where += f" = {_quote(self.given)}"
        return f"{where}: {self.message}" if where else self.message


class SpecError(Exception):
    """Every mistake found in a declaration."""

    def __init__(self, problems: Iterable[Problem], source: str = "") -> None:
        self.problems = tuple(problems)
        self.source = source
        count = len(self.problems)
        heading = f"{count} mistake{'' if count == 1 else 's'}" + (f" in {source}" if source else "")
        lines = [f"  - {problem}" for problem in self.problems[:_MOST_LISTED]]
        if count > _MOST_LISTED:
            lines.append(f"  and {count - _MOST_LISTED} more")
        super().__init__("\n".join([f"{heading}:", *lines]))


def format_path(path: KeyPath) -> str:
    text = ""
    for part in path:
        if isinstance(part, str) and part.isidentifier():
            text += f".{part}" if text else part
        else:
            text += f"[{_quote(part)}]"
    return text


def _quote(value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        text = f"<{type(value).__name__}>"
    return text if len(text) <= _LONGEST_QUOTED_VALUE else f"{text[: _LONGEST_QUOTED_VALUE - 1]}…"

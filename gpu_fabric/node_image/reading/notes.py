"""Where readers write down what they find, and the limit on how much they unpack."""

import base64
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from gpu_fabric.formats.plain_data import scalar_text
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Fact, Form, Statement

MOST_UNPACKED_BYTES = 1024 * 1024
MOST_STATEMENTS = 2000

_LONGEST_KEPT = 200  # of a name or a quotation, which may stand in many statements
_GZIP = 16 + zlib.MAX_WBITS


@dataclass
class _Shared:
    statements: list[Statement] = field(default_factory=list)
    room: int = MOST_UNPACKED_BYTES


@dataclass(frozen=True)
class Notes:
    """The statements of one user data, with the place and form that the next ones get."""

    path: KeyPath = ()
    form: Form = Form.FILE
    _shared: _Shared = field(default_factory=_Shared)

    @property
    def statements(self) -> list[Statement]:
        return self._shared.statements

    def at(self, *path: str | int, form: Form | None = None) -> "Notes":
        """The same notes, further in. What stands inside something uncertain is uncertain too."""
        path = tuple(part[:_LONGEST_KEPT] if isinstance(part, str) else part for part in path)
        return replace(self, path=(*self.path, *path), form=form if form and self.form is not Form.MAYBE else self.form)

    def add(self, fact: Fact, given: object = None) -> None:
        if len(self.statements) == MOST_STATEMENTS:
            too_many = facts.Unread(f"follows {MOST_STATEMENTS} other boot settings")
            self.statements.append(Statement(too_many, self.path, None, self.form))
        if len(self.statements) < MOST_STATEMENTS or self.form is Form.KEY:
            given = given[:_LONGEST_KEPT] if isinstance(given, str) else given
            self.statements.append(Statement(fact, self.path, given, self.form))

    def options(self, module: str, texts: Iterable[str]) -> None:
        self.arguments(f"{module[:_LONGEST_KEPT]}.{text}" for text in " ".join(texts).split())

    def arguments(self, texts: Iterable[object], *, before_ours: bool = False) -> None:
        """Kernel arguments. Those that only a shell can spell out are left."""
        for text in " ".join(map(scalar_text, texts)).split():
            for fact in facts.of_argument(text, before_ours=before_ours) if "$" not in text else ():
                self.add(fact, text)

    def unread(self, why: str) -> None:
        self.add(facts.Unread(why))

    def spend(self, size: int) -> bool:
        """Whether that much more may be unpacked. Says so once if not."""
        had_room = self._shared.room >= 0
        self._shared.room -= size
        if had_room and self._shared.room < 0:
            self.unread(f"unpacks to over {MOST_UNPACKED_BYTES // 1024} KiB with what precedes it")
        return self._shared.room >= 0

    def decode(self, raw: bytes, encodings: Iterable[str]) -> bytes | None:
        """`raw` with each of "base64" and "gzip" undone in turn, or None, with a note of why."""
        for encoding in encodings:
            try:
                if encoding == "base64":
                    raw = base64.b64decode(raw)
                else:
                    raw = zlib.decompressobj(_GZIP).decompress(raw, max(self._shared.room, 0) + 1)
                    if not self.spend(len(raw)):
                        return None
            except (ValueError, zlib.error):
                self.unread(f"is not valid {encoding}")
                return None
        return raw

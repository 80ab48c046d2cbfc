"""The deadlines of what the controller waits for."""

import hashlib
from collections.abc import Container

from gpu_fabric.api.gpu_pool import DIGEST_LENGTH


def digest(*words: str) -> str:
    return hashlib.sha256("\n".join(words).encode()).hexdigest()[:DIGEST_LENGTH]


def pool_subject(pool: str) -> str:
    """The subject of a pool's own waits. Other subjects are nodes, and no node has such a name."""
    return f"pool/{pool}"


class Deadlines:
    """A timer for each wait, which starts when it is first asked about. A new leader starts them all again.

    `overdue` has, by subject, the digests of this pass's waits that have run out. Those in `known_overdue` have run
    out from the start.
    """

    def __init__(self, seconds: float, known_overdue: frozenset[str] = frozenset()) -> None:
        self.seconds = seconds
        self.overdue: dict[str, list[str]] = {}
        self._known_overdue = known_overdue
        self._since: dict[tuple[str, ...], float] = {}
        self._asked: set[tuple[str, ...]] = set()

    def passed(self, now: float, subject: str, *awaited: str, seconds: float | None = None) -> bool:
        """`now` is monotonic. `seconds` is for a wait with a limit of its own."""
        key = (subject, *awaited)
        self._asked.add(key)
        late = now - self._since.setdefault(key, now) > (seconds or self.seconds)
        if late and (wait := digest(*key)) not in self.overdue.setdefault(subject, []):
            self.overdue[subject].append(wait)
        return late or (bool(self._known_overdue) and digest(*key) in self._known_overdue)

    def end_pass(self, left_out: Container[str] = ()) -> None:
        """Forget the waits that this pass did not ask about, unless it has `left_out` their subject."""
        self._since = {key: since for key, since in self._since.items() if key in self._asked or key[0] in left_out}
        self._asked, self.overdue = set(), {}

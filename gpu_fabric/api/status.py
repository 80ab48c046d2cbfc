"""What the statuses of all four kinds share. Everything is bounded, since an agent is not trusted."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from gpu_fabric.spec.base.model import Model

LONGEST_MESSAGE = 2000

Word = Annotated[str, Field(max_length=128)]
Message = Annotated[str, Field(max_length=LONGEST_MESSAGE)]


class Condition(Model):
    """One aspect of an object's state. Waiting is `Unknown`."""

    type: Word
    """The aspect."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: Word
    """Why, in one CamelCase word."""
    message: Message = ""
    """The cause and the fix."""
    last_transition_time: Word
    """When `status` last changed."""
    observed_generation: int
    """The generation that this describes."""


def clip(message: str, length: int = LONGEST_MESSAGE) -> str:
    return message if len(message) <= length else f"{message[: length - 1]}…"


def condition(
    before: Iterable[Mapping[str, Any]], kind: str, status: str, reason: str, message: str, generation: int, now: str
) -> dict[str, Any]:
    """A condition as data, keeping its transition time from `before` if its status is the same."""
    since = next((c["lastTransitionTime"] for c in before if (c["type"], c["status"]) == (kind, status)), now)
    return {
        "type": kind,
        "status": status,
        "reason": reason,
        "message": clip(message),
        "lastTransitionTime": since,
        "observedGeneration": generation,
    }

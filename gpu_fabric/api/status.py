"""What the statuses of all four kinds share. Everything is bounded, since an agent is not trusted."""

from typing import Annotated, Literal, NamedTuple, NewType, get_args

from pydantic import Field

from gpu_fabric.api.reasons import Reason
from gpu_fabric.spec.base.model import Model

LONGEST_MESSAGE = 2000

Word = Annotated[str, Field(max_length=128)]
Message = Annotated[str, Field(max_length=LONGEST_MESSAGE)]

ConditionStatus = Literal["True", "False", "Unknown"]

# How a node, a pool or a workload stands.
State = Literal["ready", "progressing", "waiting", "failed"]
STATES: tuple[State, ...] = get_args(State)

# A reason as an agent wrote it. That agent may be of another release, so the catalogue need not have it.
ReportedReason = NewType("ReportedReason", str)


class Note(NamedTuple):
    """An error or a warning of a pool."""

    reason: Reason
    message: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class NodeStatus(NamedTuple):
    """How the controller finds a node, from its agent's report and from everything else that it watches."""

    state: State
    reason: Reason | ReportedReason
    message: str = ""


class Condition(Model):
    """One aspect of an object's state. Waiting is `Unknown`."""

    type: Word
    """The aspect."""
    status: ConditionStatus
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

"""What one step of a node's convergence came to."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

__all__ = ["Outcome"]


@dataclass(frozen=True)
class Outcome:
    """`reason` is CamelCase and stable. `message` names the cause and the fix, and holds nothing that ticks.

    - done: the next step may run.
    - working: under way, and expected to end by itself. `pulumi up` waits.
    - blocked: waits for someone else, such as a VM's owner. `pulumi up` warns and carries on.
    - failed: needs mending. `pulumi up` fails.
    """

    state: Literal["done", "working", "blocked", "failed"]
    reason: str
    message: str = ""
    warnings: tuple[str, ...] = ()

    @property
    def done(self) -> bool:
        return self.state == "done"


class Fault(NamedTuple):
    """Why one GPU cannot go to a VM. `reason` and `message` are as in an `Outcome`."""

    reason: str
    message: str

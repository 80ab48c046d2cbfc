"""How the lab speaks: progress and errors go to standard error."""

from rich.console import Console

console = Console(stderr=True, highlight=False, soft_wrap=True)


class LabError(Exception):
    """The lab cannot go on. The message gives the cause and the fix."""


def say(message: str) -> None:
    console.print(message, markup=False)

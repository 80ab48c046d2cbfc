"""Keeping an unexpected error to the node, pool or object that caused it."""

from collections.abc import Callable
from typing import TypeVar

from gpu_fabric.api.reasons import Reason
from gpu_fabric.api.status import Note
from gpu_fabric.kube.api import ApiError

_T = TypeVar("_T")


class Faults:
    """The unexpected errors of one pass, by subject."""

    def __init__(self) -> None:
        self.caught: dict[str, Exception] = {}

    def attempt(self, subject: str, work: Callable[..., _T], *arguments: object) -> _T | Note:
        """The result of `work`, or a note that says how it failed. An `ApiError` puts the whole pass off instead."""
        try:
            return work(*arguments)
        except ApiError:
            raise
        except Exception as error:
            self.caught[subject] = error
            # Without its text, which may quote a secret image.
            message = f"{type(error).__name__} while reconciling {subject}; the controller's log has the details"
            return Note(Reason.INTERNAL_ERROR, message)

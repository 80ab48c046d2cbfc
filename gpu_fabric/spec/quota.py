"""A tenant's share of the pools."""

import difflib
from collections.abc import Collection, Iterator
from typing import Annotated

from pydantic import AfterValidator, Field

from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.marks import PLAIN, UNREAD_TEXT_OUTPUT, OnChange
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.values import GpuCount, Namespace, PoolName, WholeNumber
from gpu_fabric.text import listing

_Sizes = Annotated[tuple[GpuCount, ...], Field(max_length=16), AfterValidator(lambda sizes: tuple(sorted(set(sizes))))]


class QuotaSpec(Model):
    """How many GPUs of which pools one namespace may have."""

    namespace: Annotated[Namespace, OnChange.NONE, UNREAD_TEXT_OUTPUT]
    """The tenant's namespace, which must exist."""
    gpus: Annotated[dict[PoolName, Annotated[WholeNumber, Field(ge=0, le=1_000_000)]], OnChange.NONE, PLAIN] = Field(
        max_length=32
    )
    """By pool name, how many GPUs its pods and claims may ask for in all. Every other pool is closed to it."""
    sizes: Annotated[_Sizes | None, OnChange.NONE, PLAIN] = None
    """How many GPUs one VM, pod or claim may have. Unset means any number."""

    def problems(self) -> Iterator[Problem]:
        if self.sizes == ():
            yield Problem(("sizes",), "is empty; list at least one, or leave it out to allow any size", [])

    def unknown_pools(self, known: Collection[str]) -> Iterator[Problem]:
        for name in self.gpus:
            if name not in known:
                yield Problem(("gpus", name), f"is no pool; {pool_choices(name, known)}")


def pool_choices(given: str, known: Collection[str]) -> str:
    """The fix for a pool's name that is none of the `known` ones."""
    close = "".join(f"did you mean {name}? " for name in difflib.get_close_matches(given[:64], known, n=1))
    there = f"pools are {listing(sorted(known), 32)}"
    return (f"{close}The {there}" if close else f"the {there}") if known else "none is declared"

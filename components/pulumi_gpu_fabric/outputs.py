"""The types of the components' outputs, and the way to one pool among them."""

from collections.abc import Mapping
from typing import Any, NoReturn, NotRequired, TypedDict, TypeVar

import pulumi

from gpu_fabric.spec.quota import pool_choices

__all__ = ["PoolDetails", "PoolStatus", "UnknownPoolError", "pool_named"]

_T = TypeVar("_T")


class PoolResources(TypedDict, total=False):
    """The extended resources of a pool. Each is left out where the pool does not offer it."""

    gpus: str
    """GPUs, in any number."""
    partitions: dict[str, str]
    """Partitions, by their number of GPUs."""
    counter: str
    """Asked for beside a flexible partition, in the same number."""
    nvswitches: str
    """NVSwitches, or on a B200 the ConnectX-7 functions that manage them."""
    audio: str
    """The cards' audio functions."""
    containerGpus: str
    """The GPUs that a VM pool keeps for ordinary pods."""


class PoolKubeVirt(TypedDict):
    """What KubeVirt's configuration must hold for a pool."""

    featureGates: list[str]
    """Feature gates."""
    pciHostDevices: list[dict[str, Any]]
    """Entries of `permittedHostDevices`."""


class PoolDetails(TypedDict):
    """A pool as its tenants need it: what `GpuVirtualMachine` takes as its `pool`."""

    formatVersion: int
    """The version of this format."""
    name: str
    """The pool's name."""
    workload: str
    """What uses the GPUs."""
    publisher: str
    """What offers them."""
    fabricMode: str
    """Fabric Manager's mode."""
    architecture: str
    """The nodes' CPU architecture."""
    nodeSelector: dict[str, str]
    """The labels of the pool's nodes."""
    tolerations: list[dict[str, str]]
    """The taints that the pool's workloads put up with."""
    resources: PoolResources
    """The extended resources, with a device plugin."""
    kubevirt: PoolKubeVirt
    """What KubeVirt's configuration must hold."""
    deviceClass: NotRequired[str]
    """The DeviceClass, with DRA."""
    hgx: NotRequired[bool]
    """Whether the pool selects an HGX board's GPUs by their ID."""
    grace: NotRequired[bool]
    """Whether KubeVirt treats its GPUs as Grace's, and so needs every VM pinned."""
    wholeBoard: NotRequired[bool]
    """Whether the pool admits only whole boards."""
    boardSwitches: NotRequired[list[int]]
    """With `wholeBoard`, how many NVSwitches such a board can have."""
    nodeImage: NotRequired[dict[str, Any]]
    """The node settings, if the pool has `nodeImage`."""


class PoolStatus(TypedDict):
    """A pool's state when the update ended. With `wait: accepted` it has only a phase."""

    phase: str
    """The state in one word."""
    nodes: NotRequired[dict[str, int]]
    """The nodes by state, and their `total`."""
    gpus: NotRequired[int]
    """The GPUs of the ready nodes."""


class UnknownPoolError(pulumi.RunError, KeyError):
    """A name that no pool has. Pulumi shows it without a traceback."""

    def __str__(self) -> str:
        return str(self.args[0])  # a KeyError would quote it


class ByPool(dict[str, _T]):
    """Values by pool name. A wrong name gives those that there are."""

    def __missing__(self, name: object) -> NoReturn:
        raise UnknownPoolError(f"there is no pool {name}; {pool_choices(str(name), self.keys())}")


def pool_named(pools: pulumi.Input[Mapping[str, Any] | None], name: str) -> pulumi.Output[PoolDetails]:
    """One pool out of a cluster's `pools`, such as those of a stack reference."""
    return pulumi.Output.from_input(pools).apply(lambda known: ByPool(known or {})[name])

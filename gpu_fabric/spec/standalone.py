"""The arguments of the components that can be declared on their own."""

from typing import Annotated

from gpu_fabric.spec.base.marks import (
    PLACEHOLDER,
    MaybeOutput,
    OnChange,
)
from gpu_fabric.spec.base.values import PoolName
from gpu_fabric.spec.cluster import DeploymentOptions
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.publishing import DraSettings


class StandalonePool(DeploymentOptions, PoolSpec):
    """A set of nodes, and what is done with their GPUs. The cluster must have a GpuPassthroughCluster."""


class _OfPool(DeploymentOptions):
    pool: Annotated[PoolName, OnChange.RELEASE, MaybeOutput(PLACEHOLDER)]
    """The name of a pool that exists and does not declare this inline."""


class StandalonePolicy(_OfPool, FabricManagerSettings):
    """How Fabric Manager is set up on the nodes of an existing pool."""


class StandaloneDraDriver(_OfPool, DraSettings):
    """A DRA driver on the nodes of an existing pool."""

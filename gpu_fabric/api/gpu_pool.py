"""The specs and the status of the three kinds that declare a pool."""

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from gpu_fabric.api.status import Condition, Message, Word
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.values import PoolName
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool_keys import PoolSettings
from gpu_fabric.spec.publishing import DraSettings

SETTLED = "Settled"
MOST_LISTED = 20
MOST_RECORDED = 10_000  # twice the nodes that Kubernetes supports, as a node can have two deadlines
DIGEST_LENGTH = 12

PoolPhase = Literal["Ready", "Progressing", "Waiting", "Degraded", "Failed", "Deleting"]

_Digest = Annotated[str, Field(max_length=DIGEST_LENGTH)]
_IMMUTABLE = {"x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "cannot change; make a new object"}]}


class Expectation(Model):
    """Another object that was declared together with this one."""

    kind: Literal["DaemonSet", "FabricManagerPolicy", "DraDriver"]
    """Its kind."""
    name: Annotated[str, Field(max_length=253)]
    """Its name."""
    revision: Word
    """The gpu-fabric.io/revision annotation that it, or its pod template, must have."""


class _Expecting(Model):
    expects: tuple[Expectation, ...] = Field(default=(), max_length=8)
    """No node is changed until these have arrived, so that an update of several objects acts as one."""


class _OfPool(_Expecting):
    pool: PoolName = Field(json_schema_extra=dict[str, Any](_IMMUTABLE))
    """The GpuPool that this applies to."""


class GpuPoolSpec(_Expecting, PoolSettings):
    """A set of nodes, and what is done with their GPUs."""


class FabricManagerPolicySpec(_OfPool, FabricManagerSettings):
    """How Fabric Manager is set up on a pool's nodes."""


class DraDriverSpec(_OfPool, DraSettings):
    """NVIDIA's DRA driver on a pool's nodes."""


class NodeCounts(Model):
    """The pool's nodes, by state."""

    total: int
    """All of them."""
    ready: int
    """Read back as declared."""
    progressing: int
    """Under way."""
    waiting: int
    """Held up by a VM, a pause or another publisher, or unreachable."""
    failed: int
    """In need of mending."""


class Refusal(Model):
    """A write that the API server turned down."""

    kind: Word
    """The object's kind."""
    name: Annotated[str, Field(max_length=253)]
    """Its name."""
    answer: Message
    """What the API server said."""


class ControllerState(Model):
    """What only the running controller knows, for `gpu-fabric status`. Nothing else should rely on the digests."""

    deadline_seconds: int = 0
    """How long a pod or an object is waited for."""
    overdue: tuple[_Digest, ...] = Field(default=(), max_length=MOST_RECORDED)
    """A digest of each wait that has lasted longer: of the node or pool, and of what it waits for."""
    refusals: tuple[Refusal, ...] = Field(default=(), max_length=2 * MOST_LISTED)
    """The first refused writes to the pool's nodes, and to other objects."""
    refused_nodes: tuple[_Digest, ...] = Field(default=(), max_length=MOST_RECORDED)
    """A digest of the name of each further node with a refused write."""


class PoolStatus(Model):
    """The state of a pool. Its FabricManagerPolicy and DraDriver repeat it."""

    observed_generation: int
    """The generation that this status describes."""
    progress: Message
    """`Settled` once nothing more will happen by itself, whether that ended well or badly."""
    phase: PoolPhase
    """The state in one word. `Degraded` has failed nodes, but no more than `maxFailed`."""
    nodes: NodeCounts
    """The pool's nodes, by state."""
    gpus: int
    """The GPUs of the ready nodes."""
    publisher: Word | None = None
    """Who offers the GPUs to Kubernetes."""
    errors: tuple[Message, ...] = Field(default=(), max_length=MOST_LISTED + 1)
    """Why the pool has failed."""
    warnings: tuple[Message, ...] = Field(default=(), max_length=MOST_LISTED + 1)
    """What deserves a look but fails no update."""
    conditions: tuple[Condition, ...] = Field(default=(), max_length=4)
    """The Ready condition."""
    record: ControllerState | None = None
    """Passed deadlines and refused writes, while there are any."""
    declaration: Annotated[
        dict[str, Any] | None, WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
    ] = None
    """The whole pool, assembled from its objects."""

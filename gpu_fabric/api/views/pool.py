"""The objects that declare a pool: its GpuPool, and the FabricManagerPolicy and DraDriver that add to it."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpu_fabric.api.gpu_pool import ControllerState, Expectation, PoolStatus, Refusal
from gpu_fabric.api.views.base import ConditionView, Data, Labels, View, condition_of, list_at, metadata_of
from gpu_fabric.spec import names
from gpu_fabric.spec.pool_keys import PoolSettings

# They decide which nodes change and when, so a node need not hear of them.
PACING_KEYS = frozenset({"maxUnavailable", "maxFailed", "paused"})
# The key of a whole pool that each kind of attachment supplies.
ATTACHMENT_KEYS = {"FabricManagerPolicy": "fabricManager", "DraDriver": "dra"}


class WrittenStatus(NamedTuple):
    """The status that the controller last wrote."""

    data: Data
    phase: str | None
    observed_generation: int | None
    errors: tuple[str, ...]
    warnings: tuple[str, ...]
    ready: ConditionView
    controller_state: ControllerState


@dataclass(frozen=True, slots=True, kw_only=True)
class DeclarationView(View):
    """A GpuPool, FabricManagerPolicy or DraDriver."""

    pool_name: str
    settings: Data  # its keys of the pool, unparsed
    expects: tuple[Expectation, ...]
    status: WrittenStatus
    _source: Data = field(compare=False, repr=False)

    @classmethod
    def of(cls, obj: Data) -> Self:
        return cls(**_declaration(obj))

    @property
    def inline(self) -> bool:
        """Whether it was declared inside its pool."""
        return names.INLINE_ANNOTATION in self.annotations

    @property
    def revision(self) -> str:
        return self.annotations.get(names.REVISION_ANNOTATION, "")

    def with_status(self, status: PoolStatus) -> Data:
        return self._source | {"status": status.to_data()}


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuPoolView(DeclarationView):
    """A GpuPool. These keys count even while the rest of the pool is invalid."""

    node_selector: Labels
    max_unavailable: int
    max_failed: int
    paused: bool

    @classmethod
    def of(cls, obj: Data) -> Self:
        spec = obj["spec"]
        pacing = PoolSettings.model_construct(**{key: spec[key] for key in PACING_KEYS if key in spec})
        return cls(
            **_declaration(obj),
            node_selector=spec["nodeSelector"],
            max_unavailable=pacing.max_unavailable,
            max_failed=pacing.max_failed,
            paused=pacing.paused,
        )


def _declaration(obj: Data) -> Data:
    spec = obj["spec"]
    return metadata_of(obj) | {
        "pool_name": spec.get("pool") or obj["metadata"]["name"],
        "settings": {key: value for key, value in spec.items() if key not in ("expects", "pool")},
        "expects": tuple(Expectation.model_construct(**each) for each in list_at(spec, "expects")),
        "status": _status(obj),
        "_source": obj,
    }


def _status(obj: Data) -> WrittenStatus:
    status = obj.get("status") or {}
    record = status.get("record") or {}
    return WrittenStatus(
        data=status,
        phase=status.get("phase"),
        observed_generation=status.get("observedGeneration"),
        errors=tuple(list_at(status, "errors")),
        warnings=tuple(list_at(status, "warnings")),
        ready=condition_of(obj, "Ready"),
        controller_state=ControllerState.model_construct(
            deadline_seconds=record.get("deadlineSeconds", 0),
            overdue=tuple(list_at(record, "overdue")),
            refusals=tuple(Refusal.model_construct(**each) for each in list_at(record, "refusals")),
            refused_nodes=tuple(list_at(record, "refusedNodes")),
        ),
    )

"""A GpuNode, and its agent's report."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from gpu_fabric.api.gpu_node import GpuState, Intent, Phase
from gpu_fabric.api.status import ReportedReason
from gpu_fabric.api.views.base import ConditionView, Data, View, conditions_of, list_at, metadata_of, without_status
from gpu_fabric.spec import names


@dataclass(frozen=True, slots=True)
class DeviceView:
    """One PCI function of a card or NVSwitch."""

    address: str
    id: str
    kind: str
    driver: str | None
    iommu_group: int | None
    numa_node: int | None
    selected: bool
    holder: str | None
    # An agent of the first release reports none of these.
    state: GpuState | None = None
    reason: ReportedReason | None = None
    message: str | None = None
    since: str | None = None
    uuid: str | None = None
    serial: str | None = None


class PartitionView(NamedTuple):
    id: int
    addresses: tuple[str, ...]
    active: bool


class ShareView(NamedTuple):
    gpus: tuple[str, ...]
    offered: bool


class AgentReport(NamedTuple):
    """A GpuNode's status. `phase` is None until the agent has reported."""

    phase: Phase | None = None
    reason: ReportedReason = ReportedReason("")
    message: str = ""
    observed_generation: int | None = None
    boot_id: str = ""
    agent_revision: str = ""
    gpus: int = 0
    offered: Mapping[str, int] = {}
    workloads: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    share: ShareView | None = None  # the containers'
    # Left empty by `GpuNodeView.brief`.
    conditions: tuple[ConditionView, ...] = ()
    devices: tuple[DeviceView, ...] = ()
    partitions: tuple[PartitionView, ...] = ()


NO_REPORT = AgentReport()


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuNodeView(View):
    intent: Intent
    pool_name: str
    pool: Data  # as stored, which another release may have written
    cordons: Mapping[str, str]  # the administrator's words, by address
    retired: Mapping[str, str]
    report: AgentReport
    _source: Data = field(compare=False, repr=False)

    @classmethod
    def of(cls, obj: Data, *, details: bool = True) -> Self:
        spec = obj["spec"]
        return cls(
            **metadata_of(obj),
            intent=spec["intent"],
            pool_name=spec["pool"]["name"],
            pool=spec["pool"],
            cordons=_notes(spec, "cordons"),
            retired=_notes(spec, "retired"),
            report=_report(obj, details),
            _source=without_status(obj),
        )

    @classmethod
    def brief(cls, obj: Data) -> Self:
        """Without conditions, devices and partitions. They are most of a status, and the controller reads none."""
        return cls.of(obj, details=False)

    @property
    def asked_since(self) -> int:
        """The first generation with this pool and intent. Later ones differ only in cordoned and retired GPUs."""
        first, _, last = self.annotations.get(names.GENERATIONS_ANNOTATION, "").partition("-")
        return int(first) if last == str(self.generation) and first.isdecimal() else self.generation

    def replacement(self, changes: Data, annotations: Mapping[str, str]) -> Data:
        """The whole object with `changes` to its spec, where an empty value drops its key.

        It needs no status, which only the status subresource changes.
        """
        metadata = self._source["metadata"] | {"annotations": annotations}
        spec = {key: value for key, value in (self._source["spec"] | changes).items() if value}
        return self._source | {"metadata": metadata, "spec": spec}


def _notes(spec: Data, key: str) -> dict[str, str]:
    return {each["address"]: each.get("reason", "") for each in list_at(spec, key)}


def _report(obj: Data, details: bool) -> AgentReport:
    status = obj.get("status")
    if not status:
        return NO_REPORT
    share = status.get("containers")
    report = AgentReport(
        phase=status.get("phase"),
        reason=ReportedReason(status.get("reason", "")),
        message=status.get("message", ""),
        observed_generation=status.get("observedGeneration"),
        boot_id=status.get("bootId", ""),
        agent_revision=status.get("agentRevision", ""),
        gpus=status.get("gpus", 0),
        offered=status.get("offered") or {},
        workloads=tuple(list_at(status, "workloads")),
        warnings=tuple(list_at(status, "warnings")),
        share=ShareView(tuple(list_at(share, "gpus")), bool(share.get("offered"))) if share else None,
    )
    if not details:
        return report
    return report._replace(
        conditions=conditions_of(obj),
        devices=tuple(map(_device, list_at(status, "devices"))),
        partitions=tuple(
            PartitionView(each["id"], tuple(list_at(each, "addresses")), each.get("active", False))
            for each in list_at(status, "fabric", "partitions")
        ),
    )


def _device(data: Data) -> DeviceView:
    return DeviceView(
        address=data["address"],
        id=data["id"],
        kind=data["kind"],
        driver=data.get("driver"),
        iommu_group=data.get("iommuGroup"),
        numa_node=data.get("numaNode"),
        selected=data.get("selected", False),
        holder=data.get("holder"),
        state=data.get("state"),
        reason=data.get("reason"),
        message=data.get("message"),
        since=data.get("since"),
        uuid=data.get("uuid"),
        serial=data.get("serial"),
    )

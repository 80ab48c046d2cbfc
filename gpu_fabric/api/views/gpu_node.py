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


class Holding(NamedTuple):
    """The GPUs that one holder has on a node, and since when."""

    holder: str
    gpus: int
    since: str


class AgentReport(NamedTuple):
    """A GpuNode's status. `phase` is None until the agent has reported."""

    phase: Phase | None = None
    reason: ReportedReason = ReportedReason("")
    message: str = ""
    observed_generation: int | None = None
    boot_id: str = ""
    agent_revision: str = ""
    gpus: int = 0
    known_gpus: int = 0  # with those that have left the bus
    driver_version: str | None = None
    offered: Mapping[str, int] = {}
    workloads: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    share: ShareView | None = None  # the containers'
    free: Mapping[int, int] | None = None  # by size; None unless a publisher of ours counts it
    free_gpus: frozenset[str] = frozenset()  # those for VMs, where there is no `free`
    holdings: tuple[Holding, ...] = ()
    # Left empty by `GpuNodeView.brief`, but for the partitions of a report without `free`.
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
        """Without the conditions and devices, which are most of a status. The controller reads neither."""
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
    share, free = status.get("containers"), status.get("free")
    gpus = [each for each in list_at(status, "devices") if each["kind"] == "gpu" and each.get("selected")]
    report = AgentReport(
        phase=status.get("phase"),
        reason=ReportedReason(status.get("reason", "")),
        message=status.get("message", ""),
        observed_generation=status.get("observedGeneration"),
        boot_id=status.get("bootId", ""),
        agent_revision=status.get("agentRevision", ""),
        gpus=status.get("gpus", 0),
        known_gpus=len(gpus) or status.get("gpus", 0),
        driver_version=status.get("fabric", {}).get("driverVersion"),
        offered=status.get("offered") or {},
        workloads=tuple(list_at(status, "workloads")),
        warnings=tuple(list_at(status, "warnings")),
        share=ShareView(tuple(list_at(share, "gpus")), bool(share.get("offered"))) if share else None,
        free=None if free is None else {int(size): count for size, count in free.items() if size.isdecimal()},
        free_gpus=_free_gpus(gpus) - set(list_at(share, "gpus")) if free is None else frozenset(),
        holdings=_holdings(gpus),
        partitions=tuple(map(_partition, list_at(status, "fabric", "partitions"))) if details or free is None else (),
    )
    if not details:
        return report
    return report._replace(conditions=conditions_of(obj), devices=tuple(map(_device, list_at(status, "devices"))))


def _free_gpus(gpus: list[Data]) -> frozenset[str]:
    return frozenset(each["address"] for each in gpus if each.get("state", "free") == "free" and not each.get("holder"))


def _holdings(gpus: list[Data]) -> tuple[Holding, ...]:
    times: dict[str, list[str]] = {}
    for each in gpus:
        if holder := each.get("holder"):
            times.setdefault(holder, []).append(each.get("since") or "")
    return tuple(Holding(holder, len(since), min(since)) for holder, since in times.items())


def _partition(data: Data) -> PartitionView:
    return PartitionView(data["id"], tuple(list_at(data, "addresses")), data.get("active", False))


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

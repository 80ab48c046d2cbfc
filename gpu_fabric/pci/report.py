"""What a run of the binder did, and what it would not do."""

from enum import StrEnum
from typing import NamedTuple

__all__ = ["Move", "Notice", "Reason", "Report"]


class Reason(StrEnum):
    # Refusals that end when something else does.
    IN_USE = "InUse"
    FABRIC_MANAGER_ACTIVE = "FabricManagerActive"
    ANOTHER_RUN = "AnotherRun"
    # Refusals before the first write.
    NO_MATCH = "NoMatch"
    NO_SUCH_DEVICE = "NoSuchDevice"
    NOT_A_GPU = "NotAGpu"
    NO_IOMMU = "NoIommu"
    FOREIGN_DEVICE = "ForeignDevice"
    SPLIT_GROUP = "SplitGroup"
    VFS_ENABLED = "VfsEnabled"
    BOOT_DISPLAY = "BootDisplay"
    FRAMEBUFFER = "Framebuffer"
    MEMORY_CLAIMED = "MemoryClaimed"
    BAR_UNASSIGNED = "BarUnassigned"
    RESERVED_REGION = "ReservedRegion"
    GROUP_NOT_VIABLE = "GroupNotViable"
    NO_INTERRUPT_REMAPPING = "NoInterruptRemapping"
    NOT_USABLE = "NotUsable"
    KERNEL_MODESET = "KernelModeset"
    DRIVER_MISSING = "DriverMissing"
    HOST_UNUSABLE = "HostUnusable"
    JOURNAL_UNREADABLE = "JournalUnreadable"
    JOURNAL_UNWRITABLE = "JournalUnwritable"
    # Failures on the way.
    MOVE_FAILED = "MoveFailed"
    UNDO_FAILED = "UndoFailed"
    STUCK = "Stuck"
    # Warnings.
    AUDIO_ON_VFIO = "AudioOnVfio"
    BEGAN_ON_VFIO = "BeganOnVfio"
    HOST_DRIVER_MISSING = "HostDriverMissing"
    JOURNAL_LOST = "JournalLost"
    NO_VARIANT_DRIVER = "NoVariantDriver"
    PERSISTENCE_OFF = "PersistenceOff"
    RECOVERED = "Recovered"
    SHARED_GROUP = "SharedGroup"
    # A GPU's health.
    GPU_MISSING = "GpuMissing"
    GPU_UNREACHABLE = "GpuUnreachable"
    FATAL_PCIE_ERROR = "FatalPcieError"
    LINK_NARROWED = "LinkNarrowed"
    # Only from `diagnose`.
    GPU_CORDONED = "GpuCordoned"
    NOT_IN_FABRIC = "NotInFabric"
    ACTIVATION_FAILED = "ActivationFailed"
    RECORD_CORRUPT = "RecordCorrupt"
    NO_KVM = "NoKvm"
    NOT_ROOT = "NotRoot"


_WAITING = {Reason.IN_USE, Reason.FABRIC_MANAGER_ACTIVE, Reason.ANOTHER_RUN}


class Move(NamedTuple):
    address: str
    from_driver: str | None
    to_driver: str | None

    def to_json(self) -> dict[str, str | None]:
        return {"address": self.address, "from": self.from_driver, "to": self.to_driver}


class Notice(NamedTuple):
    """A refusal or a warning. `address` is None when it is about the whole host."""

    address: str | None
    reason: Reason
    message: str

    @property
    def waiting(self) -> bool:
        """Whether this only means "in use, try again later"."""
        return self.reason in _WAITING

    def to_json(self) -> dict[str, str | None]:
        return {"address": self.address, "reason": self.reason.value, "message": self.message}


class Report(NamedTuple):
    moves: tuple[Move, ...] = ()
    refusals: tuple[Notice, ...] = ()
    warnings: tuple[Notice, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.refusals

    @property
    def waits(self) -> tuple[Notice, ...]:
        """The refusals that only mean "in use"."""
        return tuple(refusal for refusal in self.refusals if refusal.waiting)

    @property
    def failures(self) -> tuple[Notice, ...]:
        """The refusals that waiting will not cure."""
        return tuple(refusal for refusal in self.refusals if not refusal.waiting)

    def to_json(self) -> dict[str, list[dict[str, str | None]]]:
        return {
            "moves": [move.to_json() for move in self.moves],
            "refusals": [refusal.to_json() for refusal in self.refusals],
            "warnings": [warning.to_json() for warning in self.warnings],
        }

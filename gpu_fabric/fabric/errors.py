"""The errors of this package."""

from gpu_fabric.api.reasons import Reason

# GENERIC_ERROR, NVLINK_ERROR, RESOURCE_BAD, and from PARTITION_MISWIRED_TRUNKS to PARTITION_ROUTE_PROGRAMMING_ERROR.
_HARDWARE_CODES = (-2, -10, -11, -25, -26, -27, -28, -29)


class FabricError(Exception):
    """A failure of NVIDIA's driver, of Fabric Manager or of their files. The message gives the cause and the fix.

    `reason` is CamelCase and stable. `transient` means that the same call may succeed later with nothing changed.
    `code` is libnvfm's, if it gave one.
    """

    def __init__(
        self,
        message: str,
        reason: str = Reason.FABRIC_MANAGER_ERROR.value,
        *,
        transient: bool = False,
        code: int | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.transient = transient
        self.code = code

    @property
    def is_hardware_fault(self) -> bool:
        """Whether an activation failed for its GPUs, links or switches, and not for how or when it was asked."""
        return self.code in _HARDWARE_CODES


class StartError(FabricError):
    """The host's Fabric Manager did not start. Trying again at once would only fill its log."""

"""The errors of this package."""


class FabricError(Exception):
    """`reason` is CamelCase and stable, and the message gives the cause and the fix.

    `transient` means that the same call may succeed later with nothing mended. `code` is libnvfm's, if it gave one.
    """

    def __init__(
        self, message: str, reason: str = "FabricManagerError", *, transient: bool = False, code: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.transient = transient
        self.code = code


class StartError(FabricError):
    """The host's Fabric Manager did not start. Trying again at once would only fill its log."""

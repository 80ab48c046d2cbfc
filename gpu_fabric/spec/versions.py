"""What each release of NVIDIA's publishers can do."""

import re
from dataclasses import dataclass

VERSION_PATTERN = r"[vV]?([0-9]{1,4})[.]([0-9]{1,4})[.][0-9]{1,4}(-[-.0-9A-Za-z]+)?"
DEFAULT_DRA_VERSION = "v0.5.0"
DEFAULT_PLUGIN_VERSION = "v0.20.0"
PLUGIN_REPOSITORY = "nvcr.io/nvidia/k8s-device-plugin"

PASSTHROUGH_GATE = "PassthroughSupport"
METADATA_GATE = "DeviceMetadata"
PARTITION_GATE = "FabricManagerPartitioning"
# The driver refuses to start with both gates of a pair.
EXCLUSIVE_GATES = (
    ("DynamicMIG", PASSTHROUGH_GATE),
    ("NVMLDeviceHealthCheck", PASSTHROUGH_GATE),
    ("DynamicMIG", "NVMLDeviceHealthCheck"),
)

_CALENDAR_MAJOR = 25  # v25.x came before v0.4.0


@dataclass(frozen=True)
class DraRelease:
    """A minor release of the DRA driver."""

    minor: tuple[int, int]
    repository: str
    gates: frozenset[str]
    unbinds_audio: bool
    """Whether a claim takes a display card's audio function off its driver, and gives it none."""


_GATES_0_4 = frozenset({PASSTHROUGH_GATE, METADATA_GATE, "DynamicMIG", "NVMLDeviceHealthCheck", "TimeSlicingSettings"})
_DRA_RELEASES = (
    DraRelease((0, 4), "registry.k8s.io/dra-driver-nvidia/dra-driver-nvidia-gpu", _GATES_0_4, unbinds_audio=False),
    DraRelease(
        (0, 5),
        "nvcr.io/nvidia/dra-driver-nvidia-gpu",
        _GATES_0_4 | {PARTITION_GATE, "ConsumableShares", "DRAListTypeAttributes"},
        unbinds_audio=True,
    ),
)
OLDEST_DRA_RELEASE = _DRA_RELEASES[0]


def minor_of(version: str) -> tuple[int, int]:
    major, minor = version.lstrip("vV").split(".")[:2]
    return int(major), int(minor)


def dra_release(version: str) -> DraRelease | None:
    """The newest known release that is no newer than `version`. None where `version` is too old."""
    minor = minor_of(version)
    if minor[0] == _CALENDAR_MAJOR:
        return None
    return next((release for release in reversed(_DRA_RELEASES) if release.minor <= minor), None)


def version_in_tag(image: str | None) -> str | None:
    """The version that an image's tag names, if it names one."""
    tag = (image or "").partition("@")[0].rpartition("/")[2].partition(":")[2]
    return tag if tag.startswith("v") and re.fullmatch(VERSION_PATTERN, tag) else None

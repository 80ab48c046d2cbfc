"""The publishers, which offer a pool's GPUs to Kubernetes: their names, their keys and the choice among them."""

import difflib
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from gpu_fabric.problems import Problem
from gpu_fabric.spec import versions
from gpu_fabric.spec.base.marks import (
    OUTPUT,
    PLACEHOLDER,
    PLAIN,
    RESOLVED,
    UNREAD_TEXT_OUTPUT,
    MaybeOutput,
    OnChange,
)
from gpu_fabric.spec.base.model import CelRule, Model, fold
from gpu_fabric.spec.base.values import DNS_NAME_PATTERN, PATH_PATTERN, Image, ObjectName, Text

Publisher = Literal[
    "device-plugin", "gpu-fabric-dra", "nvidia-device-plugin", "dra", "host-device-plugin", "host-dra", "none"
]
OWN_PUBLISHERS: tuple[Publisher, ...] = ("device-plugin", "gpu-fabric-dra")
# These move each GPU to vfio themselves, when a VM starts. For the others the agent does.
BINDING_PUBLISHERS: tuple[Publisher, ...] = ("dra",)

PARTITION_SIZES = (1, 2, 4, 8)
BOARD_GPUS = 8
LAYOUTS = tuple(
    layout
    for length in range(1, BOARD_GPUS + 1)
    for layout in combinations_with_replacement(PARTITION_SIZES[::-1], length)
    if sum(layout) <= BOARD_GPUS
)

LONGEST_RESOURCE_NAME = 63  # after the domain
_LONGEST_DOMAIN = 253 - len("requests.")  # a quota names the resource with this prefix
_RESERVED_NAME = "is reserved by Kubernetes; use a domain of your own, such as example.com/h100"
_LONG_DOMAIN = f"has a domain of more than {_LONGEST_DOMAIN} characters; shorten it"
_WRITE_A_LAYOUT = "write flexible, or a list of partition sizes such as [4, 2, 1, 1]"
_OLD_DRA = (
    "is older than v0.4.0, the first release that is supported (v25.x came before it); "
    f"write {versions.DEFAULT_DRA_VERSION}"
)
_FOLLOWS_FROM_POOL = "follows from the pool's workload and fabricManager.mode; remove it"
_NO_MPS = "would let every node's driver create Deployments in gpu-fabric's namespace; remove it"
_REFUSED_GATES = {
    versions.PASSTHROUGH_GATE: _FOLLOWS_FROM_POOL,
    versions.METADATA_GATE: _FOLLOWS_FROM_POOL,
    versions.PARTITION_GATE: _FOLLOWS_FROM_POOL,
    "MPSSupport": _NO_MPS,
}


def _checked_resource_name(name: str) -> str:
    if "kubernetes.io/" in name or name.startswith("requests."):
        raise ValueError(_RESERVED_NAME)
    if name.index("/") > _LONGEST_DOMAIN:
        raise ValueError(_LONG_DOMAIN)
    return name


def _partition_size(value: object) -> int:
    for size in PARTITION_SIZES:
        if not isinstance(value, bool) and (value.strip() == str(size) if isinstance(value, str) else value == size):
            return size
    raise ValueError("holds something other than a partition size; the sizes are 1, 2, 4 and 8")


def _checked_partitions(value: object) -> object:
    if isinstance(value, str) and fold(value) == "flexible":
        return "flexible"
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(f"is not a layout; {_WRITE_A_LAYOUT}")
    if len(value) > BOARD_GPUS:
        raise ValueError(f"has {len(value)} partitions, and a board has {BOARD_GPUS} GPUs; list fewer")
    layout = tuple(sorted(map(_partition_size, value), reverse=True))
    if sum(layout) > BOARD_GPUS:
        raise ValueError(f"adds up to {sum(layout)} GPUs, and a board has {BOARD_GPUS}; list fewer or smaller sizes")
    return layout


ResourceName = Annotated[
    str,
    Text(
        rf"{DNS_NAME_PATTERN}/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,{LONGEST_RESOURCE_NAME - 2}}}[A-Za-z0-9])?",
        317,
        f"is not a resource name; write it like example.com/h100, "
        f"with at most {LONGEST_RESOURCE_NAME} characters after /",
    ),
    AfterValidator(_checked_resource_name),
]
_Partitions = Annotated[
    Literal["flexible"] | tuple[int, ...],
    BeforeValidator(_checked_partitions),
    # A structural schema has no way to say "text or list".
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True, "enum": ["flexible", *map(list, LAYOUTS)]}),
]
_Version = Annotated[
    str,
    Text(
        versions.VERSION_PATTERN,
        64,
        "is not a version; write all three numbers, like v0.5.0",
        lambda text: f"v{text.lstrip('vV')}",
    ),
]
_HostPath = Annotated[
    str,
    Text(
        f"/|{PATH_PATTERN}",
        256,
        "is not an absolute path of letters, digits and -_. only; write it like /run/nvidia/driver",
        lambda text: text.rstrip("/") or "/",
    ),
]
_FeatureGate = Annotated[
    str, Text("[A-Za-z0-9]+", 64, "is not the name of a feature gate; write it like TimeSlicingSettings")
]


class DevicePluginSettings(Model):
    """Publishing through the kubelet's device plugin API: ours for VMs, NVIDIA's for containers."""

    enabled: Annotated[bool | None, OnChange.DRAIN, RESOLVED, PLAIN] = None
    """Unset means on. The device plugin wins when `dra.enabled` is on too."""
    resource_name: Annotated[ResourceName | None, OnChange.DRAIN, RESOLVED, OUTPUT] = None
    """The extended resource's name in a VM pool. The default is gpu-fabric.io/<pool>."""
    partitions: Annotated[_Partitions, OnChange.DRAIN, RESOLVED, OUTPUT] = "flexible"
    """In shared mode: `flexible` for any free partition on demand, or a fixed layout, largest first: [4, 2, 1, 1]."""
    numa_hints: Annotated[bool | None, OnChange.DRAIN, RESOLVED, OUTPUT] = None
    """VM pools: tell the kubelet each GPU's NUMA node, for its Topology Manager policy. Unset means off."""
    version: Annotated[_Version | None, OnChange.LIVE, OUTPUT] = None
    """With container GPUs: the release of NVIDIA's device plugin. The default is v0.20.0."""
    image: Annotated[Image | None, OnChange.LIVE, UNREAD_TEXT_OUTPUT] = None
    """With container GPUs: the whole image reference of NVIDIA's device plugin, for a mirror."""
    runtime_class_name: Annotated[ObjectName | None, OnChange.LIVE, OUTPUT] = None
    """With container GPUs: the RuntimeClass of NVIDIA's container runtime, where that is not the nodes' default."""
    pass_device_specs: Annotated[bool | None, OnChange.LIVE, PLAIN] = None
    """With container GPUs: tell the kubelet each container's device nodes, so that a reload of systemd or the static
    CPU policy cannot take them away. It makes the plugin's pod privileged. Unset means off."""

    cel_rules: ClassVar = (
        CelRule(
            "!has(self.resourceName) || "
            "!(self.resourceName.contains('kubernetes.io/') || self.resourceName.startsWith('requests.'))",
            f"resourceName {_RESERVED_NAME}",
        ),
        CelRule(
            f"!has(self.resourceName) || self.resourceName.indexOf('/') <= {_LONGEST_DOMAIN}",
            f"resourceName {_LONG_DOMAIN}",
        ),
    )

    @property
    def nvidia_image(self) -> str:
        return self.image or f"{versions.PLUGIN_REPOSITORY}:{self.version or versions.DEFAULT_PLUGIN_VERSION}"


class DraSettings(Model):
    """Publishing through a DRA driver: NVIDIA's, or ours for VMs."""

    enabled: Annotated[bool | None, OnChange.DRAIN, RESOLVED, OUTPUT] = None
    """Unset means off. It publishes only once `devicePlugin.enabled` is false."""
    driver: Annotated[Literal["nvidia", "gpu-fabric"] | None, OnChange.RELEASE, RESOLVED, PLAIN] = None
    """Unset means `nvidia`. With `gpu-fabric` the agent is the driver, and GPUs stay on vfio between VMs."""
    version: Annotated[_Version | None, OnChange.DRAIN, RESOLVED, OUTPUT] = None
    """The release of NVIDIA's driver, v0.4.0 or later. The default is in the tag of `image`, or else v0.5.0."""
    image: Annotated[Image | None, OnChange.DRAIN, RESOLVED, MaybeOutput(PLACEHOLDER)] = None
    """The whole image reference of NVIDIA's DRA driver, for a mirror."""
    driver_root: Annotated[_HostPath | None, OnChange.DRAIN, RESOLVED, OUTPUT] = None
    """Where NVIDIA's GPU driver is installed on the nodes. The default follows from the driver's source and the OS."""
    feature_gates: Annotated[
        dict[_FeatureGate, bool],
        Field(max_length=16),
        AfterValidator(lambda gates: dict(sorted(gates.items()))),
        OnChange.DRAIN,
        RESOLVED,
        OUTPUT,
    ] = Field(default_factory=dict)
    """Further feature gates, such as TimeSlicingSettings. Those for passthrough and partitions follow from the pool."""
    standard_device_classes: Annotated[bool, OnChange.NONE, PLAIN] = False
    """Also create gpu.nvidia.com, vfio.gpu.nvidia.com and mig.nvidia.com. Only one owner in a cluster can."""

    cel_rules: ClassVar = (
        CelRule("!has(self.version) || !self.version.matches('^[vV]?(25[.]|0[.][0-3][.])')", f"version {_OLD_DRA}"),
        *(
            CelRule(f"!has(self.featureGates) || !('{gate}' in self.featureGates)", f"the gate {gate} {why}")
            for gate, why in _REFUSED_GATES.items()
        ),
    )

    @property
    def is_ours(self) -> bool:
        return self.driver == "gpu-fabric"

    @property
    def driver_version(self) -> str:
        return self.version or versions.version_in_tag(self.image) or versions.DEFAULT_DRA_VERSION

    @property
    def release(self) -> versions.DraRelease:
        # `problems` refuses an older one, but a provisional or stored pool has not been through that.
        return versions.dra_release(self.driver_version) or versions.OLDEST_DRA_RELEASE

    @property
    def driver_image(self) -> str:
        return self.image or f"{self.release.repository}:{self.driver_version}"

    @property
    def is_newer_than_known(self) -> bool:
        return versions.minor_of(self.driver_version) > self.release.minor

    def problems(self) -> Iterator[Problem]:
        if versions.dra_release(self.driver_version) is None:
            key, given = ("version", self.version) if self.version else ("image", self.image)
            yield Problem((key,), _OLD_DRA, given)
            return
        known = sorted(self.release.gates - _REFUSED_GATES.keys())
        for gate, on in self.feature_gates.items():
            if gate in _REFUSED_GATES:
                yield Problem(("featureGates", gate), _REFUSED_GATES[gate], on)
            elif gate not in known and not self.is_newer_than_known:
                close = difflib.get_close_matches(gate, known, n=1)
                fix = f"did you mean {close[0]}?" if close else f"remove it, or use one of {', '.join(known)}"
                yield Problem(("featureGates", gate), f"is not a GPU gate of driver {self.driver_version}; {fix}", on)
        for first, second in versions.EXCLUSIVE_GATES:
            if self.feature_gates.get(first) and self.feature_gates.get(second) and second not in _REFUSED_GATES:
                yield Problem(("featureGates", first), f"cannot be on together with {second}; turn one off", True)


def choose_publisher(
    plugin: DevicePluginSettings, dra: DraSettings | None, *, containers: bool, host_has_publishers: bool
) -> Publisher:
    """The publisher that the keys ask for. With both on, the device plugin wins."""
    on_host = containers and host_has_publishers
    if plugin.enabled is not False:
        return "host-device-plugin" if on_host else "nvidia-device-plugin" if containers else "device-plugin"
    if dra is not None and dra.enabled:
        return "gpu-fabric-dra" if dra.is_ours else "host-dra" if on_host else "dra"
    return "none"

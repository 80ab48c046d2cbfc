"""The operating system of a pool's nodes."""

import re
from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpu_fabric import hardware
from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.marks import (
    OUTPUT,
    PLAIN,
    OnChange,
)
from gpu_fabric.spec.base.model import CelRule, Model
from gpu_fabric.spec.base.values import LabelKey, LabelValue, ObjectName, PciIds, Text, sorted_unique

_BOTTLEROCKET_VARIANT = r"[a-z0-9]+-k8s-1[.][0-9]{2,3}(-[a-z0-9]+)*"
_AL2023_VARIANTS = ("standard", "nvidia")
_NAME_THE_VARIANT = "is not a Bottlerocket variant for Kubernetes; give its full name, such as aws-k8s-1.34-nvidia"
_PICK_A_VARIANT = "is not a variant of al2023; write standard or nvidia"
_SYSTEMS_BY_KEY = {
    "variant": ("bottlerocket", "al2023"),
    "hostnameOverride": ("bottlerocket",),
    "distribution": ("ubuntu", "rhel"),
    "driverBranch": ("talos",),
    "kernelModuleType": ("talos",),
    "disableWorkloadIsolation": ("talos",),
    "packages": ("ubuntu", "rhel", "al2023"),
}


def _unambiguous(value: object) -> object:
    """Refuses a version that came as a number such as 1.1, which may have been 1.10. One such as 1.14 is safe."""
    if isinstance(value, float) and re.fullmatch(r"\d+\.[1-9]", str(value)):
        raise ValueError(f'is a number, so it may mean {value} or {value}0; put it in quotes, such as "{value}0"')
    return value


def _only_for(key: str) -> str:
    return f"is only for the os {' or '.join(_SYSTEMS_BY_KEY[key])}; remove it"


_Version = Annotated[
    str,
    Text(
        r"[vV]?[0-9]{1,8}([.][0-9]{1,8}){0,3}([-+][-0-9A-Za-z.]+)?",
        64,
        "is not a version; write it like 1.66.0, or leave it out for the newest",
        lambda text: text.lower().removeprefix("v"),
    ),
    BeforeValidator(_unambiguous),
]
_Variant = Annotated[str, Text(r"[-.A-Za-z0-9]+", 64, "is not a variant; write it like aws-k8s-1.34-nvidia", str.lower)]
_KernelArgument = Annotated[
    str,
    Text(
        r"[A-Za-z0-9_][-A-Za-z0-9_.]*(=[-A-Za-z0-9_.,:/=+@]+)?",
        256,
        "is not a kernel argument; write one name or name=value, with letters, digits and -_.,:/=+@ only",
    ),
]
_Module = Annotated[
    str,
    Text(
        r"[A-Za-z0-9][-A-Za-z0-9_]*",
        55,
        "is not a kernel module; write one name, such as ib_umad, with no options",
        lambda name: name.replace("-", "_"),
    ),
]
_Package = Annotated[
    str, Text(r"[A-Za-z0-9][-A-Za-z0-9_.+]*", 128, "is not a package; write one name, such as psmisc, with no version")
]
_Packages = Annotated[tuple[_Package, ...], Field(max_length=32), AfterValidator(sorted_unique)]
_Modules = Annotated[tuple[_Module, ...], Field(max_length=32), AfterValidator(sorted_unique)]


class NodeImageSettings(Model):
    """The operating system that node settings are rendered for."""

    os: Annotated[Literal["bottlerocket", "talos", "ubuntu", "rhel", "al2023", "openshift"], OnChange.NONE, PLAIN]
    """The nodes' operating system."""
    version: Annotated[_Version | None, OnChange.NONE, OUTPUT] = None
    """The system's version, as text. It decides which settings exist. Unset or unknown means the newest known."""
    variant: Annotated[_Variant | None, OnChange.NONE, PLAIN] = None
    """Bottlerocket's variant, such as aws-k8s-1.34-nvidia, or for al2023 standard or nvidia. Unset means standard."""
    cpu: Annotated[Literal["intel", "amd", "grace", "graviton"] | None, OnChange.NONE, OUTPUT] = None
    """The nodes' CPU. Unset renders settings that suit both Intel and AMD."""
    vfio_ids: Annotated[PciIds, OnChange.NONE, OUTPUT] = ()
    """Functions that vfio-pci takes at boot, by vendor and device ID, such as a card's audio."""
    iommu_passthrough: Annotated[bool | None, OnChange.NONE, OUTPUT] = None
    """Skip DMA translation for the devices that the host keeps. Unset means on for x86, except on Talos."""
    kernel_arguments: Annotated[
        tuple[_KernelArgument, ...], Field(max_length=32), AfterValidator(sorted_unique), OnChange.NONE, OUTPUT
    ] = ()
    """More kernel arguments. They are sorted, so write huge pages as default_hugepagesz=1G and hugepages=N."""
    labels: Annotated[
        dict[LabelKey, LabelValue],
        Field(max_length=64),
        AfterValidator(lambda labels: dict(sorted(labels.items()))),
        OnChange.NONE,
        OUTPUT,
    ] = Field(default_factory=dict)
    """Labels that a node registers with, besides those of the pool's nodeSelector."""
    startup_taint: Annotated[bool | None, OnChange.NONE, OUTPUT] = None
    """Register with a taint that is lifted when the node is ready. Unset means on, except with the GPU Operator."""
    hostname_override: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """Bottlerocket: the node's name in Kubernetes, for a pool of one node."""
    distribution: Annotated[Literal["kubeadm", "k3s", "rke2"] | None, OnChange.NONE, OUTPUT] = None
    """Ubuntu and RHEL: what starts the kubelet, and so where labels and taints are written. Unset means kubeadm."""
    driver_branch: Annotated[Literal["production", "lts"] | None, OnChange.NONE, OUTPUT] = None
    """Talos: the branch of the NVIDIA extensions. Unset means production."""
    kernel_module_type: Annotated[Literal["open", "proprietary"] | None, OnChange.NONE, OUTPUT] = None
    """Talos: which extension brings NVIDIA's kernel modules. Unset means open."""
    disable_workload_isolation: Annotated[bool | None, OnChange.NONE, OUTPUT] = None
    """Talos from 1.14: let privileged pods see the host's processes. Unset means where the pool needs that."""
    modules: Annotated[_Modules | None, OnChange.NONE, OUTPUT] = None
    """More kernel modules to load at boot, such as ib_umad."""
    packages: Annotated[_Packages | None, OnChange.NONE, OUTPUT] = None
    """Ubuntu, RHEL and AL2023: packages to install at the first boot, such as psmisc."""

    cel_rules: ClassVar = (
        *(
            CelRule(f"!has(self.{key}) || self.os in {list(systems)}", f"{key} {_only_for(key)}")
            for key, systems in _SYSTEMS_BY_KEY.items()
        ),
        CelRule(
            f"!has(self.variant) || self.os != 'bottlerocket' || "
            f"self.variant.lowerAscii().matches('^(standard|{_BOTTLEROCKET_VARIANT})$')",
            f"variant {_NAME_THE_VARIANT}",
        ),
        CelRule(
            f"!has(self.variant) || self.os != 'al2023' || self.variant.lowerAscii() in {list(_AL2023_VARIANTS)}",
            f"variant {_PICK_A_VARIANT}",
        ),
    )

    def problems(self) -> Iterator[Problem]:
        given = self.to_data()
        for key, systems in _SYSTEMS_BY_KEY.items():
            if key in given and self.os not in systems:
                yield Problem((key,), _only_for(key), given[key])
        if self.variant not in (None, "standard"):
            if self.os == "bottlerocket" and not re.fullmatch(_BOTTLEROCKET_VARIANT, self.variant or ""):
                yield Problem(("variant",), _NAME_THE_VARIANT, self.variant)
            if self.os == "al2023" and self.variant not in _AL2023_VARIANTS:
                yield Problem(("variant",), _PICK_A_VARIANT, self.variant)

    @property
    def is_nvidia_variant(self) -> bool:
        """Whether the image ships NVIDIA's driver and starts Fabric Manager."""
        return "nvidia" in (self.variant or "").split("-")

    @property
    def has_host_publishers(self) -> bool:
        """Whether the image itself ships NVIDIA's device plugin."""
        return self.os == "bottlerocket" and self.is_nvidia_variant

    @property
    def is_arm(self) -> bool:
        return self.cpu in ("grace", "graviton")

    @property
    def kubernetes_version(self) -> tuple[int, int] | None:
        """The Kubernetes release in the name of a Bottlerocket variant."""
        found = re.search(r"-k8s-1\.(\d+)", self.variant or "")
        return (1, int(found[1])) if found else None

    @property
    def pinned_gpu_ids(self) -> tuple[str, ...]:
        """NVIDIA's IDs in `vfio_ids`, less those known as audio or USB: GPUs and NVSwitches, as far as an ID tells."""
        return tuple(i for i in self.vfio_ids if i.startswith("10de:") and i not in hardware.AUXILIARY_IDS)

    def is_at_least(self, *release: int) -> bool:
        """Whether `version` is that release or later. No version means the newest."""
        if self.version is None:
            return True
        numbers = [int(part) for part in re.split("[-+]", self.version)[0].split(".")]
        return (*numbers, 0, 0)[: len(release)] >= release

"""What a pool needs of a node at boot, in terms that no operating system owns."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from gpu_fabric import hardware
from gpu_fabric.spec import names, roles
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.pool_keys import PoolKeys

# The first release with each setting.
BOTTLEROCKET_MODULE_AUTOLOAD = (1, 16, 0)
BOTTLEROCKET_PLUGIN_SWITCH = (1, 63, 0)
BOTTLEROCKET_DRA_SWITCH = (1, 66, 0)
BOTTLEROCKET_DRA_KUBERNETES = (1, 34)
OPENSHIFT_KUBELET_DROP_INS = (4, 21)

_VFIO_MODULES = ("vfio", "vfio_iommu_type1", "vfio_pci")
_IOMMU_SWITCHES = ("intel_iommu", "amd_iommu", "iommu")
_PLATFORM_DOMAINS = ("eks.amazonaws.com", "karpenter.sh", "karpenter.k8s.aws", "topology.k8s.aws", "node.openshift.io")
_PLATFORM_LABELS = (
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
)


@dataclass(frozen=True, order=True)
class Taint:
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"

    def to_data(self) -> dict[str, str]:
        return {"key": self.key, **({"value": self.value} if self.value else {}), "effect": self.effect}


STARTUP_TAINT = Taint(names.STARTUP_TAINT, "true", "NoSchedule")


@dataclass(frozen=True)
class Needs:
    """What a node needs at boot, which is all that a renderer writes. Every collection is sorted."""

    pool: PoolKeys
    image: NodeImageSettings
    kernel_arguments: tuple[str, ...]
    modules: tuple[str, ...]
    labels: dict[str, str]
    taints: tuple[Taint, ...]

    def clash(self, argument: str) -> str | None:
        """Our setting that somebody else's kernel argument would undo."""
        key, value = _split(argument)
        ours = {_split(each)[0]: each for each in derived_arguments(self.pool, self.image)}
        if key in _IOMMU_SWITCHES and "off" in value.split(",") and needs_vfio(self.pool, self.image):
            return ours.get(key, "an IOMMU that is on")
        mode = ours.get("iommu") or ours.get("iommu.passthrough")
        if mode and (key == "iommu.passthrough" or (key == "iommu" and value in ("pt", "nopt"))):
            return mode if (value in ("pt", "1", "on", "y")) == (mode == "iommu.passthrough=0") else None
        if key == "vfio_pci.ids" and set(value.lower().split(",")) != set(self.image.vfio_ids):
            return ours.get(key, "pinned IDs to be listed in nodeImage.vfioIds")
        if key in ("modprobe.blacklist", "module_blacklist"):
            blocked = value.replace("-", "_").split(",")
            return next((f"the module {module}" for module in self.modules if module in blocked), None)
        return None


def needs_of(pool: PoolKeys, image: NodeImageSettings) -> Needs:
    selected = {key: value for key, value in pool.node_selector.items() if who_sets(key) == "kubelet"}
    modules: tuple[str, ...] = _VFIO_MODULES if needs_vfio(pool, image) else ()
    if image.cpu == "grace" and roles.binder(pool) != "none":
        modules = (hardware.GRACE_VFIO_MODULE, *_VFIO_MODULES)
    return Needs(
        pool,
        image,
        kernel_arguments=tuple(sorted({*derived_arguments(pool, image), *image.kernel_arguments})),
        modules=modules,
        labels=dict(sorted((selected | image.labels).items())),
        taints=(STARTUP_TAINT,) if wants_taint(pool, image) and can_taint(image) else (),
    )


def derived_arguments(pool: PoolKeys, image: NodeImageSettings) -> Iterable[str]:
    # Talos turns the IOMMU on by itself and takes module options from its machine configuration.
    talos, vfio = image.os == "talos", needs_vfio(pool, image)
    if vfio and not talos and image.cpu in (None, "intel"):
        yield "intel_iommu=on"
    if image.iommu_passthrough is False:
        yield "iommu.passthrough=0"
    elif image.iommu_passthrough or (vfio and not talos and not image.is_arm):
        yield "iommu.passthrough=1" if image.is_arm else "iommu=pt"
    if image.os not in ("talos", "bottlerocket"):  # these two ship no nouveau
        yield "modprobe.blacklist=nouveau"
    if image.vfio_ids and not talos:
        yield f"vfio-pci.ids={','.join(image.vfio_ids)}"


def needs_vfio(pool: PoolKeys, image: NodeImageSettings) -> bool:
    return pool.workload != "container" or bool(image.vfio_ids)


def needs_nvidia_driver(pool: PoolKeys) -> bool:
    return roles.binder(pool) != "agent" or roles.fabric_mode(pool) == "shared-nvswitch"


def wants_taint(pool: PoolKeys, image: NodeImageSettings) -> bool:
    """Whether nodes should register with the start-up taint.

    Not by default with the GPU Operator: its driver pod would wait for the taint to go, and the taint for the driver.
    """
    return roles.driver_source(pool) != "gpu-operator" if image.startup_taint is None else image.startup_taint


def can_taint(image: NodeImageSettings) -> bool:
    return image.os != "openshift" or image.is_at_least(*OPENSHIFT_KUBELET_DROP_INS)


def has_dra_switch(image: NodeImageSettings) -> bool:
    new_enough = (image.kubernetes_version or (0, 0)) >= BOTTLEROCKET_DRA_KUBERNETES
    return image.has_host_publishers and new_enough and image.is_at_least(*BOTTLEROCKET_DRA_SWITCH)


def has_plugin_switch(image: NodeImageSettings) -> bool:
    return image.has_host_publishers and image.is_at_least(*BOTTLEROCKET_PLUGIN_SWITCH)


def who_sets(label: str) -> Literal["kubelet", "platform", "administrator"]:
    """Who may put this label on a node. A kubelet that is given an administrator's label refuses to start."""
    domain = label.rpartition("/")[0]
    if label in _PLATFORM_LABELS or _within(domain, *_PLATFORM_DOMAINS):
        return "platform"
    if _within(domain, "kubernetes.io", "k8s.io") and not _within(
        domain, "node.kubernetes.io", "kubelet.kubernetes.io"
    ):
        return "administrator"
    return "kubelet"


def _within(domain: str, *parents: str) -> bool:
    return any(f".{domain}".endswith(f".{parent}") for parent in parents)


def _split(argument: str) -> tuple[str, str]:
    """A kernel argument's name and value. The kernel reads - and _ in a name alike."""
    key, _, value = argument.partition("=")
    return key.replace("-", "_"), value

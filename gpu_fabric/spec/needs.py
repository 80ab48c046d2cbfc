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
TALOS_IB_UMAD = (1, 11)
TALOS_WORKLOAD_ISOLATION = (1, 14)
UBUNTU_NOVA = (26, 4)

NOVA_ARGUMENT = "modprobe.blacklist=nova_core"
SWITCH_MODULE = "ib_umad"  # Fabric Manager reaches NVLink 5 switches through it

_VFIO_MODULES = ("vfio", "vfio_iommu_type1", "vfio_pci")
_NVLINK5_BOARDS = ("HGX B200", "HGX B300")
_BOARDS_AFTER_ADA = ("HGX H20", "HGX H100", "HGX H200", *_NVLINK5_BOARDS, "Grace Hopper", "Grace Blackwell")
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
    """What a node needs at boot, which is all that a renderer writes. No collection depends on the input's order."""

    pool: PoolKeys
    image: NodeImageSettings
    kernel_arguments: tuple[str, ...]
    modules: tuple[str, ...]
    labels: dict[str, str]
    taints: tuple[Taint, ...]
    disables_isolation: bool


def needs_of(pool: PoolKeys, image: NodeImageSettings) -> Needs:
    selected = {key: value for key, value in pool.node_selector.items() if who_sets(key) == "kubelet"}
    isolation_off = image.disable_workload_isolation
    return Needs(
        pool,
        image,
        kernel_arguments=tuple(sorted({*derived_arguments(pool, image), *image.kernel_arguments})),
        modules=tuple(dict.fromkeys((*vfio_modules(pool, image), *(image.modules or ())))),
        labels=dict(sorted((selected | image.labels).items())),
        taints=(STARTUP_TAINT,) if wants_taint(pool, image) and can_taint(image) else (),
        disables_isolation=can_isolate(image)
        and (needs_host_processes(pool) if isolation_off is None else isolation_off),
    )


def vfio_modules(pool: PoolKeys, image: NodeImageSettings) -> tuple[str, ...]:
    if image.cpu == "grace" and roles.binder(pool) != "none":
        return (hardware.GRACE_VFIO_MODULE, *_VFIO_MODULES)
    return _VFIO_MODULES if needs_vfio(pool, image) else ()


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
    if image.version and may_ship_nova(image) and needs_nvidia_driver(pool) and not _is_after_ada(pool):
        yield NOVA_ARGUMENT
    if image.vfio_ids and not talos:
        yield f"vfio-pci.ids={','.join(image.vfio_ids)}"


def needs_vfio(pool: PoolKeys, image: NodeImageSettings) -> bool:
    return pool.workload != "container" or bool(image.vfio_ids)


def needs_nvidia_driver(pool: PoolKeys) -> bool:
    return roles.binder(pool) != "agent" or roles.fabric_mode(pool) == "shared-nvswitch" or bool(pool.container_gpus)


def needs_host_processes(pool: PoolKeys) -> bool:
    """Whether a pod needs the host's /proc. The DRA driver mounts it for VMs, and Fabric Manager is found in it."""
    return roles.binder(pool) == "publisher" or roles.host_settings(pool) is not None


def can_isolate(image: NodeImageSettings) -> bool:
    return image.os == "talos" and image.is_at_least(*TALOS_WORKLOAD_ISOLATION)


def may_ship_nova(image: NodeImageSettings) -> bool:
    return image.os == "ubuntu" and image.is_at_least(*UBUNTU_NOVA)


def has_nvlink5(pool: PoolKeys) -> bool | None:
    """Whether the pool has a board with NVLink 5 switches. None where its IDs do not say."""
    boards = _boards(pool)
    return True if not boards.isdisjoint(_NVLINK5_BOARDS) else None if None in boards else False


def _is_after_ada(pool: PoolKeys) -> bool:
    """Whether every GPU is newer than those that Ubuntu 26.04's nova_core takes. Shared mode starts with Hopper."""
    return roles.fabric_mode(pool) == "shared-nvswitch" or _boards(pool).issubset(_BOARDS_AFTER_ADA)


def _boards(pool: PoolKeys) -> set[str | None]:
    known = {
        pci_id: gpu.board for pci_id, gpu in hardware.known_gpus(pool.devices.ids).items() if gpu.board != "unknown"
    }
    return {known.get(pci_id) for pci_id in pool.devices.ids or [""]}


def pinning_obstacle(pool: PoolKeys, image: NodeImageSettings) -> str | None:
    """Why the pool's GPUs must not be on vfio-pci from boot."""
    if roles.fabric_mode(pool) == "shared-nvswitch":
        return "shared-nvswitch mode needs NVIDIA's driver on it first, to read the module IDs and train the links"
    if roles.binder(pool) == "none":
        return "this pool keeps its GPUs on NVIDIA's driver"
    if pool.container_gpus:
        return "containerGpus keeps some GPUs on NVIDIA's driver, and an ID pins every GPU of its model"
    if image.cpu == "grace":
        return "a GPU on Grace belongs to nvgrace_gpu_vfio_pci, not to vfio-pci"
    takes_every_gpu = pool.devices.ids is None and pool.devices.addresses is None
    if image.has_host_publishers and roles.binder(pool) == "agent" and takes_every_gpu:
        return "an NVIDIA variant's boot waits for NVIDIA's driver, which fails to load when it finds no GPU"
    return None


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


def label_problem(key: str) -> str | None:
    """Why a node must not register with this label."""
    if key in names.NODE_LABELS:
        return "is a label that gpu-fabric sets itself; remove it"
    if who_sets(key) == "administrator":
        return "is reserved by Kubernetes, and a kubelet may not set it; use a prefix of your own, such as example.com/"
    return None


def _within(domain: str, *parents: str) -> bool:
    return any(f".{domain}".endswith(f".{parent}") for parent in parents)

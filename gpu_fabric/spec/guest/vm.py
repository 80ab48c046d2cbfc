"""What a tenant asks of a pool: a KubeVirt VM, or a Kata pod."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, WithJsonSchema

from gpu_fabric.problems import Problem
from gpu_fabric.spec import own_dra
from gpu_fabric.spec.base.marks import (
    LABELS_OUTPUT,
    OUTPUT,
    PLACEHOLDER,
    PLAIN,
    UNREAD_OUTPUT,
    UNREAD_TEXT_OUTPUT,
    MaybeOutput,
    OnChange,
)
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.values import Image, LabelKey, Namespace, ObjectName, Text, WarningNames, WholeNumber
from gpu_fabric.spec.guest.attachments import Bytes, Disk, Network, SshKey
from gpu_fabric.spec.guest.pool import Labels, PoolOutput, Toleration
from gpu_fabric.spec.publishing import BOARD_GPUS, PARTITION_SIZES

NVIDIA_KATA_RUNTIME = "kata-qemu-nvidia-gpu"
_NVIDIA_KATA_RUST_RUNTIME = f"{NVIDIA_KATA_RUNTIME}-runtime-rs"  # the only one that kata-deploy has for arm64

_CPUS_PER_GPU = 4
_GIB_PER_GPU = 16
_MIB_BY_UNIT = {"Mi": 1, "Gi": 1024, "Ti": 1024 * 1024}
_LONGEST_USER_DATA = 2048  # KubeVirt's limit, in bytes
_HOPPER_SWITCHES = 4
_MOST_CPUS_WITHOUT_VIOMMU = 255
_TOOL_BY_WORKLOAD = {"kubevirt": "GpuVirtualMachine", "kata": "kata_pod", "container": "an ordinary pod"}
_AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")
_OWN_VOLUMES = ("root", "cloud-init")
_OWN_NETWORKS = ("default",)
_PLACEHOLDER_POOL = {
    "name": PLACEHOLDER,
    "workload": "kubevirt",
    "publisher": "none",
    "fabricMode": "full-passthrough",
    "nodeSelector": {},
}


def _a_pool_output(value: object) -> object:
    if not isinstance(value, Mapping | PoolOutput) or (isinstance(value, Mapping) and "publisher" not in value):
        raise ValueError('is not the output of one pool; pass cluster.pools["NAME"], or that from a stack reference')
    return value


_VmName = Annotated[
    str,
    Text("[a-z0-9]([-a-z0-9]*[a-z0-9])?", 63, "is not a VM's name; use lower-case letters, digits and inner hyphens"),
]


_Data = Annotated[
    dict[str, JsonValue], WithJsonSchema({"type": "object", "x-kubernetes-preserve-unknown-fields": True})
]


def _mebibytes(size: str) -> int:
    return int(size[:-2]) * _MIB_BY_UNIT[size[-2:]]


class _Guest(Model):
    pool: Annotated[PoolOutput, BeforeValidator(_a_pool_output), OnChange.NONE, MaybeOutput(_PLACEHOLDER_POOL)]
    """One pool's output, from GpuPassthroughCluster, GpuPool or a stack reference."""
    gpus: Annotated[WholeNumber, OnChange.NONE, OUTPUT] = Field(default=1, ge=0, le=16)
    """How many GPUs. In shared mode, the size of one partition."""
    nvswitches: Annotated[WholeNumber, OnChange.NONE, OUTPUT] = Field(default=0, ge=0, le=16)
    """How many NVSwitches, in full passthrough. A whole board has 4, or 6 with A100s."""
    cpus: Annotated[WholeNumber | None, OnChange.NONE, OUTPUT] = Field(default=None, ge=1, le=1024)
    """How many CPU cores. The default is 4 for each GPU."""
    memory: Annotated[Bytes | None, OnChange.NONE, OUTPUT] = None
    """The guest's memory, all of which is pinned on the host. The default is 16Gi for each GPU."""
    image_pull_secret: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """The Secret that `image` is pulled with. For a VM with `diskSize` it holds accessKeyId and secretKey."""
    node_selector: Annotated[Labels, OnChange.NONE, LABELS_OUTPUT] = Field(default_factory=dict)
    """Labels that the node must have, besides the pool's."""
    tolerations: Annotated[tuple[Toleration, ...], OnChange.NONE, OUTPUT] = Field(default=(), max_length=64)
    """Taints to put up with, besides the pool's."""
    pack: Annotated[bool | None, OnChange.NONE, OUTPUT] = None
    """Prefer nodes that have VMs already, so that large ones stay possible. Unset: on for a VM, off for a pod."""
    priority_class_name: Annotated[ObjectName | None, OnChange.NONE, UNREAD_OUTPUT] = None
    """The PriorityClass of its pod."""
    affinity: Annotated[_Data | None, OnChange.NONE, UNREAD_OUTPUT] = None
    """An affinity, as in a pod and in Kubernetes' own spelling. The terms of `pack` are added to it."""
    accept_warnings: Annotated[WarningNames, OnChange.NONE, PLAIN] = ()
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""

    @property
    def cpu_count(self) -> int:
        return self.cpus or _CPUS_PER_GPU * max(self.gpus, 1)

    @property
    def memory_size(self) -> str:
        return self.memory or f"{_GIB_PER_GPU * max(self.gpus, 1)}Gi"

    def warnings(self) -> Iterator[Problem]:
        """What is allowed but may surprise."""
        pool = self.pool
        if self.gpus == BOARD_GPUS and not self.nvswitches and pool.has_nvswitches:
            advice = (
                "is unset, so eight GPUs of an HGX board get no NVLink, and CUDA fails with error 802; "
                "ask for its 4 switches (6 with A100s)"
            )
            yield Problem(("nvswitches",), advice, name="part-of-a-board")
        elif pool.hgx and pool.fabric_mode == "full-passthrough" and self.gpus > 1 and not self._has_whole_board:
            advice = (
                f"is not a whole board of pool {pool.name}, so if that has NVSwitches, CUDA fails with error 802; "
                f"ask for {BOARD_GPUS} GPUs with their switches, for one GPU and load its driver with "
                "NVreg_NvLinkDisable=1, or use a pool in mode shared-nvswitch"
            )
            yield Problem(("gpus",), advice, self.gpus, "part-of-a-board")

    @property
    def _has_whole_board(self) -> bool:
        return self.gpus >= BOARD_GPUS and self.nvswitches >= _HOPPER_SWITCHES

    def _pool_problems(self, workload: str) -> Iterator[Problem]:
        pool = self.pool
        for key in (self.affinity or {}).keys() - _AFFINITIES:
            yield Problem(("affinity", key), f"unknown key; use one of {', '.join(_AFFINITIES)}")
        for key, value in self.node_selector.items():
            if pool.node_selector.get(key, value) != value:
                fix = f"contradicts pool {pool.name}, whose nodes have {pool.node_selector[key]}; remove it"
                yield Problem(("nodeSelector", key), fix, value)
        if pool.workload != workload:
            fix = f"has the workload {pool.workload}; use {_TOOL_BY_WORKLOAD[pool.workload]}, or a {workload} pool"
            yield Problem(("pool",), fix, pool.name)
        elif pool.publisher == "none":
            why = "is in vgpu mode" if pool.fabric_mode == "vgpu" else "has both devicePlugin and dra off"
            yield Problem(("pool",), f"{why}, so gpu-fabric offers none of its GPUs; use another pool", pool.name)
        else:
            yield from self._count_problems()

    def _count_problems(self) -> Iterator[Problem]:
        pool = self.pool
        if not self.gpus and not self.nvswitches:
            yield Problem(("gpus",), "asks for nothing; write 1 or more, or ask for nvswitches", 0)
        switches = pool.board_switches if pool.has_nvswitches else (0,)
        if pool.whole_board and (self.gpus != BOARD_GPUS or self.nvswitches not in switches):
            also = f" and nvswitches: {' or '.join(map(str, switches))}" if pool.has_nvswitches else ""
            fix = f"is not a whole board, and pool {pool.name} gives no less; write gpus: {BOARD_GPUS}{also}"
            yield Problem(("gpus",), fix, self.gpus)
        elif self.gpus and pool.fabric_mode == "shared-nvswitch":
            sizes = sorted(map(int, pool.resources.partitions)) or list(PARTITION_SIZES)
            if self.gpus not in sizes:
                fix = f"is not a partition size of pool {pool.name}; write {' or '.join(map(str, sizes))}"
                yield Problem(("gpus",), fix, self.gpus)
        if self.nvswitches and not pool.has_nvswitches:
            fix = f"cannot be had: pool {pool.name} keeps its NVSwitches on the host; remove it"
            yield Problem(("nvswitches",), fix, self.nvswitches)


class VirtualMachineSpec(_Guest):
    """The arguments of GpuVirtualMachine."""

    image: Annotated[Image, OnChange.NONE, UNREAD_TEXT_OUTPUT]
    """The container disk to boot. It must boot by UEFI, and install or hold NVIDIA's driver."""
    name: Annotated[_VmName | None, OnChange.NONE, PLAIN] = None
    """The VM's name in Kubernetes. The default is the component's name."""
    namespace: Annotated[Namespace | None, OnChange.NONE, UNREAD_TEXT_OUTPUT] = None
    """The VM's namespace. The default is the provider's."""
    labels: Annotated[Labels, OnChange.NONE, OUTPUT] = Field(default_factory=dict)
    """Labels for the VM and its pod, which a Service can select."""
    annotations: Annotated[dict[LabelKey, str], OnChange.NONE, UNREAD_OUTPUT] = Field(
        default_factory=dict, max_length=64
    )
    """Annotations for the VM and its pod."""
    audio: Annotated[WholeNumber, OnChange.NONE, OUTPUT] = Field(default=0, ge=0, le=16)
    """How many of the cards' audio functions to attach."""
    nic_class: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """With our DRA driver: a DeviceClass of which each GPU gets one device, on its own PCIe root complex."""
    disk_size: Annotated[Bytes | None, OnChange.NONE, OUTPUT] = None
    """Copy `image` to a lasting disk of this size, with KubeVirt's data importer. Unset, a stop drops writes."""
    storage_class: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """The StorageClass of that disk. The default is the cluster's."""
    user_data: Annotated[str | None, OnChange.NONE, OUTPUT] = None
    """cloud-init user data, up to 2048 bytes. Whoever can read the VM can read it."""
    user_data_secret: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """A Secret whose key `userdata` holds the user data."""
    ssh_keys: Annotated[tuple[SshKey, ...], OnChange.NONE, UNREAD_OUTPUT] = Field(default=(), max_length=64)
    """Public keys that cloud-init gives the image's default user."""
    disks: Annotated[tuple[Disk, ...], OnChange.BY_KEY, OUTPUT] = Field(default=(), max_length=32)
    """Further disks."""
    networks: Annotated[tuple[Network, ...], OnChange.BY_KEY, OUTPUT] = Field(default=(), max_length=16)
    """Secondary networks, besides the pod network."""
    patch: Annotated[_Data | None, OnChange.NONE, UNREAD_OUTPUT] = None
    """Anything else: a JSON merge patch that is applied last to the VirtualMachine's `spec`. A list replaces ours."""
    wait_until_running: Annotated[bool, OnChange.NONE, PLAIN] = False
    """Have `pulumi up` wait until the guest runs, and fail with the reason that `gpu-fabric explain` gives."""
    timeout_seconds: Annotated[WholeNumber, OnChange.NONE, PLAIN] = Field(default=600, ge=10, le=86_400)
    """How long that wait lasts."""
    run_strategy: Annotated[Literal["Always", "RerunOnFailure", "Manual", "Halted"], OnChange.NONE, OUTPUT] = "Always"
    """When KubeVirt runs the VM. The first two try again after a failed start."""
    numa_pinning: Annotated[bool, OnChange.NONE, OUTPUT] = False
    """Give the VM dedicated cores and huge pages, and show it their NUMA nodes. A VM on Grace always has them."""
    hugepage_size: Annotated[Literal["1Gi", "2Mi", "512Mi", "16Gi"] | None, OnChange.NONE, OUTPUT] = None
    """Back the memory with huge pages of this size. The default is 1Gi with `numaPinning`, else 2Mi on Grace."""

    @property
    def pinned(self) -> bool:
        return self.numa_pinning or self.pool.grace

    @property
    def page_size(self) -> str | None:
        # An arm64 kernel has 2Mi pages whatever its base page size, and 1Gi pages only where that is 4K.
        return self.hugepage_size or ("1Gi" if self.numa_pinning else "2Mi" if self.pinned else None)

    def warnings(self) -> Iterator[Problem]:
        yield from super().warnings()
        if self.pool.architecture == "amd64" and self.cpu_count > _MOST_CPUS_WITHOUT_VIOMMU:
            advice = (
                "makes libvirt 10.10 and later add a virtual IOMMU with which QEMU refuses host devices; "
                f"write at most {_MOST_CPUS_WITHOUT_VIOMMU}"
            )
            yield Problem(("cpus",), advice, self.cpu_count)

    def problems(self) -> Iterator[Problem]:
        yield from self._pool_problems("kubevirt")
        yield from _name_problems("disks", [disk.name for disk in self.disks], _OWN_VOLUMES)
        yield from _name_problems("networks", [network.name for network in self.networks], _OWN_NETWORKS)
        if self.wait_until_running and self.run_strategy in ("Manual", "Halted"):
            fix = f"would wait in vain with the runStrategy {self.run_strategy}; remove one of them"
            yield Problem(("waitUntilRunning",), fix, True)
        if self.audio and not self.pool.has_audio:
            fix = f"cannot be had: pool {self.pool.name} offers no audio functions; remove it"
            yield Problem(("audio",), fix, self.audio)
        elif self.audio > self.gpus:
            yield Problem(("audio",), f"is more than the VM has cards; write at most {self.gpus}", self.audio)
        if self.nic_class and not self.pool.by_own_dra:
            fix = f"needs a pool of our DRA driver; set dra.driver: gpu-fabric in pool {self.pool.name}, or remove it"
            yield Problem(("nicClass",), fix, self.nic_class)
        elif self.nic_class and not self.gpus:
            yield Problem(("nicClass",), "gives a device for each GPU, and the VM has none; remove it", self.nic_class)
        devices = self.gpus * (2 if self.nic_class else 1) + self.nvswitches + self.audio
        if self.pool.by_own_dra and devices > own_dra.MOST_DEVICES:
            fix = f"makes {devices} devices in all, and a claim holds {own_dra.MOST_DEVICES}; ask for fewer"
            yield Problem(("gpus",), fix, self.gpus)
        if self.storage_class and not self.disk_size:
            yield Problem(("storageClass",), "has no disk to apply to; add diskSize", self.storage_class)
        if self.user_data is not None and self.user_data_secret:
            yield Problem(("userData",), "give either userData or userDataSecret, not both")
        if (size := len((self.user_data or "").encode(errors="replace"))) > _LONGEST_USER_DATA:
            fix = f"has {size} bytes, and KubeVirt takes {_LONGEST_USER_DATA}; put it in a Secret, as userDataSecret"
            yield Problem(("userData",), fix)
        if self.page_size and _mebibytes(self.memory_size) % _mebibytes(self.page_size):
            fix = f"is not a whole number of {self.page_size} huge pages; round it"
            yield Problem(("memory",), fix, self.memory_size)


def _name_problems(key: str, given: list[str], ours: tuple[str, ...]) -> Iterator[Problem]:
    for index, name in enumerate(given):
        if name in (*ours, *given[:index]):
            yield Problem((key, index, "name"), "is taken in this VM; choose another", name)


class KataPodSpec(_Guest):
    """The arguments of kata_pod."""

    image: Annotated[Image, OnChange.NONE, UNREAD_TEXT_OUTPUT]
    """The container's image."""
    command: Annotated[tuple[str, ...], OnChange.NONE, OUTPUT] = Field(default=(), max_length=256)
    """The container's command. The default is the image's."""
    runtime_class_name: Annotated[ObjectName | None, OnChange.NONE, OUTPUT] = None
    """A RuntimeClass of kata-deploy's. The default is kata-qemu-nvidia-gpu, with -runtime-rs added on arm64."""

    @property
    def runtime_class(self) -> str:
        on_arm = self.pool.architecture == "arm64"
        return self.runtime_class_name or (_NVIDIA_KATA_RUST_RUNTIME if on_arm else NVIDIA_KATA_RUNTIME)

    def warnings(self) -> Iterator[Problem]:
        yield from super().warnings()
        if self.pool.architecture == "arm64" and self.runtime_class == NVIDIA_KATA_RUNTIME:
            advice = f"is a class that kata-deploy installs on amd64 only; write {_NVIDIA_KATA_RUST_RUNTIME}"
            yield Problem(("runtimeClassName",), advice, self.runtime_class)

    def problems(self) -> Iterator[Problem]:
        yield from self._pool_problems("kata")
        known_mix = self.nvswitches == _HOPPER_SWITCHES and self.gpus in (0, BOARD_GPUS)
        on_nvidia_guest = self.runtime_class.startswith(NVIDIA_KATA_RUNTIME)
        if self.nvswitches and self.pool.resources.nvswitches and on_nvidia_guest and not known_mix:
            fix = (
                f"with {self.gpus} GPUs panics NVIDIA's Kata guest, which takes {_HOPPER_SWITCHES} switches with "
                f"{BOARD_GPUS} GPUs or with none; ask for one of those, or for no switches"
            )
            yield Problem(("nvswitches",), fix, self.nvswitches)

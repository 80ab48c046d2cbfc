"""The components' arguments. Generated from gpu_fabric.spec by `make generated`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from pulumi import Input

__all__ = [
    "ControllerArgs",
    "DevicePluginArgs",
    "DeviceSelectionArgs",
    "DiskArgs",
    "DraArgs",
    "DraDriverArgs",
    "DriverArgs",
    "FabricManagerArgs",
    "FabricManagerPolicyArgs",
    "FailureModesArgs",
    "GpuPassthroughClusterArgs",
    "GpuPoolArgs",
    "GpuQuotaArgs",
    "GpuVirtualMachineArgs",
    "KataPodArgs",
    "KubeVirtArgs",
    "MonitoringArgs",
    "NetworkArgs",
    "NodeImageArgs",
    "PoolArgs",
    "TolerationArgs",
]


class KubeVirtArgs(TypedDict, total=False):
    """KubeVirt's own configuration."""

    manage: Input[bool]
    """Merge the pools' resource names and feature gates into the KubeVirt resource."""


class ControllerArgs(TypedDict, total=False):
    """Where the controller runs."""

    replicas: Input[int]
    """How many run. One leads, and the others stand by."""
    node_selector: Input[Mapping[str, Input[str]]]
    """The labels that its nodes must have. The default is any Linux node."""
    tolerated_taints: Input[Sequence[Input[str]]]
    """Keys of further taints that it tolerates, besides those of control-plane and GPU nodes."""


class MonitoringArgs(TypedDict, total=False):
    """Objects for the Prometheus Operator and Grafana. The pods serve /metrics either way."""

    alerts: bool
    """Create a PodMonitor and a PrometheusRule. Without their CRDs, use `gpu-fabric monitoring` instead."""
    dashboard: bool
    """Create a ConfigMap that Grafana's sidecar loads as a dashboard."""
    labels: Input[Mapping[str, Input[str]]]
    """Labels for those objects, such as the `release` that your Prometheus selects by."""


class DeviceSelectionArgs(TypedDict, total=False):
    """Which GPUs of each node are taken, with every other function of their cards. The default is every NVIDIA
    GPU."""

    ids: Input[Sequence[Input[str]] | None]
    """GPUs by PCI vendor and device ID, such as 10de:2330."""
    addresses: Input[Sequence[Input[str]] | None]
    """GPUs by PCI address, such as 0000:3b:00.0."""
    allow_boot_display: Input[bool]
    """Also take a card that shows the host's console, which then goes dark."""
    count: Input[int | None]
    """How many GPUs each node must have. Unset, a node is held to the most that it has shown."""


class DevicePluginArgs(TypedDict, total=False):
    """Publishing through the kubelet's device plugin API: ours for VMs, NVIDIA's for containers."""

    enabled: bool | None
    """Unset means on. The device plugin wins when `dra.enabled` is on too."""
    resource_name: Input[str | None]
    """The extended resource's name in a VM pool. The default is gpu-fabric.io/<pool>."""
    partitions: Input[Literal["flexible"] | Sequence[Input[int]]]
    """In shared mode: `flexible` for any free partition on demand, or a fixed layout, largest first: [4, 2, 1,
    1]."""
    numa_hints: Input[bool | None]
    """VM pools: tell the kubelet each GPU's NUMA node, for its Topology Manager policy. Unset means off."""
    version: Input[str | None]
    """With container GPUs: the release of NVIDIA's device plugin. The default is v0.20.0."""
    image: Input[str | None]
    """With container GPUs: the whole image reference of NVIDIA's device plugin, for a mirror."""
    runtime_class_name: Input[str | None]
    """With container GPUs: the RuntimeClass of NVIDIA's container runtime, where that is not the nodes' default."""
    pass_device_specs: bool | None
    """With container GPUs: tell the kubelet each container's device nodes, so that a reload of systemd or the
    static CPU policy cannot take them away. It makes the plugin's pod privileged. Unset means off."""


class NodeImageArgs(TypedDict, total=False):
    """The operating system that node settings are rendered for."""

    os: Required[Literal["bottlerocket", "talos", "ubuntu", "rhel", "al2023", "openshift"]]
    """The nodes' operating system."""
    version: Input[str | None]
    """The system's version, as text. It decides which settings exist. Unset or unknown means the newest known."""
    variant: str | None
    """Bottlerocket's variant, such as aws-k8s-1.34-nvidia, or for al2023 standard or nvidia. Unset means
    standard."""
    cpu: Input[Literal["intel", "amd", "grace", "graviton"] | None]
    """The nodes' CPU. Unset renders settings that suit both Intel and AMD."""
    vfio_ids: Input[Sequence[Input[str]]]
    """Functions that vfio-pci takes at boot, by vendor and device ID, such as a card's audio."""
    iommu_passthrough: Input[bool | None]
    """Skip DMA translation for the devices that the host keeps. Unset means on for x86, except on Talos."""
    kernel_arguments: Input[Sequence[Input[str]]]
    """More kernel arguments. They are sorted, so write huge pages as default_hugepagesz=1G and hugepages=N."""
    labels: Input[Mapping[str, Input[str]]]
    """Labels that a node registers with, besides those of the pool's nodeSelector."""
    startup_taint: Input[bool | None]
    """Register with a taint that is lifted when the node is ready. Unset means on, except with the GPU Operator."""
    hostname_override: Input[str | None]
    """Bottlerocket: the node's name in Kubernetes, for a pool of one node."""
    distribution: Input[Literal["kubeadm", "k3s", "rke2"] | None]
    """Ubuntu and RHEL: what starts the kubelet, and so where labels and taints are written. Unset means kubeadm."""
    driver_branch: Input[Literal["production", "lts"] | None]
    """Talos: the branch of the NVIDIA extensions. Unset means production."""
    kernel_module_type: Input[Literal["open", "proprietary"] | None]
    """Talos: which extension brings NVIDIA's kernel modules. Unset means open."""
    disable_workload_isolation: Input[bool | None]
    """Talos from 1.14: let privileged pods see the host's processes. Unset means where the pool needs that."""
    modules: Input[Sequence[Input[str]] | None]
    """More kernel modules to load at boot, such as ib_umad."""
    packages: Input[Sequence[Input[str]] | None]
    """Ubuntu, RHEL and AL2023: packages to install at the first boot, such as psmisc."""


class DriverArgs(TypedDict, total=False):
    """Where NVIDIA's driver and Fabric Manager come from."""

    source: Literal["host", "container", "gpu-operator"] | None
    """`host`: the node image has them. `container`: gpu-fabric deploys NVIDIA's driver image. `gpu-operator`: the
    GPU Operator does. The default is `container` once an image is named, and otherwise `host`."""
    version: Input[str | None]
    """The driver's full version, such as 595.91.07."""
    os: Input[str | None]
    """The nodes' operating system as NVIDIA's image tags spell it, such as ubuntu24.04."""
    image: Input[str | None]
    """The whole image reference, for a mirror. The default is nvcr.io/nvidia/driver:<version>-<os>."""
    kernel_module_type: Input[Literal["auto", "open", "proprietary"] | None]
    """Which kernel modules the image builds. The default is `auto`."""
    proxy: Input[str | None]
    """The HTTP proxy through which the driver's pod downloads the kernel's packages. For one with a password, use
    `secretEnv`."""
    no_proxy: Input[Sequence[Input[str]] | None]
    """The hosts and domains that the driver's pod reaches without its proxy."""
    secret_env: Input[str | None]
    """A Secret in gpu-fabric's namespace whose keys become variables of the driver's pod, such as `http_proxy` and
    `https_proxy` with a password."""
    repo_config_map: Input[str | None]
    """A ConfigMap in gpu-fabric's namespace with the apt or dnf repository files of a package mirror. A file
    replaces the image's own of the same name."""
    cert_config_map: Input[str | None]
    """A ConfigMap in gpu-fabric's namespace with further CA certificates in PEM, for the proxy or the mirror."""
    host_subscription: Input[bool | None]
    """Whether the driver's pod uses the node's Red Hat subscription, if it has one. The default is true for
    NVIDIA's RHEL images on nvcr.io, unless `repoConfigMap` is set."""


class FailureModesArgs(TypedDict, total=False):
    """What Fabric Manager does about a fault that it finds as it starts; a later one triggers nothing. With `drop-
    partitions`, which the driver ships with, it gives up what the fault touches. With `disable-switch` it turns off
    the switch and its peer, and carries on with less bandwidth. That has an effect only on HGX A100."""

    access_link: Input[Literal["drop-partitions", "disable-switch"] | None]
    """A link between a GPU and a switch is down."""
    trunk_link: Input[Literal["drop-partitions", "disable-switch"] | None]
    """A link between two baseboards is down. In mode `vgpu`, NVIDIA does not support `disable-switch`."""
    nvswitch: Input[Literal["drop-partitions", "disable-switch"] | None]
    """A switch has failed. In mode `vgpu`, NVIDIA does not support `disable-switch`."""


class FabricManagerArgs(TypedDict, total=False):
    """How Fabric Manager (FM) is set up on a pool's nodes."""

    mode: Input[Literal["full-passthrough", "shared-nvswitch", "vgpu"]]
    """`full-passthrough`: one VM gets the whole board and runs FM. `shared-nvswitch`: the host runs FM, and each VM
    gets a partition. `vgpu`: the host runs FM and keeps the GPUs."""
    driver: DriverArgs
    """Where NVIDIA's driver and FM come from. The default is the node image."""
    failure_modes: Input[FailureModesArgs]
    """What FM does about a link or switch that is faulty when it starts. `disable-switch` acts only on HGX A100."""
    log_level: Input[Literal["none", "critical", "error", "warning", "info"] | None]
    """How much FM logs. Unset, it is left as the driver ships it."""
    extra_config: Input[Mapping[str, Input[str]]]
    """Further keys of fabricmanager.cfg, such as LOG_USE_SYSLOG: 1."""
    driver_timeout_seconds: Input[int]
    """How long a node waits for the driver and FM, before binding and again after it, until it counts as failed."""
    vfio_timeout_seconds: Input[int]
    """How long a node in shared mode waits for its GPUs to read back as usable on vfio, until it counts as
    failed."""


class DraArgs(TypedDict, total=False):
    """Publishing through a DRA driver: NVIDIA's, or ours for VMs."""

    enabled: Input[bool | None]
    """Unset means off. It publishes only once `devicePlugin.enabled` is false."""
    driver: Literal["nvidia", "gpu-fabric"] | None
    """Unset means `nvidia`. With `gpu-fabric` the agent is the driver, and GPUs stay on vfio between VMs."""
    version: Input[str | None]
    """The release of NVIDIA's driver, v0.4.0 or later. The default is in the tag of `image`, or else v0.5.0."""
    image: Input[str | None]
    """The whole image reference of NVIDIA's DRA driver, for a mirror."""
    driver_root: Input[str | None]
    """Where NVIDIA's GPU driver is installed on the nodes. The default follows from the driver's source and the
    OS."""
    feature_gates: Input[Mapping[str, Input[bool]]]
    """Further feature gates, such as TimeSlicingSettings. Those for passthrough and partitions follow from the
    pool."""
    standard_device_classes: bool
    """Also create gpu.nvidia.com, vfio.gpu.nvidia.com and mig.nvidia.com. Only one owner in a cluster can."""


class PoolArgs(TypedDict, total=False):
    """A whole pool, as declared in a cluster or assembled from its three objects."""

    node_selector: Required[Input[Mapping[str, Input[str]]]]
    """The labels that a node must have to belong to the pool."""
    workload: Literal["kubevirt", "kata", "container"]
    """What uses the GPUs. With `container` they stay on NVIDIA's driver."""
    devices: Input[DeviceSelectionArgs]
    """Which GPUs of each node are taken. The default is every NVIDIA GPU."""
    container_gpus: int | None
    """In a VM pool: how many GPUs of each node stay on NVIDIA's driver, for containers. Unset means 0."""
    whole_board: bool | None
    """On HGX boards: admit only requests for all 8 GPUs, in full passthrough with every NVSwitch. Unset means
    off."""
    max_unavailable: Input[int]
    """How many nodes that offer GPUs may be changed at once. Other nodes never wait."""
    max_failed: Input[int]
    """How many failed nodes are only warned of. One more fails an update and halts a rollout."""
    paused: Input[bool]
    """Start no change on a node that offers GPUs."""
    device_plugin: DevicePluginArgs
    """Publishing through the kubelet's device plugin API."""
    node_image: NodeImageArgs | None
    """The nodes' operating system, for rendering their user data."""
    name: Required[str]
    """The pool's name, unique in the cluster."""
    fabric_manager: FabricManagerArgs | None
    """How Fabric Manager is set up. The default is full passthrough."""
    dra: DraArgs | None
    """Publishing through a DRA driver."""


class GpuQuotaArgs(TypedDict, total=False):
    """How many GPUs of which pools one namespace may have."""

    namespace: Input[str]
    """The tenant's namespace, which must exist."""
    gpus: Mapping[str, int]
    """By pool name, how many GPUs its pods and claims may ask for in all. Every other pool is closed to it."""
    sizes: Sequence[int] | None
    """How many GPUs one VM, pod or claim may have. Unset means any number."""


class GpuPassthroughClusterArgs(TypedDict, total=False):
    """The arguments of GpuPassthroughCluster, and the content of a cluster file."""

    namespace: Input[str]
    """The namespace of gpu-fabric's pods. GpuPassthroughCluster creates it."""
    image_pull_secrets: Input[Sequence[Input[str]]]
    """Names of image pull Secrets in that namespace."""
    image_pull_policy: Input[Literal["IfNotPresent", "Always", "Never"]]
    """When the kubelet pulls the images."""
    registry_mirror: Input[str | None]
    """A registry, with or without a path, for every image that is a default of ours or names no registry itself."""
    kubelet_dir: Input[str]
    """The kubelet's `--root-dir`. k0s has /var/lib/k0s/kubelet, MicroK8s
    /var/snap/microk8s/common/var/lib/kubelet."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    wait: Literal["ready", "accepted"]
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: int
    """How long `pulumi up` and `pulumi destroy` wait for each object."""
    image: Input[str]
    """The gpu-fabric image that the controller and the agents run."""
    kubevirt: Input[KubeVirtArgs]
    """KubeVirt's own configuration."""
    controller: Input[ControllerArgs]
    """Where the controller runs."""
    monitoring: MonitoringArgs
    """Alert rules and a dashboard, both off by default."""
    pools: Sequence[PoolArgs]
    """The pools. More can be added from other stacks."""
    quotas: Sequence[GpuQuotaArgs]
    """Tenants' shares of those pools, each as GpuQuota takes it."""


class GpuPoolArgs(TypedDict, total=False):
    """A set of nodes, and what is done with their GPUs. The cluster must have a GpuPassthroughCluster."""

    node_selector: Input[Mapping[str, Input[str]]]
    """The labels that a node must have to belong to the pool."""
    workload: Literal["kubevirt", "kata", "container"]
    """What uses the GPUs. With `container` they stay on NVIDIA's driver."""
    devices: Input[DeviceSelectionArgs]
    """Which GPUs of each node are taken. The default is every NVIDIA GPU."""
    container_gpus: int | None
    """In a VM pool: how many GPUs of each node stay on NVIDIA's driver, for containers. Unset means 0."""
    whole_board: bool | None
    """On HGX boards: admit only requests for all 8 GPUs, in full passthrough with every NVSwitch. Unset means
    off."""
    max_unavailable: Input[int]
    """How many nodes that offer GPUs may be changed at once. Other nodes never wait."""
    max_failed: Input[int]
    """How many failed nodes are only warned of. One more fails an update and halts a rollout."""
    paused: Input[bool]
    """Start no change on a node that offers GPUs."""
    device_plugin: DevicePluginArgs
    """Publishing through the kubelet's device plugin API."""
    node_image: NodeImageArgs | None
    """The nodes' operating system, for rendering their user data."""
    name: str
    """The pool's name, unique in the cluster."""
    fabric_manager: FabricManagerArgs | None
    """How Fabric Manager is set up. The default is full passthrough."""
    dra: DraArgs | None
    """Publishing through a DRA driver."""
    namespace: Input[str]
    """The namespace of gpu-fabric's pods. GpuPassthroughCluster creates it."""
    image_pull_secrets: Input[Sequence[Input[str]]]
    """Names of image pull Secrets in that namespace."""
    image_pull_policy: Input[Literal["IfNotPresent", "Always", "Never"]]
    """When the kubelet pulls the images."""
    registry_mirror: Input[str | None]
    """A registry, with or without a path, for every image that is a default of ours or names no registry itself."""
    kubelet_dir: Input[str]
    """The kubelet's `--root-dir`. k0s has /var/lib/k0s/kubelet, MicroK8s
    /var/snap/microk8s/common/var/lib/kubelet."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    wait: Literal["ready", "accepted"]
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: int
    """How long `pulumi up` and `pulumi destroy` wait for each object."""


class FabricManagerPolicyArgs(TypedDict, total=False):
    """How Fabric Manager is set up on the nodes of an existing pool."""

    mode: Input[Literal["full-passthrough", "shared-nvswitch", "vgpu"]]
    """`full-passthrough`: one VM gets the whole board and runs FM. `shared-nvswitch`: the host runs FM, and each VM
    gets a partition. `vgpu`: the host runs FM and keeps the GPUs."""
    driver: DriverArgs
    """Where NVIDIA's driver and FM come from. The default is the node image."""
    failure_modes: Input[FailureModesArgs]
    """What FM does about a link or switch that is faulty when it starts. `disable-switch` acts only on HGX A100."""
    log_level: Input[Literal["none", "critical", "error", "warning", "info"] | None]
    """How much FM logs. Unset, it is left as the driver ships it."""
    extra_config: Input[Mapping[str, Input[str]]]
    """Further keys of fabricmanager.cfg, such as LOG_USE_SYSLOG: 1."""
    driver_timeout_seconds: Input[int]
    """How long a node waits for the driver and FM, before binding and again after it, until it counts as failed."""
    vfio_timeout_seconds: Input[int]
    """How long a node in shared mode waits for its GPUs to read back as usable on vfio, until it counts as
    failed."""
    namespace: Input[str]
    """The namespace of gpu-fabric's pods. GpuPassthroughCluster creates it."""
    image_pull_secrets: Input[Sequence[Input[str]]]
    """Names of image pull Secrets in that namespace."""
    image_pull_policy: Input[Literal["IfNotPresent", "Always", "Never"]]
    """When the kubelet pulls the images."""
    registry_mirror: Input[str | None]
    """A registry, with or without a path, for every image that is a default of ours or names no registry itself."""
    kubelet_dir: Input[str]
    """The kubelet's `--root-dir`. k0s has /var/lib/k0s/kubelet, MicroK8s
    /var/snap/microk8s/common/var/lib/kubelet."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    wait: Literal["ready", "accepted"]
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: int
    """How long `pulumi up` and `pulumi destroy` wait for each object."""
    pool: Input[str]
    """The name of a pool that exists and does not declare this inline."""


class DraDriverArgs(TypedDict, total=False):
    """A DRA driver on the nodes of an existing pool."""

    enabled: Input[bool | None]
    """Unset means off. It publishes only once `devicePlugin.enabled` is false."""
    driver: Literal["nvidia", "gpu-fabric"] | None
    """Unset means `nvidia`. With `gpu-fabric` the agent is the driver, and GPUs stay on vfio between VMs."""
    version: Input[str | None]
    """The release of NVIDIA's driver, v0.4.0 or later. The default is in the tag of `image`, or else v0.5.0."""
    image: Input[str | None]
    """The whole image reference of NVIDIA's DRA driver, for a mirror."""
    driver_root: Input[str | None]
    """Where NVIDIA's GPU driver is installed on the nodes. The default follows from the driver's source and the
    OS."""
    feature_gates: Input[Mapping[str, Input[bool]]]
    """Further feature gates, such as TimeSlicingSettings. Those for passthrough and partitions follow from the
    pool."""
    standard_device_classes: bool
    """Also create gpu.nvidia.com, vfio.gpu.nvidia.com and mig.nvidia.com. Only one owner in a cluster can."""
    namespace: Input[str]
    """The namespace of gpu-fabric's pods. GpuPassthroughCluster creates it."""
    image_pull_secrets: Input[Sequence[Input[str]]]
    """Names of image pull Secrets in that namespace."""
    image_pull_policy: Input[Literal["IfNotPresent", "Always", "Never"]]
    """When the kubelet pulls the images."""
    registry_mirror: Input[str | None]
    """A registry, with or without a path, for every image that is a default of ours or names no registry itself."""
    kubelet_dir: Input[str]
    """The kubelet's `--root-dir`. k0s has /var/lib/k0s/kubelet, MicroK8s
    /var/snap/microk8s/common/var/lib/kubelet."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    wait: Literal["ready", "accepted"]
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: int
    """How long `pulumi up` and `pulumi destroy` wait for each object."""
    pool: Input[str]
    """The name of a pool that exists and does not declare this inline."""


class TolerationArgs(TypedDict, total=False):
    """A toleration, as in a pod."""

    key: Input[str | None]
    """The taint's key. Unset, with the operator Exists, means every taint."""
    operator: Input[Literal["Equal", "Exists"]]
    """Whether the taint's value must be `value`, or can be anything."""
    value: Input[str | None]
    """The taint's value."""
    effect: Input[Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None]
    """The taint's effect. Unset means any."""
    toleration_seconds: Input[int | None]
    """How long a NoExecute taint is put up with. Unset means for ever."""


class DiskArgs(TypedDict, total=False):
    """A further disk: a new and empty one, or an existing volume claim."""

    name: Required[str]
    """The disk's name. The guest sees it as /dev/disk/by-id/virtio-NAME."""
    size: Input[str | None]
    """Make an empty disk of this size, with KubeVirt's data importer. It is deleted with the VM."""
    storage_class: Input[str | None]
    """The StorageClass of a new disk. The default is the cluster's."""
    claim_name: Input[str | None]
    """An existing PersistentVolumeClaim in the VM's namespace. It outlives the VM."""


class NetworkArgs(TypedDict, total=False):
    """A secondary network, which Multus attaches."""

    name: Required[str]
    """The interface's name in the VM's spec."""
    network_name: Required[Input[str]]
    """The NetworkAttachmentDefinition, as NAME or NAMESPACE/NAME."""
    binding: Input[Literal["bridge", "sriov"]]
    """How the guest is connected."""


class GpuVirtualMachineArgs(TypedDict, total=False):
    """The arguments of GpuVirtualMachine."""

    pool: Input[Mapping[str, Any]]
    """One pool's output, from GpuPassthroughCluster, GpuPool or a stack reference."""
    gpus: Input[int]
    """How many GPUs. In shared mode, the size of one partition."""
    nvswitches: Input[int]
    """How many NVSwitches, in full passthrough. A whole board has 4, or 6 with A100s."""
    cpus: Input[int | None]
    """How many CPU cores. The default is 4 for each GPU."""
    memory: Input[str | None]
    """The guest's memory, all of which is pinned on the host. The default is 16Gi for each GPU."""
    image_pull_secret: Input[str | None]
    """The Secret that `image` is pulled with. For a VM with `diskSize` it holds accessKeyId and secretKey."""
    node_selector: Input[Mapping[str, Input[str]]]
    """Labels that the node must have, besides the pool's."""
    tolerations: Input[Sequence[Input[TolerationArgs]]]
    """Taints to put up with, besides the pool's."""
    pack: Input[bool | None]
    """Prefer nodes that have VMs already, so that large ones stay possible. Unset: on for a VM, off for a pod."""
    priority_class_name: Input[str | None]
    """The PriorityClass of its pod."""
    affinity: Input[Mapping[str, Input[Any]] | None]
    """An affinity, as in a pod and in Kubernetes' own spelling. The terms of `pack` are added to it."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    image: Input[str]
    """The container disk to boot. It must boot by UEFI, and install or hold NVIDIA's driver."""
    name: str | None
    """The VM's name in Kubernetes. The default is the component's name."""
    namespace: Input[str | None]
    """The VM's namespace. The default is the provider's."""
    labels: Input[Mapping[str, Input[str]]]
    """Labels for the VM and its pod, which a Service can select."""
    annotations: Input[Mapping[str, Input[str]]]
    """Annotations for the VM and its pod."""
    audio: Input[int]
    """How many of the cards' audio functions to attach."""
    nic_class: Input[str | None]
    """With our DRA driver: a DeviceClass of which each GPU gets one device, on its own PCIe root complex."""
    disk_size: Input[str | None]
    """Copy `image` to a lasting disk of this size, with KubeVirt's data importer. Unset, a stop drops writes."""
    storage_class: Input[str | None]
    """The StorageClass of that disk. The default is the cluster's."""
    user_data: Input[str | None]
    """cloud-init user data, up to 2048 bytes. Whoever can read the VM can read it."""
    user_data_secret: Input[str | None]
    """A Secret whose key `userdata` holds the user data."""
    ssh_keys: Input[Sequence[Input[str]]]
    """Public keys that cloud-init gives the image's default user."""
    disks: Input[Sequence[Input[DiskArgs]]]
    """Further disks."""
    networks: Input[Sequence[Input[NetworkArgs]]]
    """Secondary networks, besides the pod network."""
    patch: Input[Mapping[str, Input[Any]] | None]
    """Anything else: a JSON merge patch that is applied last to the VirtualMachine's `spec`. A list replaces
    ours."""
    wait_until_running: bool
    """Have `pulumi up` wait until the guest runs, and fail with the reason that `gpu-fabric explain` gives."""
    timeout_seconds: int
    """How long that wait lasts."""
    run_strategy: Input[Literal["Always", "RerunOnFailure", "Manual", "Halted"]]
    """When KubeVirt runs the VM. The first two try again after a failed start."""
    numa_pinning: Input[bool]
    """Give the VM dedicated cores and huge pages, and show it their NUMA nodes. A VM on Grace always has them."""
    hugepage_size: Input[Literal["1Gi", "2Mi", "512Mi", "16Gi"] | None]
    """Back the memory with huge pages of this size. The default is 1Gi with `numaPinning`, else 2Mi on Grace."""


class KataPodArgs(TypedDict, total=False):
    """The arguments of kata_pod."""

    pool: Input[Mapping[str, Any]]
    """One pool's output, from GpuPassthroughCluster, GpuPool or a stack reference."""
    gpus: Input[int]
    """How many GPUs. In shared mode, the size of one partition."""
    nvswitches: Input[int]
    """How many NVSwitches, in full passthrough. A whole board has 4, or 6 with A100s."""
    cpus: Input[int | None]
    """How many CPU cores. The default is 4 for each GPU."""
    memory: Input[str | None]
    """The guest's memory, all of which is pinned on the host. The default is 16Gi for each GPU."""
    image_pull_secret: Input[str | None]
    """The Secret that `image` is pulled with. For a VM with `diskSize` it holds accessKeyId and secretKey."""
    node_selector: Input[Mapping[str, Input[str]]]
    """Labels that the node must have, besides the pool's."""
    tolerations: Input[Sequence[Input[TolerationArgs]]]
    """Taints to put up with, besides the pool's."""
    pack: Input[bool | None]
    """Prefer nodes that have VMs already, so that large ones stay possible. Unset: on for a VM, off for a pod."""
    priority_class_name: Input[str | None]
    """The PriorityClass of its pod."""
    affinity: Input[Mapping[str, Input[Any]] | None]
    """An affinity, as in a pod and in Kubernetes' own spelling. The terms of `pack` are added to it."""
    accept_warnings: Sequence[str]
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    image: Input[str]
    """The container's image."""
    command: Input[Sequence[Input[str]]]
    """The container's command. The default is the image's."""
    runtime_class_name: Input[str | None]
    """A RuntimeClass of kata-deploy's. The default is kata-qemu-nvidia-gpu, with -runtime-rs added on arm64."""

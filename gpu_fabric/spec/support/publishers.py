"""The rows for each workload and publisher."""

from gpu_fabric.spec import versions
from gpu_fabric.spec.support import sources
from gpu_fabric.spec.support.row import Check, Row, Source, When, works
from gpu_fabric.spec.support.setup import DRA_DRIVER_BRANCH, UNKNOWN, Trait

_FUSER = "the DRA driver runs the host's fuser before it moves a GPU to vfio, and no VM starts without it"
_SILENCE = "For cards with no other functions, naming their devices.ids silences this"

ROWS = (
    works(
        "kubevirt-device-plugin",
        When(workload=("kubevirt",), publisher=("device-plugin",)),
        "KubeVirt reads the addresses that our device plugin grants",
        sources.KUBEVIRT_DEVICES,
    ),
    works(
        "kubevirt-own-dra",
        When(workload=("kubevirt",), publisher=("gpu-fabric-dra",)),
        "KubeVirt reads each address from a file that our DRA driver mounts, through a container runtime with CDI",
        sources.kubevirt("pkg/dra/utils.go"),
    ),
    works(
        "containers-dra",
        When(workload=("container",), publisher=("dra", "host-dra")),
        "The DRA driver offers each GPU that it finds on NVIDIA's driver, through a container runtime with CDI",
        sources.DRA_DISCOVERY,
        sources.DRA_PREREQUISITES,
    ),
    works(
        "containers-host-plugin",
        When(publisher=("host-device-plugin",)),
        "The system starts NVIDIA's device plugin itself",
        sources.BOTTLEROCKET_NVIDIA,
    ),
    works(
        "no-publisher",
        When(publisher=("none",)),
        "gpu-fabric prepares the node, and you publish its GPUs or virtual functions",
        sources.kubevirt("pkg/virt-handler/device-manager/device_controller.go"),
    ),
    Row(
        "kata-dra",
        "cannot",
        When(workload=("kata",), publisher=("dra", "gpu-fabric-dra")),
        "dra.enabled",
        "cannot serve the workload kata: Kata's runtime (4.1) reads only what a device plugin has allocated; "
        "remove devicePlugin.enabled: false, or use the workload kubevirt",
        (sources.KATA_COLD_PLUG, sources.kata("src/libs/pod-resources-rs/src/pod_resources/mod.rs")),
    ),
    Row(
        "containers-own-dra",
        "cannot",
        When(workload=("container",), publisher=("gpu-fabric-dra",)),
        "dra.driver",
        "gives out GPUs on vfio, which a container cannot use; remove it, or use the workload kubevirt with "
        "containerGpus",
        (sources.NVIDIA_PLUGIN,),
    ),
    Row(
        "container-gpus-publisher",
        "cannot",
        When(
            publisher=("nvidia-device-plugin", "dra", "host-device-plugin", "host-dra", "none"),
            having=(Trait.CONTAINER_GPUS,),
        ),
        "containerGpus",
        "needs a VM pool with our device plugin or our DRA driver, since no other publisher can be kept to a part of "
        "a node's GPUs; remove it, or use one of those",
        (sources.NVIDIA_PLUGIN, sources.DRA_DISCOVERY),
    ),
    Row(
        "kata-kubelet",
        "needs",
        When(workload=("kata",), publisher=("device-plugin",)),
        "workload",
        "makes Kata's NVIDIA runtime classes ask the kubelet for one pod's devices, and no sandbox starts where it "
        "refuses; use Kubernetes 1.34 or later, or turn on the kubelet's feature gate KubeletPodResourcesGet",
        (sources.KATA_COLD_PLUG, sources.kata("docs/use-cases/NVIDIA-GPU-passthrough-and-Kata-QEMU.md")),
        need="KubeletPodResourcesGet",
        previewed=False,
        check=Check.POD_RESOURCES_GET,
    ),
    Row(
        "kata-cdevs",
        "needs",
        When(workload=("kata",), publisher=("device-plugin",)),
        "workload",
        "needs iommufd's device nodes: without them Kata's Rust runtime starts no pod, and its Go runtime attaches "
        "only the first function of an IOMMU group; boot a kernel with CONFIG_IOMMUFD and CONFIG_VFIO_DEVICE_CDEV",
        (
            sources.kata("src/runtime-rs/crates/hypervisor/src/qemu/cmdline_generator.rs"),
            sources.kata("src/runtime/virtcontainers/sandbox.go"),
        ),
        need="iommufd",
        previewed=False,
        check=Check.CDEVS,
    ),
    Row(
        "nvidia-plugin-runtime",
        "needs",
        When(having=(Trait.NVIDIA_PLUGIN,)),
        "devicePlugin.runtimeClassName",
        "must name NVIDIA's container runtime, unless that is the nodes' default",
        (sources.NVIDIA_PLUGIN,),
        need="Container Toolkit",
        previewed=False,
        reported_as="PublisherNotReady",
    ),
    Row(
        "nvidia-plugin-driver-container",
        "needs",
        When(source=("container",), having=(Trait.NVIDIA_PLUGIN,)),
        "devicePlugin",
        "needs the NVIDIA Container Toolkit, which gpu-fabric does not install; "
        "install it on the nodes with the driver root /run/nvidia/driver, or publish through NVIDIA's DRA driver",
        (sources.NVIDIA_PLUGIN,),
        need="Container Toolkit",
        reported_as="PublisherNotReady",
    ),
    Row(
        "nvidia-plugin-device-specs",
        "needs",
        When(source=("container", "gpu-operator"), having=(Trait.NVIDIA_PLUGIN, Trait.DEVICE_SPECS)),
        "devicePlugin.passDeviceSpecs",
        "passes the host's /dev/nvidia*, and a driver container keeps its device nodes under /run/nvidia/driver/dev; "
        "remove it, unless the host has those nodes too",
        (Source("NVIDIA/k8s-device-plugin", "v0.20.0", "internal/plugin/server.go"),),
        need="the device nodes on the host",
    ),
    Row(
        "containers-shared-mode",
        "cannot",
        When(
            workload=("container",),
            publisher=("nvidia-device-plugin", "host-device-plugin", "host-dra", "none"),
            mode=("shared-nvswitch",),
        ),
        "fabricManager.mode",
        "needs someone to activate partitions, and for containers only the DRA driver that gpu-fabric deploys "
        "does; set dra.enabled: true and devicePlugin.enabled: false, or use mode full-passthrough",
        (sources.fabric_guide("Fabric Manager SDK"), sources.dra_driver("pkg/featuregates/featuregates.go")),
    ),
    Row(
        "dra-partitions",
        "cannot",
        When(publisher=("dra", "host-dra"), mode=("shared-nvswitch",), without=(Trait.DRA_PARTITIONS,)),
        "dra.version",
        f"knows no partitions, which the mode shared-nvswitch needs; use {versions.DEFAULT_DRA_VERSION} or later",
        (Source("kubernetes-sigs/dra-driver-nvidia-gpu", "v0.4.1", "pkg/featuregates/featuregates.go"),),
    ),
    Row(
        "dra-kubelet",
        "needs",
        When(publisher=("dra", "host-dra", "gpu-fabric-dra")),
        "dra.enabled",
        "needs Kubernetes 1.34.2 or later, as an older kubelet can hang on a driver that has been idle for 30 "
        "minutes; upgrade the node, or use the device plugin",
        (
            sources.DRA_PREREQUISITES,
            Source("kubernetes/kubernetes", "pull request 133934", "pkg/kubelet/cm/dra/plugin"),
        ),
        need="Kubernetes 1.34.2",
        previewed=False,
        check=Check.DRA_KUBELET,
    ),
    Row(
        "dra-driver-branch",
        "needs",
        When(publisher=("dra",), having=(Trait.DRIVER_BEFORE_DRA,)),
        "fabricManager.driver.version",
        f"is older than the DRA driver supports; use {DRA_DRIVER_BRANCH} or later, or the device plugin",
        (sources.DRA_PREREQUISITES,),
        need=f"driver {DRA_DRIVER_BRANCH}",
    ),
    Row(
        "dra-gpus-on-nvidia",
        "needs",
        When(publisher=("dra", "host-dra")),
        "dra.enabled",
        "needs idle GPUs on NVIDIA's driver, or the DRA driver offers them to no container and in no partition; "
        "take their IDs out of vfio-pci's ids= and reboot",
        (sources.DRA_DISCOVERY, sources.dra_driver("cmd/gpu-kubelet-plugin/deviceinfo.go")),
        need="idle GPUs on nvidia",
        previewed=False,
        check=Check.GPUS_ON_NVIDIA,
    ),
    Row(
        "dra-kubevirt",
        "needs",
        When(workload=("kubevirt",), publisher=("dra", "gpu-fabric-dra")),
        "dra.enabled",
        "needs KubeVirt 1.8.3 or later: older ones look for a claim's addresses in another folder",
        (Source("kubevirt/kubevirt", "v1.8.2 and v1.8.3", "pkg/dra/utils.go"),),
        need="KubeVirt 1.8.3",
        previewed=False,
    ),
    Row(
        "dra-vfio-module",
        "needs",
        When(binder=("publisher",)),
        "dra.enabled",
        "makes the DRA driver load vfio_pci, and no VM starts without it; install the kernel's vfio modules",
        (sources.DRA_VFIO,),
        need="vfio_pci",
        previewed=False,
        check=Check.VFIO_MODULE,
    ),
    Row(
        "dra-fuser",
        "needs",
        When(binder=("publisher",), system=(UNKNOWN, "openshift")),
        "dra.enabled",
        f"needs psmisc on the nodes: {_FUSER}; install it, or use the device plugin",
        (sources.DRA_VFIO,),
        need="fuser",
        previewed=False,
        check=Check.FUSER,
    ),
    Row(
        "dra-fuser-package",
        "needs",
        When(binder=("publisher",), system=("ubuntu", "rhel", "al2023")),
        "nodeImage.packages",
        f"must bring psmisc, unless the image has it: {_FUSER}; add it, or install it on the nodes",
        (sources.DRA_VFIO,),
        need="fuser",
        met_by=Trait.PSMISC,
        check=Check.FUSER,
    ),
    Row(
        "dra-fuser-own-build",
        "needs",
        When(binder=("publisher",), system=("talos", "bottlerocket")),
        "nodeImage.os",
        f"ships no fuser: {_FUSER}; use the device plugin, or add fuser with an extension or a build of your own",
        (sources.DRA_VFIO, sources.talos("Dockerfile"), sources.extensions("README.md"), sources.BOTTLEROCKET_NVIDIA),
        need="fuser",
        check=Check.FUSER,
    ),
    Row(
        "dra-unbinds-audio",
        "needs",
        When(binder=("publisher",), mode=("full-passthrough",), having=(Trait.MAY_HAVE_AUDIO, Trait.DRA_UNBINDS_AUDIO)),
        "dra.version",
        "takes a display card's audio function off its driver when a VM starts, and leaves it driverless; "
        f"use v0.4.1 with that function in nodeImage.vfioIds, or the device plugin. {_SILENCE}",
        (sources.DRA_VFIO, sources.dra_driver("vendor/github.com/NVIDIA/go-nvlib/pkg/nvpassthrough")),
        need="cards with no audio",
    ),
    Row(
        "dra-leaves-audio",
        "needs",
        When(
            binder=("publisher",),
            mode=("full-passthrough",),
            having=(Trait.MAY_HAVE_AUDIO,),
            without=(Trait.DRA_UNBINDS_AUDIO,),
        ),
        "dra.version",
        "binds only the GPU function, so no VM starts while a card's audio or USB function has a host driver; "
        f"list those functions in nodeImage.vfioIds, or use the device plugin. {_SILENCE}",
        (sources.DRA_0_4_VFIO,),
        need="audio on vfio from boot",
        met_by=Trait.VFIO_IDS,
    ),
)

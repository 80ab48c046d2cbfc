"""The rows for each kind of board."""

from gpu_fabric import hardware
from gpu_fabric.spec.support import sources
from gpu_fabric.spec.support.row import Check, Row, Source, When, works
from gpu_fabric.spec.support.setup import UNKNOWN, Trait

_HGX_AFTER_A100 = ("HGX H20", "HGX H100", "HGX H200", "HGX B200", "HGX B300")
_HGX = (hardware.HGX_A100, *_HGX_AFTER_A100)
_CARDS = ("PCIe", "mobile", "integrated")
_GRACE = ("Grace Hopper", "Grace Blackwell")

_SYSTEMS = sources.fabric_guide("NVSwitch-Based Systems")
_PASSTHROUGH = sources.fabric_guide("Full Passthrough Virtualization Model")
_AVAILABILITY = sources.fabric_guide("Supported High Availability Modes")
_DRIVER_LIST = sources.kernel_modules("src/nvidia/generated/g_nv_name_released.h")
_KUBEVIRT_GRACE = sources.kubevirt("pkg/util/hardware/grace.go")
_NO_ROW = "has {unknown}, which is not in gpu-fabric's table of GPUs"
_ONLY_A100 = "has disable-switch, which Fabric Manager acts on only on an HGX A100"
_NOT_AS_GRACE = "gives the guest no SMMUv3, 64-bit PCI hole or NUMA nodes for the GPU's memory"
_NEEDS_IDS = f"must name the GPU, or KubeVirt does not know it for Grace's and {_NOT_AS_GRACE}; add its ID"

ROWS = (
    works(
        "gpus-on-the-host",
        When(binder=("none",), mode=("full-passthrough", "vgpu"), board=(UNKNOWN, *_CARDS, *_HGX, *_GRACE)),
        "The GPUs stay on NVIDIA's driver",
        _DRIVER_LIST,
    ),
    works(
        "cards",
        When(binder=("agent", "publisher"), mode=("full-passthrough",), board=(UNKNOWN, *_CARDS)),
        "A VM gets each card whole",
        sources.KUBEVIRT_DEVICES,
    ),
    works(
        "whole-board",
        When(binder=("agent",), mode=("full-passthrough",), board=_HGX, without=(Trait.CONTAINER_GPUS,)),
        "A VM gets every GPU and NVSwitch, and runs Fabric Manager",
        _PASSTHROUGH,
    ),
    Row(
        "kata-a100-board",
        "needs",
        When(workload=("kata",), binder=("agent",), mode=("full-passthrough",), board=(hardware.HGX_A100,)),
        "workload",
        "starts no pod with an HGX A100's six NVSwitches: the init of Kata's NVIDIA guest knows only four, and "
        "panics; use a guest with an NVRC after v0.1.5, pods with one GPU, or the workload kubevirt",
        (Source("NVIDIA/nvrc", "v0.1.5 and 00039a18", "src/mode.rs"), sources.kata("versions.yaml")),
        need="a guest that knows the board",
        check=Check.SHOWN,
    ),
    Row(
        "part-of-a-board",
        "needs",
        When(binder=("agent",), mode=("full-passthrough",), board=_HGX, without=(Trait.POLICY, Trait.CONTAINER_GPUS)),
        "fabricManager.mode",
        hardware.PART_OF_BOARD_WARNING,
        (_PASSTHROUGH,),
        need="the whole board in one VM",
        met_by=Trait.WHOLE_BOARD,
    ),
    Row(
        "full-passthrough-policy",
        "needs",
        When(binder=("agent",), mode=("full-passthrough",), having=(Trait.POLICY,), without=(Trait.CONTAINER_GPUS,)),
        "fabricManager.mode",
        hardware.PART_OF_BOARD_WARNING,
        (_PASSTHROUGH,),
        need="the whole board in one VM",
        met_by=Trait.WHOLE_BOARD,
        accepted_as="part-of-a-board",
    ),
    Row(
        "container-gpus-on-a-board",
        "cannot",
        When(binder=("agent",), mode=("full-passthrough",), board=_HGX, having=(Trait.CONTAINER_GPUS,)),
        "containerGpus",
        "cannot split an HGX board in the mode full-passthrough, where the NVSwitches serve either the host or one "
        "VM; set fabricManager.mode to shared-nvswitch",
        (_PASSTHROUGH,),
        check=Check.SHOWN,
    ),
    Row(
        "dra-without-partitions",
        "needs",
        When(binder=("publisher",), mode=("full-passthrough",), board=_HGX),
        "fabricManager.mode",
        "leaves the NVSwitches on the host, so VMs get no NVLink; use shared-nvswitch",
        (_PASSTHROUGH, sources.DRA_DISCOVERY),
        need="shared mode, for NVLink",
    ),
    Row(
        "shared-mode",
        "needs",
        When(mode=("shared-nvswitch",), board=(UNKNOWN, *_HGX_AFTER_A100)),
        "fabricManager.mode",
        "needs a board of eight: one of four GPUs has the same IDs and no switch",
        (_SYSTEMS, sources.unconfirmed("that boards of four have the same IDs")),
        need="NVSwitches",
        previewed=False,
        reported_as="NoNvSwitch",
    ),
    Row(
        "shared-mode-a100",
        "cannot",
        When(mode=("shared-nvswitch",), board=(hardware.HGX_A100,)),
        "fabricManager.mode",
        f"cannot work on HGX A100 (devices.ids): {hardware.A100_REFUSAL}",
        (sources.fabric_guide("What is Fabric Manager?"), sources.unconfirmed("what an A100 needs at activation")),
        reported_as="UnsupportedBoard",
        once_accepted=True,
    ),
    Row(
        "shared-mode-no-switch",
        "cannot",
        When(mode=("shared-nvswitch",), board=(*_CARDS, "Grace Hopper")),
        "fabricManager.mode",
        "needs NVSwitches, which {unswitched} (devices.ids) never has; use mode full-passthrough",
        (_SYSTEMS,),
        reported_as="NoNvSwitch",
        once_accepted=True,
    ),
    Row(
        "shared-mode-rack",
        "needs",
        When(mode=("shared-nvswitch",), board=("Grace Blackwell",)),
        "fabricManager.mode",
        "needs NVSwitches in the node, and a rack has them in trays of their own; use mode full-passthrough",
        (_SYSTEMS,),
        need="NVSwitches",
        reported_as="NoNvSwitch",
    ),
    Row(
        "shared-mode-unknown-id",
        "needs",
        When(mode=("shared-nvswitch",), having=(Trait.UNKNOWN_ID,)),
        "devices.ids",
        f"{_NO_ROW}, so only the node can tell whether it has NVSwitches",
        (_SYSTEMS,),
        need="NVSwitches",
        reported_as="NoNvSwitch",
    ),
    Row(
        "driver-too-old",
        "cannot",
        When(having=(Trait.DRIVER_TOO_OLD,)),
        "fabricManager.driver.version",
        "is too old for the GPUs in devices.ids; use {oldest} or later",
        (
            sources.kernel_modules("src/nvidia/generated/g_hal_archimpl.h"),
            sources.fabric_guide("Minimum NVIDIA Driver/Fabric Manager Version"),
        ),
        check=Check.SHOWN,
        once_accepted=True,
    ),
    Row(
        "driver-unlisted",
        "needs",
        When(having=(Trait.DRIVER_UNLISTED,), without=(Trait.DRIVER_TOO_OLD,)),
        "fabricManager.driver.version",
        "may not run the GPUs in devices.ids, which it does not list; use {listed} or later",
        (_DRIVER_LIST,),
        need="a driver that runs the GPUs",
        reported_as="DriverTimeout",
    ),
    Row(
        "driver-unknown-id",
        "needs",
        When(having=(Trait.UNKNOWN_ID, Trait.PINNED_DRIVER)),
        "devices.ids",
        f"{_NO_ROW}, so its oldest driver is not checked; see that fabricManager.driver.version runs it",
        (_DRIVER_LIST,),
        need="a driver that runs the GPUs",
        reported_as="DriverTimeout",
    ),
    Row(
        "disable-switch-shared",
        "needs",
        When(mode=("shared-nvswitch",), having=(Trait.DISABLES_SWITCH,)),
        "fabricManager.failureModes",
        f"{_ONLY_A100}, and shared mode runs on none; remove it",
        (_AVAILABILITY,),
        need="an HGX A100",
    ),
    Row(
        "disable-switch-board",
        "needs",
        When(
            mode=("full-passthrough", "vgpu"),
            board=(*_CARDS, *_HGX_AFTER_A100, *_GRACE),
            having=(Trait.DISABLES_SWITCH,),
            without=(Trait.A100,),
        ),
        "fabricManager.failureModes",
        f"{_ONLY_A100}; remove it",
        (_AVAILABILITY,),
        need="an HGX A100",
        check=Check.SHOWN,
    ),
    Row(
        "disable-switch-vgpu",
        "needs",
        When(mode=("vgpu",), having=(Trait.DISABLES_LOST_SWITCH,)),
        "fabricManager.failureModes",
        "has disable-switch for nvswitch or trunkLink, which the mode vgpu does not support; remove it",
        (_AVAILABILITY,),
        need="another mode",
    ),
    Row(
        "grace-module",
        "needs",
        When(binder=("agent", "publisher"), board=_GRACE),
        "devices",
        "takes a Grace GPU, whose memory a guest reaches only through nvgrace_gpu_vfio_pci; install that module",
        (sources.GRACE_MODULE,),
        need="nvgrace_gpu_vfio_pci",
        previewed=False,
        check=Check.GRACE_MODULE,
    ),
    Row(
        "grace-by-dra",
        "needs",
        When(workload=("kubevirt",), publisher=("dra", "gpu-fabric-dra"), board=_GRACE),
        "dra.enabled",
        f"hides from KubeVirt that the GPU is Grace's, so it {_NOT_AS_GRACE}; use the device plugin",
        (_KUBEVIRT_GRACE, sources.kubevirt("pkg/virt-handler/options.go")),
        need="the device plugin",
        check=Check.SHOWN,
    ),
    Row(
        "grace-cpu-without-ids",
        "needs",
        When(workload=("kubevirt",), publisher=("device-plugin",), having=(Trait.GRACE_CPU,), without=(Trait.IDS,)),
        "devices.ids",
        _NEEDS_IDS,
        (sources.kubevirt("pkg/virt-handler/options.go"),),
        need="devices.ids",
    ),
    Row(
        "grace-gpus-without-ids",
        "needs",
        When(workload=("kubevirt",), publisher=("device-plugin",), board=_GRACE, without=(Trait.IDS, Trait.GRACE_CPU)),
        "devices.ids",
        _NEEDS_IDS,
        (sources.kubevirt("pkg/virt-handler/options.go"),),
        need="devices.ids",
        check=Check.SHOWN,
    ),
    Row(
        "grace-kubevirt",
        "needs",
        When(workload=("kubevirt",), publisher=("device-plugin",), having=(Trait.KUBEVIRT_GRACE, Trait.IDS)),
        "devices.ids",
        "needs KubeVirt 1.9 with Grace's feature gates and the el10 launcher image, and a static CPU policy",
        (
            sources.kubevirt("pkg/virt-api/webhooks/validating-webhook/admitters/grace_io_virtualization.go"),
            sources.kubevirt("pkg/virt-config/featuregate/active.go"),
            sources.kubevirt("hack/rpm-deps.sh"),
        ),
        need="KubeVirt 1.9 set up for Grace",
        previewed=False,
        reported_as="GraceGatesMissing",
    ),
    Row(
        "grace-unknown-to-kubevirt",
        "needs",
        When(workload=("kubevirt",), publisher=("device-plugin",), having=(Trait.OTHER_GRACE, Trait.IDS)),
        "devices.ids",
        f"has a Grace GPU that KubeVirt 1.9 does not know, so it {_NOT_AS_GRACE}; check that your KubeVirt does",
        (_KUBEVIRT_GRACE,),
        need="a KubeVirt that knows the GPU",
    ),
)

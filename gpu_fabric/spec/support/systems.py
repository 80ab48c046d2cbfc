"""The rows for each operating system and what runs on it."""

from gpu_fabric.spec import needs
from gpu_fabric.spec.support import sources
from gpu_fabric.spec.support.row import Check, Row, Source, When, works
from gpu_fabric.spec.support.setup import UNKNOWN, Trait

_NO_DRA = "has no DRA driver of its own"
_DRA_SWITCH = Source(
    "bottlerocket-os/bottlerocket", "576d0937", "sources/settings-migrations/v1.66.0/kubelet-dra-drivers-nvidia-enabled"
)
_DRA_VARIANTS = tuple(
    Source("bottlerocket-os/bottlerocket", "0b50a34a", f"variants/aws-k8s-{minor}-nvidia/Cargo.toml")
    for minor in ("1.33", "1.34")
)
_TALOS_MODULES = sources.talos("hack/modules-arm64.txt")
_TALOS_GRACE = "needs the module nvgrace_gpu_vfio_pci for passthrough, which Talos lacks; use ubuntu or rhel"
_TALOS_LIBRARIES = (
    Source("siderolabs/extensions", "v1.12.11", "nvidia-gpu/nvidia-container-toolkit/nvidia-pkgs/production/pkg.yaml"),
    Source("siderolabs/extensions", "v1.13.0", "misc/glibc/pkg.yaml"),
    sources.dra_driver("hack/kubelet-plugin-prestart.sh"),
)
_ELSEWHERE = "keeps NVIDIA's libraries in /usr/local/glibc, where the DRA driver does not look"

ROWS = (
    works(
        "containers",
        When(
            system=(UNKNOWN, "bottlerocket", "talos", "ubuntu", "rhel", "al2023", "openshift"), workload=("container",)
        ),
        "The system needs only NVIDIA's driver and a container runtime that passes GPUs on",
        sources.NVIDIA_PLUGIN,
    ),
    works(
        "kubevirt",
        When(system=(UNKNOWN, "talos", "ubuntu", "rhel", "al2023", "openshift"), workload=("kubevirt",)),
        "KubeVirt brings its own QEMU, and takes only KVM and vfio from the host",
        sources.kubevirt("pkg/virt-handler/device-manager/device_controller.go"),
    ),
    works(
        "kata",
        When(system=(UNKNOWN, "ubuntu", "rhel", "al2023", "openshift"), workload=("kata",)),
        "kata-deploy installs the runtime on the host",
        sources.kata("tools/packaging/kata-deploy"),
    ),
    Row(
        "kubevirt-on-bottlerocket",
        "needs",
        When(system=("bottlerocket",), workload=("kubevirt",)),
        "nodeImage.os",
        "forbids the relabelling of /dev/net/tun without which KubeVirt's virt-handler stops, so no VM starts; "
        "use al2023, or a virt-handler or SELinux policy of your own",
        (sources.kubevirt("cmd/virt-handler/virt-handler.go"), sources.core_kit("packages/selinux-policy/rules.cil")),
        need="a patched virt-handler",
        check=Check.SELINUX,
    ),
    Row(
        "kata-on-bottlerocket",
        "needs",
        When(system=("bottlerocket",), workload=("kata",)),
        "nodeImage.os",
        "has no Kata in its images; use al2023, or a variant of your own",
        (sources.BOTTLEROCKET_STANDARD, sources.BOTTLEROCKET_NVIDIA),
        need="a variant with Kata",
        check=Check.SHOWN,
    ),
    Row(
        "kata-on-talos",
        "needs",
        When(system=("talos",), workload=("kata",)),
        "nodeImage.os",
        "has a Kata extension without the NVIDIA runtime classes and their guest; "
        "use another system, or an extension of your own",
        (sources.extensions("container-runtime/kata-containers/10-kata-containers.part"),),
        need="Kata's NVIDIA classes",
        check=Check.SHOWN,
    ),
    Row(
        "bottlerocket-container-gpus",
        "needs",
        When(system=("bottlerocket",), having=(Trait.CONTAINER_GPUS,)),
        "containerGpus",
        "needs CDI files for the containers' share alone, and Bottlerocket writes its own once, at boot, for every "
        "GPU; use al2023, or a pool for each workload",
        (
            Source(
                "bottlerocket-os/bottlerocket-core-kit",
                "12ae0981",
                "packages/nvidia-container-toolkit/generate-cdi-specs.service",
            ),
        ),
        need="CDI files that follow the split",
    ),
    Row(
        "bottlerocket-dra-variant",
        "cannot",
        When(system=("bottlerocket",), publisher=("host-dra",), having=(Trait.VARIANT_BEFORE_DRA,)),
        "nodeImage.variant",
        f"{_NO_DRA}; use a variant for Kubernetes 1.34 (Bottlerocket 1.66.0) or later, or the device plugin",
        (_DRA_SWITCH, *_DRA_VARIANTS),
    ),
    Row(
        "bottlerocket-own-dra-variant",
        "cannot",
        When(system=("bottlerocket",), publisher=("gpu-fabric-dra",), having=(Trait.VARIANT_BEFORE_DRA,)),
        "nodeImage.variant",
        "has a kubelet from before DRA's stable API; use a variant for Kubernetes 1.34 or later, or the device plugin",
        _DRA_VARIANTS,
    ),
    Row(
        "bottlerocket-dra-release",
        "cannot",
        When(system=("bottlerocket",), publisher=("host-dra",), before=needs.BOTTLEROCKET_DRA_SWITCH),
        "nodeImage.version",
        f"{_NO_DRA}; use Bottlerocket 1.66.0 or later",
        (_DRA_SWITCH,),
    ),
    Row(
        "bottlerocket-plugin-switch",
        "cannot",
        When(
            system=("bottlerocket",),
            publisher=("device-plugin", "gpu-fabric-dra", "dra", "none"),
            before=needs.BOTTLEROCKET_PLUGIN_SWITCH,
            having=(Trait.NVIDIA_VARIANT,),
        ),
        "nodeImage.version",
        "cannot turn off the image's own NVIDIA device plugin; use Bottlerocket 1.63.0 or later",
        (Source("Amazon EKS user guide", "online edition", "device-management-nvidia-dra-device-plugin"),),
    ),
    *(
        Row(
            name,
            "cannot",
            when,
            "nodeImage.version",
            "lacks the settings for loading kernel modules at boot; use Bottlerocket 1.16.0 or later",
            (sources.bottlerocket("Release.toml"),),
        )
        for name, when in {
            "bottlerocket-modules": When(
                system=("bottlerocket",), before=needs.BOTTLEROCKET_MODULE_AUTOLOAD, without=(Trait.NVIDIA_VARIANT,)
            ),
            "bottlerocket-nvidia-modules": When(
                system=("bottlerocket",), publisher=("host-device-plugin",), before=needs.BOTTLEROCKET_MODULE_AUTOLOAD
            ),
        }.items()
    ),
    Row(
        "talos-dra-libraries",
        "cannot",
        When(system=("talos",), publisher=("dra",), before=(1, 13), without=(Trait.OWN_DRA_FILES,)),
        "nodeImage.version",
        f"{_ELSEWHERE}, so it waits for ever; use Talos 1.13 or later, or the device plugin",
        _TALOS_LIBRARIES,
        check=Check.SHOWN,
        once_accepted=True,
    ),
    Row(
        "talos-dra-own-files",
        "needs",
        When(system=("talos",), publisher=("dra",), before=(1, 13), having=(Trait.OWN_DRA_FILES,)),
        "nodeImage.version",
        f"{_ELSEWHERE}; check that your dra.image or dra.driverRoot finds them, or use Talos 1.13 or later",
        _TALOS_LIBRARIES,
        need="a DRA driver that finds the libraries",
        reported_as="PublisherNotReady",
    ),
    Row(
        "talos-nvlink5",
        "cannot",
        When(
            system=("talos",), board=("HGX B200", "HGX B300"), before=needs.TALOS_IB_UMAD, having=(Trait.SETS_FABRIC,)
        ),
        "nodeImage.version",
        "has no module ib_umad, through which Fabric Manager reaches this board's switches; use Talos 1.11 or later",
        (
            Source("siderolabs/talos", "v1.10.0 and v1.11.0", "hack/modules-amd64.txt"),
            sources.extensions("nvidia-gpu/nvidia-fabricmanager/nvidia-fabricmanager-wrapper/main.go"),
        ),
        check=Check.SHOWN,
        once_accepted=True,
    ),
    Row(
        "talos-grace",
        "cannot",
        When(system=("talos",), binder=("agent", "publisher"), having=(Trait.GRACE_CPU,)),
        "nodeImage.cpu",
        _TALOS_GRACE,
        (_TALOS_MODULES, sources.GRACE_MODULE),
    ),
    Row(
        "talos-grace-gpus",
        "cannot",
        When(
            system=("talos",),
            binder=("agent", "publisher"),
            board=("Grace Hopper", "Grace Blackwell"),
            without=(Trait.GRACE_CPU,),
        ),
        "devices.ids",
        _TALOS_GRACE,
        (_TALOS_MODULES, sources.GRACE_MODULE),
        check=Check.SHOWN,
        once_accepted=True,
    ),
    Row(
        "bottlerocket-grace",
        "needs",
        When(system=("bottlerocket",), binder=("agent", "publisher"), having=(Trait.GRACE_CPU,)),
        "nodeImage.cpu",
        "needs the module nvgrace_gpu_vfio_pci, which Bottlerocket's kernel 6.12 lacks; check that your build has it",
        (sources.kernel_kit("000638e3", "packages/kernel-6.12/config-full-bottlerocket-aarch64"), sources.GRACE_MODULE),
        need="nvgrace_gpu_vfio_pci",
        check=Check.GRACE_MODULE,
    ),
)

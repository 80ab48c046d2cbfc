"""The rows for each source of NVIDIA's driver and Fabric Manager."""

from collections.abc import Iterator
from dataclasses import replace

from gpu_fabric.spec.support import sources
from gpu_fabric.spec.support.row import Check, Row, Source, When, works
from gpu_fabric.spec.support.setup import UNKNOWN, Trait

_BUILT = sources.driver_container("Makefile")
_RHEL = sources.driver_container("rhel9/nvidia-driver")
_BOTTLEROCKET_CONFIG = sources.kernel_kit("bce950e0", "packages/kmod-6.1-nvidia-r595/nvidia-fabricmanager.cfg")
_VGPU = sources.fabric_guide("Preparing the vGPU Host")
_OPERATOR = sources.gpu_operator("controllers/object_controls.go")


def _fixed_by_the_system(name: str, system: When, why: str, *read_in: Source) -> Iterator[Row]:
    """The rows of a system that leaves no say in its driver. At most one of them matches a pool."""
    when = replace(system, having=(*system.having, Trait.SETS_FABRIC))
    plain = replace(when, mode=("full-passthrough",))
    for suffix, matching, key, text in (
        (
            "mode",
            replace(when, mode=("shared-nvswitch", "vgpu")),
            "fabricManager.mode",
            f"cannot be set: {why}; use full-passthrough, or another nodeImage.os",
        ),
        (
            "driver",
            replace(plain, source=("container", "gpu-operator")),
            "fabricManager.driver",
            f"cannot be deployed: {why}; remove it",
        ),
        (
            "config",
            replace(plain, source=("host",), having=(*when.having, Trait.FABRIC_CONFIG)),
            "fabricManager",
            f"cannot set {{config}}: {why}; remove those settings",
        ),
    ):
        yield Row(f"{name}-{suffix}", "cannot", matching, key, text, read_in, check=Check.SHOWN)


ROWS = (
    works(
        "no-driver",
        When(without=(Trait.NEEDS_DRIVER,)),
        "The GPUs stay on vfio, and the guest brings the driver and Fabric Manager",
        sources.fabric_guide("Full Passthrough Virtualization Model"),
    ),
    works(
        "host-driver",
        When(system=(UNKNOWN, "talos", "ubuntu", "rhel", "openshift"), source=("host",), having=(Trait.NEEDS_DRIVER,)),
        "You install the driver in the node image; on Talos the schematic names its extensions",
        sources.fabric_guide("Getting Started with Fabric Manager"),
        sources.extensions("nvidia-gpu"),
    ),
    works(
        "nvidia-variant",
        When(system=("bottlerocket", "al2023"), source=("host",), having=(Trait.NEEDS_DRIVER, Trait.NVIDIA_VARIANT)),
        "The image has the driver and Fabric Manager",
        _BOTTLEROCKET_CONFIG,
        sources.AL2023_NVIDIA,
    ),
    works(
        "driver-container",
        When(system=(UNKNOWN, "ubuntu", "rhel"), source=("container",), having=(Trait.NEEDS_DRIVER,)),
        "NVIDIA builds an image for Ubuntu, RHEL and Rocky Linux",
        _BUILT,
    ),
    works(
        "own-driver-image",
        When(system=("al2023", "openshift"), source=("container",), having=(Trait.OWN_DRIVER_IMAGE,)),
        "Your image must have the entry point of NVIDIA's, and find the kernel's headers itself",
        _RHEL,
    ),
    works(
        "openshift-mirror",
        When(system=("openshift",), source=("container",), having=(Trait.PACKAGE_MIRROR,)),
        "Your mirror must have the packages of the nodes' kernel",
        _RHEL,
    ),
    works(
        "operator-driver",
        When(
            system=(UNKNOWN, "ubuntu", "rhel", "openshift"),
            binder=("publisher", "none"),
            mode=("full-passthrough", "shared-nvswitch"),
            source=("gpu-operator",),
        ),
        "The operator deploys the driver, and we set Fabric Manager's variables, which images since August 2026 read",
        _OPERATOR,
        _RHEL,
    ),
    Row(
        "standard-variant",
        "needs",
        When(
            system=("bottlerocket", "al2023"),
            source=("host",),
            having=(Trait.NEEDS_DRIVER,),
            without=(Trait.NVIDIA_VARIANT,),
        ),
        "nodeImage.variant",
        "has no NVIDIA driver, which this pool needs; use an NVIDIA variant, unless your own build adds one",
        (sources.BOTTLEROCKET_STANDARD, sources.AL2023_NVIDIA),
        need="NVIDIA's driver",
    ),
    *_fixed_by_the_system(
        "talos",
        When(system=("talos",)),
        "Talos' extension keeps Fabric Manager's configuration out of our reach, and no pod there may load a driver",
        sources.extensions("nvidia-gpu/nvidia-fabricmanager/production/pkg.yaml"),
        sources.talos("pkg/machinery/constants/constants.go"),
    ),
    *_fixed_by_the_system(
        "bottlerocket-nvidia",
        When(system=("bottlerocket",), having=(Trait.NVIDIA_VARIANT,)),
        "Bottlerocket's NVIDIA variants bring their own driver and fix Fabric Manager's configuration",
        _BOTTLEROCKET_CONFIG,
    ),
    *_fixed_by_the_system(
        "bottlerocket-standard",
        When(system=("bottlerocket",), without=(Trait.NVIDIA_VARIANT,)),
        "Bottlerocket's standard variants have no NVIDIA driver, and NVIDIA has no driver image for them",
        sources.BOTTLEROCKET_STANDARD,
        _BUILT,
    ),
    Row(
        "al2023-driver-container",
        "cannot",
        When(system=("al2023",), source=("container",), having=(Trait.SETS_FABRIC,), without=(Trait.OWN_DRIVER_IMAGE,)),
        "fabricManager.driver",
        "cannot be deployed: NVIDIA builds no driver image for Amazon Linux; "
        "remove it and use nodeImage.variant nvidia, or give your own build as image",
        (_BUILT,),
        check=Check.SHOWN,
        once_accepted=True,
    ),
    Row(
        "al2023-operator",
        "needs",
        When(system=("al2023",), source=("gpu-operator",), having=(Trait.SETS_FABRIC,)),
        "fabricManager.driver.source",
        "finds no driver image for Amazon Linux, unless you give the operator your own; "
        "use source host and nodeImage.variant nvidia",
        (_BUILT, _OPERATOR),
        need="a driver image of your own",
        reported_as="DriverTimeout",
    ),
    Row(
        "openshift-driver-container",
        "needs",
        When(
            system=("openshift",),
            source=("container",),
            having=(Trait.SETS_FABRIC,),
            without=(Trait.OWN_DRIVER_IMAGE, Trait.PACKAGE_MIRROR),
        ),
        "fabricManager.driver",
        "has no Driver Toolkit beside it, so it builds only on nodes with a Red Hat entitlement, which NVIDIA no "
        "longer supports on OpenShift; give your own build as image, a mirror as repoConfigMap, or entitle the nodes",
        (_RHEL, _OPERATOR, Source("NVIDIA/cloud-native-docs", "da9fb790", "openshift/appendix-ocp.rst")),
        need="a Red Hat entitlement",
        check=Check.ENTITLEMENT,
    ),
    Row(
        "rhel-driver-container",
        "needs",
        When(
            system=(UNKNOWN, "rhel"),
            source=("container",),
            having=(Trait.HOST_SUBSCRIPTION,),
        ),
        "fabricManager.driver",
        "takes the kernel's packages from Red Hat's subscribed repositories; "
        "register the node with subscription-manager, or name a mirror in repoConfigMap",
        (_RHEL,),
        need="a Red Hat entitlement",
        previewed=False,
        check=Check.ENTITLEMENT,
    ),
    Row(
        "operator-with-our-binder",
        "cannot",
        When(binder=("agent",), source=("gpu-operator",)),
        "fabricManager.driver.source",
        "cannot serve a pool that our agent binds, since the operator's driver pod takes every GPU off vfio when "
        "it starts; use source host or container, or publish through DRA",
        (sources.driver_manager("cmd/driver-manager/main.go"),),
    ),
    Row(
        "operator-vgpu",
        "cannot",
        When(mode=("vgpu",), source=("gpu-operator",)),
        "fabricManager.driver.source",
        "cannot serve the mode vgpu: a vGPU node gets the operator's vGPU manager in place of its driver pod, and "
        "that image has no Fabric Manager; use source host, or container with your own image",
        (sources.gpu_operator("controllers/state_manager.go"), sources.driver_container("vgpu-manager")),
        once_accepted=True,
    ),
    Row(
        "host-vgpu",
        "needs",
        When(mode=("vgpu",), source=("host",)),
        "fabricManager.mode",
        "needs NVIDIA's vGPU host driver, and Fabric Manager and its SDK in the same version; install them",
        (_VGPU,),
        need="vGPU host driver",
        previewed=False,
    ),
    Row(
        "al2023-nvidia-vgpu",
        "needs",
        When(system=("al2023",), mode=("vgpu",), source=("host",), having=(Trait.NVIDIA_VARIANT,)),
        "nodeImage.variant",
        "has drivers for bare metal and for guests, and no vGPU manager; replace them in a build of your own",
        (sources.AL2023_NVIDIA, _VGPU),
        need="vGPU host driver",
    ),
    Row(
        "public-driver-vgpu",
        "needs",
        When(mode=("vgpu",), source=("container",), without=(Trait.OWN_DRIVER_IMAGE,)),
        "fabricManager.driver",
        "names NVIDIA's public driver, which has no vGPU manager; give your own build as image",
        (sources.driver_container("vgpu-manager"),),
        need="a vGPU manager",
    ),
)

"""The upstream projects that the table cites, each at the version that was read."""

from functools import partial

from gpu_fabric.spec.support.row import Source

bottlerocket = partial(Source, "bottlerocket-os/bottlerocket", "91632ff5")
core_kit = partial(Source, "bottlerocket-os/bottlerocket-core-kit", "a10182f9")
dra_driver = partial(Source, "kubernetes-sigs/dra-driver-nvidia-gpu", "95932046")
driver_container = partial(Source, "NVIDIA/gpu-driver-container", "06a208c")
driver_manager = partial(Source, "NVIDIA/k8s-driver-manager", "v0.12.0")
extensions = partial(Source, "siderolabs/extensions", "26822f5")
fabric_guide = partial(Source, "NVIDIA's Fabric Manager user guide", "online edition")
gpu_operator = partial(Source, "NVIDIA/gpu-operator", "a22dbf671")
kata = partial(Source, "kata-containers/kata-containers", "7c6ba40")
kernel_kit = partial(Source, "bottlerocket-os/bottlerocket-kernel-kit")
kernel_modules = partial(Source, "NVIDIA/open-gpu-kernel-modules", "515.43.04 to 595.45.04")
kubevirt = partial(Source, "kubevirt/kubevirt", "v1.9.0")
talos = partial(Source, "siderolabs/talos", "ad8823176")
unconfirmed = partial(Source, "No source could be had", "unconfirmed")

AL2023_NVIDIA = Source("awslabs/amazon-eks-ami", "03dc33a6", "templates/al2023/provisioners/install-nvidia-driver.sh")
BOTTLEROCKET_NVIDIA = Source("bottlerocket-os/bottlerocket", "4bd6d8da", "variants/aws-k8s-1.37-nvidia/Cargo.toml")
BOTTLEROCKET_STANDARD = Source("bottlerocket-os/bottlerocket", "d201e23f", "variants/aws-k8s-1.37/Cargo.toml")
DRA_PREREQUISITES = dra_driver("site/content/docs/prerequisites.md")
DRA_VFIO = dra_driver("cmd/gpu-kubelet-plugin/vfio-device.go")
DRA_DISCOVERY = dra_driver("cmd/gpu-kubelet-plugin/nvlib.go")
DRA_0_4_VFIO = Source("kubernetes-sigs/dra-driver-nvidia-gpu", "v0.4.1", "cmd/gpu-kubelet-plugin/vfio-device.go")
GRACE_MODULE = Source("torvalds/linux", "701ab935", "drivers/vfio/pci/nvgrace-gpu/Kconfig")
KATA_COLD_PLUG = kata("src/runtime/pkg/containerd-shim-v2/device_cold_plug.go")
KUBEVIRT_DEVICES = kubevirt("pkg/virt-launcher/virtwrap/device/hostdevice/addresspool.go")
NVIDIA_PLUGIN = Source("NVIDIA/k8s-device-plugin", "v0.20.0", "README.md")

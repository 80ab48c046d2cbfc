# KubeVirt VMs on HGX boards, through NVIDIA's DRA driver. Each VM gets one NVLink partition.
# The nodes have NVIDIA's driver and Fabric Manager installed.
# Needs Kubernetes 1.34.2 and KubeVirt 1.8.3; and on each node NVSwitches, fuser (psmisc), the module vfio_pci,
# and idle GPUs on nvidia.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: shared-nvswitch
      devicePlugin:
        enabled: false
      dra:
        enabled: true

# KubeVirt VMs on HGX boards, through NVIDIA's DRA driver. Each VM gets one NVLink partition.
# The nodes have NVIDIA's driver and Fabric Manager installed.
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

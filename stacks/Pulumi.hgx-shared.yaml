# HGX boards shared between VMs of 1, 2, 4 or 8 GPUs, each with NVLink.
# The node image has no NVIDIA driver: gpu-fabric deploys it, with Fabric Manager.
# Needs boards of eight GPUs, which have NVSwitches.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: shared-nvswitch
        driver:
          version: "595.91.07"
          os: ubuntu24.04

# KubeVirt VMs on HGX boards with AMD CPUs, on Ubuntu with kubeadm. Each VM gets one NVLink partition.
# User data: gpu-fabric node-image stacks/Pulumi.ubuntu.yaml --user-data join.yaml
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
      nodeImage:
        os: ubuntu
        cpu: amd

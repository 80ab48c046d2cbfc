name: talos-vms
description: Talos nodes whose GPUs serve KubeVirt VMs
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
config:
  image:
    description: The gpu-fabric image
    default: registry.example.com/gpu-fabric:0.1.0

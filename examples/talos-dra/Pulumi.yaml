name: talos-dra
description: Talos nodes whose GPUs serve KubeVirt VMs through NVIDIA's DRA driver
runtime: python
config:
  image:
    description: The gpu-fabric image
    default: registry.example.com/gpu-fabric:0.1.0

# Needs boards of eight GPUs, which have NVSwitches.
name: gpu-fabric-yaml
description: HGX boards shared between VMs, declared in Pulumi YAML.
runtime: yaml

# With Pulumi 3.171 or later, run `pulumi install` in that folder first.
plugins:
  providers:
    - name: gpu-fabric
      path: ../../components

config:
  image:
    type: string
    default: registry.example.com/gpu-fabric:0.1.0

resources:
  gpus:
    type: gpu-fabric:GpuPassthroughCluster
    properties:
      image: ${image}
      pools:
        - name: hgx
          nodeSelector:
            example.com/pool: hgx
          fabricManager:
            mode: shared-nvswitch
          devicePlugin:
            partitions: [4, 2, 1, 1]

outputs:
  pools: ${gpus.pools}
  status: ${gpus.status}

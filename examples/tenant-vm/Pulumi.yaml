name: tenant-vm
description: A tenant's VM with GPUs of a pool that another stack declares.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
config:
  platform:
    type: string
    description: The stack that has the GpuPassthroughCluster, such as organization/gpu-fabric/prod.
  pool:
    type: string
    default: hgx
  gpus:
    type: integer
    default: 2
  namespace:
    type: string
    default: default

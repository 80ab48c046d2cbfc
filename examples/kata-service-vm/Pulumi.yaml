name: kata-service-vm
description: Fabric Manager in a Kata VM that holds a board's NVSwitches and no GPU.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
config:
  platform:
    type: string
    description: The stack that has the GpuPassthroughCluster, such as organization/gpu-fabric/kata.
  pool:
    type: string
    default: kata

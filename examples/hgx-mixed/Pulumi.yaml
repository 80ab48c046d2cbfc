# Needs boards of eight GPUs, which have NVSwitches, and NVIDIA's Container Toolkit as the RuntimeClass nvidia.
name: hgx-mixed
description: HGX nodes that give four GPUs to containers and four to KubeVirt VMs.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv

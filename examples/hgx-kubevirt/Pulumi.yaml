# Needs boards of eight GPUs, which have NVSwitches.
name: hgx-kubevirt
description: HGX nodes whose GPUs KubeVirt VMs get in NVLinked partitions of 1, 2, 4 or 8.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv

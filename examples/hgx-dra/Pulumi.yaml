# Needs Kubernetes 1.34.2, KubeVirt 1.8.3, and boards of eight GPUs, which have NVSwitches.
name: hgx-dra
description: HGX nodes whose NVLink partitions the scheduler itself chooses, through our DRA driver.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv

name: hgx-kubevirt
description: HGX nodes whose GPUs KubeVirt VMs get in NVLinked partitions of 1, 2, 4 or 8.
runtime: python

name: gpu-fabric
description: GPU passthrough hosts from configuration alone. Each stacks/Pulumi.<stack>.yaml is one kind of cluster.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
main: stacks/
stackConfigDir: stacks

name: gpu-fabric
description: GPU passthrough hosts from configuration alone. Each stacks/Pulumi.<stack>.yaml is one kind of cluster.
runtime: python
main: stacks/
stackConfigDir: stacks

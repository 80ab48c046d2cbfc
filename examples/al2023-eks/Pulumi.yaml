name: al2023-eks
description: One pool gives both the arguments of its EKS nodes and the objects in the cluster
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
config:
  image:
    description: The gpu-fabric image
    default: registry.example.com/gpu-fabric:0.1.0
  lookUp:
    description: Ask EC2 about the instance type and SSM for the release. Needs the aws extra and credentials
    type: boolean
    default: false

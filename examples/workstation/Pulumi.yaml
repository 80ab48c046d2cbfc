name: workstation
description: A workstation card, with its audio and USB functions, for one KubeVirt VM.
runtime:
  name: python
  options:
    toolchain: pip # or Pulumi finds this repository's uv.lock, and asks for uv
config:
  image:
    type: string
    description: The gpu-fabric image.
    default: registry.example.com/gpu-fabric:0.1.0

name: workstation
description: A workstation card, with its audio and USB functions, for one KubeVirt VM.
runtime: python
config:
  image:
    type: string
    description: The gpu-fabric image.
    default: registry.example.com/gpu-fabric:0.1.0

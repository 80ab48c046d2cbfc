# The nodes of `gpu-fabric lab up`: whole HGX boards for one VM each, and a workstation card.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
    - name: workstation
      nodeSelector:
        example.com/pool: workstation

# Fabric Manager in vGPU mode, on nodes whose image has NVIDIA's vGPU host driver.
# Creating and publishing virtual functions is left to other software.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: vgpu

# Half of each HGX board for containers, as nvidia.com/gpu, and the other half for KubeVirt VMs.
# The nodes have NVIDIA's driver, Fabric Manager and Container Toolkit installed.
# Needs NVSwitches, and NVIDIA's runtime as the default or in devicePlugin.runtimeClassName.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: shared-nvswitch
      containerGpus: 4

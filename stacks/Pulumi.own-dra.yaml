# KubeVirt VMs through our DRA driver: one NVLink partition of an HGX board each, or whole cards on Talos.
# The HGX nodes have NVIDIA's driver and Fabric Manager installed, and every container runtime has CDI on.
# Needs Kubernetes 1.34.2 and KubeVirt 1.8.3; and on each HGX node NVSwitches.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: hgx
      nodeSelector:
        example.com/pool: hgx
      fabricManager:
        mode: shared-nvswitch
      devicePlugin:
        enabled: false
      dra:
        enabled: true
        driver: gpu-fabric
    - name: rtx
      nodeSelector:
        example.com/pool: rtx
      nodeImage:
        os: talos
        version: "1.14"
      devicePlugin:
        enabled: false
      dra:
        enabled: true
        driver: gpu-fabric

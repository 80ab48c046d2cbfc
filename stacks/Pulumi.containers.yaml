# Ordinary GPU containers: one pool through NVIDIA's device plugin, and one through its DRA driver.
# The nodes have NVIDIA's driver installed, and those of the first pool its Container Toolkit too.
# The second needs Kubernetes 1.34.2, and idle GPUs on nvidia.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: inference
      nodeSelector:
        example.com/pool: inference
      workload: container
    - name: research
      nodeSelector:
        example.com/pool: research
      workload: container
      devicePlugin:
        enabled: false
      dra:
        enabled: true

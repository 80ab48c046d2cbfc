# Kata containers on EKS's Amazon Linux 2023, on g4dn.metal.
# User data: gpu-fabric node-image stacks/Pulumi.al2023.yaml
# Needs iommufd on the nodes, and before Kubernetes 1.34 the kubelet's gate KubeletPodResourcesGet.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: t4
      nodeSelector:
        example.com/pool: t4
      workload: kata
      nodeImage:
        os: al2023
        variant: standard
        cpu: intel

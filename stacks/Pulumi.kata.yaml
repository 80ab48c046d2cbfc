# Kata pods with whole GPUs, and with a board's NVSwitches on request. Install Kata with kata-deploy.
# Needs iommufd on the nodes, and before Kubernetes 1.34 the kubelet's gate KubeletPodResourcesGet.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: kata
      nodeSelector:
        example.com/pool: kata
      workload: kata

# Bottlerocket on EKS, whose own device plugin serves containers. For VMs, see Pulumi.al2023.yaml and Pulumi.ci.yaml.
# User data: gpu-fabric node-image stacks/Pulumi.bottlerocket.yaml
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: containers
      nodeSelector:
        example.com/pool: containers
      workload: container
      nodeImage:
        os: bottlerocket
        variant: aws-k8s-1.34-nvidia
        version: "1.66.0"

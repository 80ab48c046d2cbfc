# stacks/Pulumi.bottlerocket.yaml as the first release had it. Nodes that were made from it must keep their user data.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: vms
      nodeSelector:
        example.com/pool: vms
      nodeImage:
        os: bottlerocket
        variant: aws-k8s-1.34-nvidia
        version: "1.66.0"
        cpu: intel
    - name: containers
      nodeSelector:
        example.com/pool: containers
      workload: container
      nodeImage:
        os: bottlerocket
        variant: aws-k8s-1.34-nvidia
        version: "1.66.0"

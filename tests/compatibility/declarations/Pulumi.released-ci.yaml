# stacks/Pulumi.ci.yaml as the first release had it. Nodes that were made from it must keep their user data.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:timeoutSeconds: 1500
  gpu-fabric:pools:
    - name: metal
      nodeSelector:
        example.com/pool: metal
      nodeImage:
        os: bottlerocket
        variant: aws-k8s-1.34
        version: "1.66.0"
        cpu: intel

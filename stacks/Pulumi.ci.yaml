# Deployed by examples/ci/deploy.yaml, with its state in S3 and its secrets under KMS.
# `pulumi stack init` adds the key to this file, once: docs/how-to/gitops.md has the commands.
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:timeoutSeconds: 1500
  gpu-fabric:pools:
    - name: metal
      nodeSelector:
        example.com/pool: metal
      nodeImage:
        os: al2023
        variant: standard
        cpu: intel

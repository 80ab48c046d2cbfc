# KubeVirt VMs on Talos, with workstation cards. The nodes need no NVIDIA driver.
# Machine configuration patch: gpu-fabric node-image stacks/Pulumi.talos.yaml
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:pools:
    - name: rtx
      nodeSelector:
        example.com/pool: rtx
      nodeImage:
        os: talos
        version: "1.14"

# OpenShift Virtualization. Its operator owns the KubeVirt resource, so list the pool's resource in HyperConverged.
# MachineConfig and its pool: gpu-fabric node-image stacks/Pulumi.openshift.yaml | oc apply -f -
config:
  gpu-fabric:image: registry.example.com/gpu-fabric:0.1.0
  gpu-fabric:kubevirt:
    manage: false
  gpu-fabric:pools:
    - name: l40s
      nodeSelector:
        example.com/pool: l40s
      nodeImage:
        os: openshift
        version: "4.21"

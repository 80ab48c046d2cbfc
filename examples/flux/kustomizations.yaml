# Flux, for a repository that holds what `gpu-fabric render cluster.yaml --output-dir gpus` wrote.
# Flux applies these in order, but does not order deletions: delete the last one first, and wait until it has gone.
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: gpu-fabric-crds, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./gpus/crds
  interval: 10m
  prune: true
  deletionPolicy: WaitForTermination
  wait: true
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: gpu-fabric-installation, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./gpus/installation
  interval: 10m
  prune: true
  deletionPolicy: WaitForTermination
  wait: true
  dependsOn: [{name: gpu-fabric-crds}]
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: gpu-fabric-pools, namespace: flux-system}
spec:
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./gpus/pools
  interval: 10m
  prune: true
  deletionPolicy: WaitForTermination
  timeout: 1h # a deletion waits for running VMs
  dependsOn: [{name: gpu-fabric-installation}]

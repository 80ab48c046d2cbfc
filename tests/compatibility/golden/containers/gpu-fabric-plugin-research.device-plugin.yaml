selector:
  matchLabels: {app.kubernetes.io/name: gpu-fabric-plugin-research}
template:
  metadata:
    annotations: {gpu-fabric.io/revision: c1fa83b0361a2bee}
    labels: {app.kubernetes.io/component: device-plugin, app.kubernetes.io/name: gpu-fabric-plugin-research, app.kubernetes.io/part-of: gpu-fabric}
  spec:
    automountServiceAccountToken: false
    containers:
    - env:
      - {name: FAIL_ON_INIT_ERROR, value: 'true'}
      image: nvcr.io/nvidia/k8s-device-plugin:v0.20.0
      imagePullPolicy: IfNotPresent
      name: device-plugin
      resources:
        requests: {cpu: 10m, memory: 32Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
        seLinuxOptions: {type: spc_t}
      volumeMounts:
      - {mountPath: /var/lib/kubelet/device-plugins, name: sockets}
    nodeSelector: {gpu-fabric.io/publisher: gpu-fabric-plugin-research}
    priorityClassName: system-node-critical
    serviceAccountName: gpu-fabric-plugin-research
    tolerations:
    - {operator: Exists}
    volumes:
    - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
      name: sockets
updateStrategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  type: RollingUpdate

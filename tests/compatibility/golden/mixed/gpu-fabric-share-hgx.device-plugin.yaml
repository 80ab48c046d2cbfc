selector:
  matchLabels: {app.kubernetes.io/name: gpu-fabric-share-hgx}
template:
  metadata:
    annotations: {gpu-fabric.io/revision: cf7a001e5772e36f}
    labels: {app.kubernetes.io/component: device-plugin, app.kubernetes.io/name: gpu-fabric-share-hgx, app.kubernetes.io/part-of: gpu-fabric}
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
      - {mountPath: /etc/container-gpus.json, name: gate, readOnly: true}
    nodeSelector: {gpu-fabric.io/publisher: gpu-fabric-share-hgx}
    priorityClassName: system-node-critical
    serviceAccountName: gpu-fabric-share-hgx
    tolerations:
    - {operator: Exists}
    volumes:
    - hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
      name: sockets
    - hostPath: {path: /var/run/gpu-fabric/container-gpus.json, type: File}
      name: gate
updateStrategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  type: RollingUpdate

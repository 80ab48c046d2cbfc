selector:
  matchLabels: {app.kubernetes.io/name: gpu-fabric-dra-hgx}
template:
  metadata:
    annotations: {gpu-fabric.io/revision: 5d596bead3de0633}
    labels: {app.kubernetes.io/component: dra-driver, app.kubernetes.io/name: gpu-fabric-dra-hgx, app.kubernetes.io/part-of: gpu-fabric}
  spec:
    containers:
    - command: [/usr/bin/gpu-kubelet-plugin, -v, '4']
      env:
      - name: NODE_NAME
        valueFrom:
          fieldRef: {fieldPath: spec.nodeName}
      - name: NAMESPACE
        valueFrom:
          fieldRef: {fieldPath: metadata.namespace}
      - name: SERVICE_ACCOUNT_NAME
        valueFrom:
          fieldRef: {fieldPath: spec.serviceAccountName}
      - {name: CDI_ROOT, value: /var/run/cdi}
      - {name: FEATURE_GATES, value: 'DeviceMetadata=true,FabricManagerPartitioning=true,PassthroughSupport=true'}
      - {name: HEALTHCHECK_PORT, value: '51516'}
      - {name: HOST_ROOT, value: /host-root}
      - {name: HTTP_ENDPOINT, value: ':8080'}
      - {name: IMAGE_NAME, value: 'nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.5.0'}
      - {name: IMAGE_PULL_POLICY, value: IfNotPresent}
      - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: /var/lib/kubelet/plugins}
      - {name: KUBELET_REGISTRAR_DIRECTORY_PATH, value: /var/lib/kubelet/plugins_registry}
      - {name: METRICS_PATH, value: /metrics}
      - {name: NVIDIA_DRIVER_ROOT, value: /}
      - {name: NVIDIA_FABRICMANAGER_UNIX_SOCKET, value: /driver-root/run/nvidia-fabricmanager/socket}
      - {name: NVIDIA_MIG_CONFIG_DEVICES, value: all}
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      image: nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.5.0
      imagePullPolicy: IfNotPresent
      livenessProbe:
        failureThreshold: 3
        grpc: {port: 51516, service: liveness}
        periodSeconds: 30
        timeoutSeconds: 10
      name: gpus
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      securityContext: {privileged: true}
      startupProbe:
        failureThreshold: 600
        grpc: {port: 51516, service: liveness}
        periodSeconds: 1
        timeoutSeconds: 10
      volumeMounts:
      - {mountPath: /var/lib/kubelet/plugins_registry, name: plugins-registry}
      - {mountPath: /var/lib/kubelet/plugins, mountPropagation: Bidirectional, name: plugins}
      - {mountPath: /var/run/cdi, name: cdi}
      - {mountPath: /driver-root, mountPropagation: HostToContainer, name: driver-root}
      - {mountPath: /host-root, mountPropagation: HostToContainer, name: host-root, readOnly: true}
      - {mountPath: /lib/modules, mountPropagation: HostToContainer, name: modules, readOnly: true}
      - {mountPath: /sys/, mountPropagation: Bidirectional, name: sys}
      - {mountPath: /proc/, mountPropagation: Bidirectional, name: proc}
    initContainers:
    - command: [bash, /usr/bin/kubelet-plugin-prestart.sh]
      env:
      - {name: KUBELET_PLUGINS_DIRECTORY_PATH, value: /var/lib/kubelet/plugins}
      - {name: KUBELET_REGISTRAR_DIRECTORY_PATH, value: /var/lib/kubelet/plugins_registry}
      - {name: NVIDIA_DRIVER_ROOT, value: /}
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      image: nvcr.io/nvidia/dra-driver-nvidia-gpu:v0.5.0
      imagePullPolicy: IfNotPresent
      name: wait-for-driver
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      securityContext: {privileged: true}
      volumeMounts:
      - {mountPath: /driver-root-parent, name: driver-root-parent, readOnly: true}
    nodeSelector: {gpu-fabric.io/publisher: gpu-fabric-dra-hgx}
    priorityClassName: system-node-critical
    serviceAccountName: gpu-fabric-dra-hgx
    tolerations:
    - {operator: Exists}
    volumes:
    - hostPath: {path: /var/lib/kubelet/plugins_registry, type: DirectoryOrCreate}
      name: plugins-registry
    - hostPath: {path: /var/lib/kubelet/plugins, type: DirectoryOrCreate}
      name: plugins
    - hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
      name: cdi
    - hostPath: {path: /, type: DirectoryOrCreate}
      name: driver-root
    - hostPath: {path: /, type: Directory}
      name: host-root
    - hostPath: {path: /lib/modules, type: Directory}
      name: modules
    - hostPath: {path: /sys/, type: Directory}
      name: sys
    - hostPath: {path: /proc/, type: Directory}
      name: proc
    - hostPath: {path: /, type: DirectoryOrCreate}
      name: driver-root-parent
updateStrategy: {type: OnDelete}

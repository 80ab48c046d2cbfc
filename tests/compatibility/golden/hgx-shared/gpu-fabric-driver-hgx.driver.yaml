selector:
  matchLabels: {app.kubernetes.io/name: gpu-fabric-driver-hgx}
template:
  metadata:
    annotations: {gpu-fabric.io/revision: d9d2dd3c7f7917aa}
    labels: {app.kubernetes.io/component: driver, app.kubernetes.io/name: gpu-fabric-driver-hgx, app.kubernetes.io/part-of: gpu-fabric}
  spec:
    automountServiceAccountToken: false
    containers:
    - command:
      - sh
      - -c
      - |
        root="${GPU_FABRIC_ROOT:-}"
        vm_runs() {
          [ -e "$root/run/nvidia-fabricmanager/gpu-fabric-partitions.json" ] || [ -e "$root/run/nvidia-fabricmanager/fabricmanager.state" ] || return 1
          for gpu in "$root"/sys/bus/pci/drivers/*vfio*/*:*; do
            grep -qsx 0x10de "$gpu/vendor" && grep -qsvx 0 "$gpu/enable" &&
              ! grep -qsx suspended "$gpu/power/runtime_status" && return 0
          done
          return 1
        }
        # Resuming with nothing to resume is an error, so it is decided anew for every start.
        restart_mode() {
          if [ -s "$root/run/nvidia-fabricmanager/fabricmanager.state" ] && { grep -qs '"id"' "$root/run/nvidia-fabricmanager/gpu-fabric-partitions.json" || vm_runs; }
          then echo 1; else echo 0; fi
        }
        set_restart_mode() {
          sed -i --follow-symlinks "s/^FABRIC_MODE_RESTART=[0-9]*/FABRIC_MODE_RESTART=`restart_mode`/" "$1"
        }
        daemons_ready() { grep -qsx Ready "$root/run/nvidia/validations/.driver-daemons-status"; }
        # VPD comes from each adapter's firmware, so it is read once, when the daemons are up.
        board="$root/tmp/gpu-fabric-board"
        has_nvlink5() {
          if [ ! -e "$board/read" ]; then
            mkdir -p "$board"
            grep -qs SW_MNG "$root"/sys/class/infiniband/*/device/vpd && touch "$board/nvlink5"
            touch "$board/read"
          fi
          [ -e "$board/nvlink5" ]
        }
        has_switches() { [ -n "`ls -A "$root/proc/driver/nvidia-nvswitch/devices" 2>/dev/null`" ] || has_nvlink5; }
        fabric_manager_runs() {
          pid=`cat "$root/run/nvidia-fabricmanager/nv-fabricmanager.pid" 2>/dev/null` && grep -qs '^nv-fabricmanage' "$root/proc/$pid/comm"
        }
        wrappers="$root/tmp/gpu-fabric"
        mkdir -p "$wrappers"
        cat > "$wrappers/nvidia-persistenced" <<'END'
        #!/bin/sh
        PATH="${PATH#*:}"
        nvidia-persistenced "$@" || true
        END
        cat > "$wrappers/nvidia-smi" <<'END'
        #!/bin/sh
        PATH="${PATH#*:}"
        [ "$*" = -r ] || exec nvidia-smi "$@"
        [ "$NVFM_CONFIG_FABRIC_MODE_RESTART" = 1 ] || nvidia-smi -r || true
        END
        cat > "$wrappers/rmmod" <<'END'
        #!/bin/sh
        PATH="${PATH#*:}"
        root="${GPU_FABRIC_ROOT:-}"
        vm_runs() {
          [ -e "$root/run/nvidia-fabricmanager/gpu-fabric-partitions.json" ] || [ -e "$root/run/nvidia-fabricmanager/fabricmanager.state" ] || return 1
          for gpu in "$root"/sys/bus/pci/drivers/*vfio*/*:*; do
            grep -qsx 0x10de "$gpu/vendor" && grep -qsvx 0 "$gpu/enable" &&
              ! grep -qsx suspended "$gpu/power/runtime_status" && return 0
          done
          return 1
        }
        vm_runs || exec rmmod "$@"
        echo "gpu-fabric: the modules stay loaded, or a running VM would lose NVLink" >&2
        exit 1
        END
        chmod +x "$wrappers"/*
        image="${root:+$root/run/nvidia/driver}"
        config="$image/usr/share/nvidia/nvswitch/fabricmanager.cfg"
        start_fabric_manager() {
          set_restart_mode "$config"
          if has_nvlink5; then
            for action in stop start; do
              nvidia-fabricmanager-start.sh --mode $action --fm-config-file "$config" --fm-pid-file /run/nvidia-fabricmanager/nv-fabricmanager.pid \
                --nvlsm-config-file /usr/share/nvidia/nvlsm/nvlsm.conf --nvlsm-pid-file /run/nvidia-fabricmanager/nvlsm.pid
            done
          else
            nv-fabricmanager -c "$config"
          fi
        }
        rm -f "$root/run/nvidia/validations/.driver-daemons-status" "$root/run/nvidia/validations/.driver-ctr-ready"
        rm -rf "$board"
        is_loaded() { [ -f "$root/sys/module/nvidia/refcnt" ]; }
        if ! is_loaded || ! grep -qsxF "$DRIVER_CONFIG_DIGEST" "$root/run/nvidia/nvidia-driver.state"; then
          is_loaded && vm_runs && echo "gpu-fabric: the driver is changed once this node's VMs have ended"
          while is_loaded && vm_runs; do sleep 2; done
          rm -f "$root/run/nvidia-fabricmanager/fabricmanager.state"
        fi
        require_files() {
          [ -n "`ls "$image$1"`" ] && return
          echo "gpu-fabric: the ConfigMap in fabricManager.driver.$2 is missing or empty. Create it in this namespace." >&2
          is_loaded || exit 1
        }
        copy_text() { LC_ALL=C sed '1s/^\xEF\xBB\xBF//; s/\r$//' "$1" > "$2"; }
        if [ -d "$image/gpu-fabric/repositories" ]; then
          require_files /gpu-fabric/repositories repoConfigMap
          for folder in "$image/etc/apt/sources.list.d" "$image/etc/yum.repos.d" "$image/etc/zypp/repos.d"; do
            for file in "$image/gpu-fabric/repositories"/*; do
              [ -d "$folder" ] && [ -f "$file" ] || continue
              case "$file" in
                *.list | *.sources | *.repo) copy_text "$file" "$folder/${file##*/}" ;;
                *) cp -L "$file" "$folder" ;;
              esac
            done
          done
        fi
        if [ -d "$image/gpu-fabric/certificates" ]; then
          require_files /gpu-fabric/certificates certConfigMap
          trust() {
            [ -d "$image$1" ] || return
            for file in "$image/gpu-fabric/certificates"/*; do
              [ -f "$file" ] && copy_text "$file" "$image$1/gpu-fabric-${file##*/}.crt"
            done
            "$2"
          }
          trust /usr/local/share/ca-certificates update-ca-certificates
          trust /etc/pki/ca-trust/source/anchors update-ca-trust
          trust /etc/pki/trust/anchors update-ca-certificates
        fi
        # CRI-O has put the subscription there already.
        host_etc="$image/gpu-fabric/host-etc" secrets="$image/run/secrets"
        if [ ! -e "$secrets/rhsm" ] && ls "$host_etc"/pki/entitlement/*.pem > /dev/null 2>&1; then
          mkdir -p "$secrets"
          ln -sfn "$host_etc/pki/entitlement" "$secrets/etc-pki-entitlement"
          ln -sfn "$host_etc/yum.repos.d/redhat.repo" "$secrets/redhat.repo"
          ln -sfn "$host_etc/rhsm" "$secrets/rhsm"
        fi
        main=`exec sh -c 'echo $PPID'`
        while sleep 2 && kill -0 "$main" 2>/dev/null; do
          if ! fabric_manager_runs && daemons_ready && has_switches; then start_fabric_manager; fi
        done &
        NVFM_CONFIG_FABRIC_MODE_RESTART=`restart_mode`
        export NVFM_CONFIG_FABRIC_MODE_RESTART
        PATH="$wrappers:$PATH"
        exec nvidia-driver init
      env:
      - name: NODE_NAME
        valueFrom:
          fieldRef: {fieldPath: spec.nodeName}
      - name: NODE_IP
        valueFrom:
          fieldRef: {fieldPath: status.hostIP}
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      - {name: KERNEL_MODULE_TYPE, value: auto}
      - {name: DRIVER_CONFIG_DIGEST, value: 76075c4826267bf9}
      - {name: NVFM_CONFIG_FABRIC_MODE, value: '1'}
      - {name: NVFM_CONFIG_FM_CMD_UNIX_SOCKET_PATH, value: /run/nvidia-fabricmanager/socket}
      - {name: NVFM_CONFIG_STATE_FILE_NAME, value: /run/nvidia-fabricmanager/fabricmanager.state}
      image: nvcr.io/nvidia/driver:595.91.07-ubuntu24.04
      imagePullPolicy: IfNotPresent
      lifecycle:
        preStop:
          exec:
            command:
            - sh
            - -c
            - |
              root="${GPU_FABRIC_ROOT:-}"
              echo NotReady > "$root/run/nvidia/validations/.driver-daemons-status"
              rm -f "$root/run/nvidia/validations/.driver-ctr-ready"
      name: driver
      readinessProbe:
        exec:
          command:
          - sh
          - -c
          - |
            root="${GPU_FABRIC_ROOT:-}"
            daemons_ready() { grep -qsx Ready "$root/run/nvidia/validations/.driver-daemons-status"; }
            # VPD comes from each adapter's firmware, so it is read once, when the daemons are up.
            board="$root/tmp/gpu-fabric-board"
            has_nvlink5() {
              if [ ! -e "$board/read" ]; then
                mkdir -p "$board"
                grep -qs SW_MNG "$root"/sys/class/infiniband/*/device/vpd && touch "$board/nvlink5"
                touch "$board/read"
              fi
              [ -e "$board/nvlink5" ]
            }
            has_switches() { [ -n "`ls -A "$root/proc/driver/nvidia-nvswitch/devices" 2>/dev/null`" ] || has_nvlink5; }
            fabric_manager_runs() {
              pid=`cat "$root/run/nvidia-fabricmanager/nv-fabricmanager.pid" 2>/dev/null` && grep -qs '^nv-fabricmanage' "$root/proc/$pid/comm"
            }
            fail() { echo "$1"; exit 1; }
            [ -f "$root/sys/module/nvidia/refcnt" ] || fail "the nvidia module is not loaded"
            if [ -e "$root/run/nvidia/validations/.driver-daemons-status" ]; then
              daemons_ready || fail "the driver's daemons have not started"
            else  # older images write no status, but all of them mount their root last
              [ -e "$root/run/nvidia/driver/usr/bin/nvidia-smi" ] || fail "the driver is still being installed"
            fi
            if has_switches || [ "${NVFM_CONFIG_FABRIC_MODE:-0}" = 1 ]; then
              fabric_manager_runs || fail "Fabric Manager is not running"
            fi
            ready="$root/run/nvidia/validations/.driver-ctr-ready"
            [ -e "$ready" ] || { mkdir -p "${ready%/*}" && touch "$ready"; } || true
        periodSeconds: 5
        timeoutSeconds: 10
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        privileged: true
        seLinuxOptions: {level: s0}
      startupProbe:
        exec:
          command:
          - sh
          - -c
          - |
            root="${GPU_FABRIC_ROOT:-}"
            daemons_ready() { grep -qsx Ready "$root/run/nvidia/validations/.driver-daemons-status"; }
            # VPD comes from each adapter's firmware, so it is read once, when the daemons are up.
            board="$root/tmp/gpu-fabric-board"
            has_nvlink5() {
              if [ ! -e "$board/read" ]; then
                mkdir -p "$board"
                grep -qs SW_MNG "$root"/sys/class/infiniband/*/device/vpd && touch "$board/nvlink5"
                touch "$board/read"
              fi
              [ -e "$board/nvlink5" ]
            }
            has_switches() { [ -n "`ls -A "$root/proc/driver/nvidia-nvswitch/devices" 2>/dev/null`" ] || has_nvlink5; }
            fabric_manager_runs() {
              pid=`cat "$root/run/nvidia-fabricmanager/nv-fabricmanager.pid" 2>/dev/null` && grep -qs '^nv-fabricmanage' "$root/proc/$pid/comm"
            }
            fail() { echo "$1"; exit 1; }
            [ -f "$root/sys/module/nvidia/refcnt" ] || fail "the nvidia module is not loaded"
            if [ -e "$root/run/nvidia/validations/.driver-daemons-status" ]; then
              daemons_ready || fail "the driver's daemons have not started"
            else  # older images write no status, but all of them mount their root last
              [ -e "$root/run/nvidia/driver/usr/bin/nvidia-smi" ] || fail "the driver is still being installed"
            fi
            if has_switches || [ "${NVFM_CONFIG_FABRIC_MODE:-0}" = 1 ]; then
              fabric_manager_runs || fail "Fabric Manager is not running"
            fi
            ready="$root/run/nvidia/validations/.driver-ctr-ready"
            [ -e "$ready" ] || { mkdir -p "${ready%/*}" && touch "$ready"; } || true
        failureThreshold: 17280
        periodSeconds: 5
        timeoutSeconds: 10
      volumeMounts:
      - {mountPath: /run/nvidia, mountPropagation: Bidirectional, name: run-nvidia}
      - {mountPath: /run/nvidia-fabricmanager, name: run-fabric-manager}
      - {mountPath: /run/nvidia-topologyd, name: run-topologyd}
      - {mountPath: /var/log, name: var-log}
      - {mountPath: /dev/log, name: dev-log}
      - {mountPath: /host-etc/os-release, name: os-release, readOnly: true}
      - {mountPath: /run/mellanox/drivers, mountPropagation: HostToContainer, name: mellanox-drivers}
      - {mountPath: /run/mellanox/drivers/usr/src, mountPropagation: HostToContainer, name: mellanox-sources}
      - {mountPath: /sys/devices/system, name: system-devices}
      - {mountPath: /sys/module/firmware_class/parameters/path, name: firmware-search-path}
      - {mountPath: /lib/firmware, name: firmware}
    hostPID: true
    initContainers:
    - command:
      - sh
      - -c
      - |
        root="${GPU_FABRIC_ROOT:-}"
        dev="${root:+$root/dev}"
        grep -qs SW_MNG "$root"/sys/class/infiniband/*/device/vpd || exit 0
        echo "gpu-fabric: waiting for /dev/infiniband/umad*, which appear once the agent has loaded ib_umad"
        until ls "${dev:-/gpu-fabric/host-dev}"/infiniband/umad* > /dev/null 2>&1; do sleep 1; done
      env:
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      image: nvcr.io/nvidia/driver:595.91.07-ubuntu24.04
      imagePullPolicy: IfNotPresent
      name: wait-for-switches
      resources:
        requests: {cpu: 100m, memory: 256Mi}
      securityContext:
        privileged: true
        seLinuxOptions: {level: s0}
      volumeMounts:
      - {mountPath: /gpu-fabric/host-dev, name: host-dev, readOnly: true}
    nodeSelector: {gpu-fabric.io/driver: gpu-fabric-driver-hgx}
    priorityClassName: system-node-critical
    serviceAccountName: gpu-fabric-driver-hgx
    terminationGracePeriodSeconds: 120
    tolerations:
    - {operator: Exists}
    volumes:
    - hostPath: {path: /run/nvidia, type: DirectoryOrCreate}
      name: run-nvidia
    - hostPath: {path: /run/nvidia-fabricmanager, type: DirectoryOrCreate}
      name: run-fabric-manager
    - hostPath: {path: /run/nvidia-topologyd, type: DirectoryOrCreate}
      name: run-topologyd
    - hostPath: {path: /var/log}
      name: var-log
    - hostPath: {path: /dev/log}
      name: dev-log
    - hostPath: {path: /etc/os-release}
      name: os-release
    - hostPath: {path: /run/mellanox/drivers, type: DirectoryOrCreate}
      name: mellanox-drivers
    - hostPath: {path: /run/mellanox/drivers/usr/src, type: DirectoryOrCreate}
      name: mellanox-sources
    - hostPath: {path: /sys/devices/system, type: Directory}
      name: system-devices
    - hostPath: {path: /sys/module/firmware_class/parameters/path}
      name: firmware-search-path
    - hostPath: {path: /run/nvidia/driver/lib/firmware, type: DirectoryOrCreate}
      name: firmware
    - hostPath: {path: /dev}
      name: host-dev
updateStrategy: {type: OnDelete}

"""Shell that runs beside Fabric Manager. It holds none of a user's text.

GPU_FABRIC_ROOT is unset on a node; the lab sets it to a simulated host's tree.
"""

from gpu_fabric.fabric import paths

# Whether a VM has a GPU open on a board with partitions. vfio enables and wakes a device only for that long.
_VM_RUNS = f"""\
root="${{GPU_FABRIC_ROOT:-}}"
vm_runs() {{
  [ -e "$root{paths.ACTIVE_RECORD}" ] || [ -e "$root{paths.STATE_FILE}" ] || return 1
  for gpu in "$root"/sys/bus/pci/drivers/*vfio*/*:*; do
    grep -qsx 0x10de "$gpu/vendor" && grep -qsvx 0 "$gpu/enable" &&
      ! grep -qsx suspended "$gpu/power/runtime_status" && return 0
  done
  return 1
}}
"""

_PRELUDE = f"""\
{_VM_RUNS}\
# Resuming with nothing to resume is an error, so it is decided anew for every start.
restart_mode() {{
  if [ -s "$root{paths.STATE_FILE}" ] && {{ grep -qs '"id"' "$root{paths.ACTIVE_RECORD}" || vm_runs; }}
  then echo 1; else echo 0; fi
}}
"""

_SET_RESTART_MODE = """\
set_restart_mode() {
  sed -i --follow-symlinks "s/^FABRIC_MODE_RESTART=[0-9]*/FABRIC_MODE_RESTART=`restart_mode`/" "$1"
}
"""

_FINDS_NVLINK5 = 'grep -qs SW_MNG "$root"/sys/class/infiniband/*/device/vpd'

# Backticks throughout: Kubernetes reads a dollar and a parenthesis in a command as one of its own variables.
_OBSERVATIONS = f"""\
daemons_ready() {{ grep -qsx Ready "$root{paths.DAEMONS_STATUS}"; }}
# VPD comes from each adapter's firmware, so it is read once, when the daemons are up.
board="$root/tmp/gpu-fabric-board"
has_nvlink5() {{
  if [ ! -e "$board/read" ]; then
    mkdir -p "$board"
    {_FINDS_NVLINK5} && touch "$board/nvlink5"
    touch "$board/read"
  fi
  [ -e "$board/nvlink5" ]
}}
has_switches() {{ [ -n "`ls -A "$root/proc/driver/nvidia-nvswitch/devices" 2>/dev/null`" ] || has_nvlink5; }}
fabric_manager_runs() {{
  pid=`cat "$root{paths.PID_FILE}" 2>/dev/null` && grep -qs '^nv-fabricmanage' "$root/proc/$pid/comm"
}}
"""

BEFORE_UNIT_START = f"""\
#!/bin/sh
# Written by gpu-fabric, which removes it when the node leaves its pool.
{_PRELUDE}{_SET_RESTART_MODE}\
mkdir -p "$root{paths.RUN_DIR}"
set_restart_mode "$root{paths.CONFIG}"
"""

# When NVIDIA's entry point finds the modules loaded, it unloads them if either of these two fails, as both do with
# every GPU on vfio. Nor may a start that resumes reset any GPU. It also unloads them whenever it ends, since a GPU on
# vfio is no user of theirs. It ignores a failure of rmmod, so its pod still stops in time.
_WRAPPERS = f"""\
wrappers="$root/tmp/gpu-fabric"
mkdir -p "$wrappers"
cat > "$wrappers/nvidia-persistenced" <<'END'
#!/bin/sh
PATH="${{PATH#*:}}"
nvidia-persistenced "$@" || true
END
cat > "$wrappers/nvidia-smi" <<'END'
#!/bin/sh
PATH="${{PATH#*:}}"
[ "$*" = -r ] || exec nvidia-smi "$@"
[ "$NVFM_CONFIG_FABRIC_MODE_RESTART" = 1 ] || nvidia-smi -r || true
END
cat > "$wrappers/rmmod" <<'END'
#!/bin/sh
PATH="${{PATH#*:}}"
{_VM_RUNS}\
vm_runs || exec rmmod "$@"
echo "gpu-fabric: the modules stay loaded, or a running VM would lose NVLink" >&2
exit 1
END
chmod +x "$wrappers"/*
"""

# Other settings mean other modules, which must wait for the VMs. New modules route nothing, whatever the state file
# says, so Fabric Manager must then start cold: that is how the agent learns which partitions were cut.
_BEFORE_LOADING = f"""\
is_loaded() {{ [ -f "$root/sys/module/nvidia/refcnt" ]; }}
if ! is_loaded || ! grep -qsxF "$DRIVER_CONFIG_DIGEST" "$root{paths.DRIVER_DIGEST}"; then
  is_loaded && vm_runs && echo "gpu-fabric: the driver is changed once this node's VMs have ended"
  while is_loaded && vm_runs; do sleep 2; done
  rm -f "$root{paths.STATE_FILE}"
fi
"""

# The GPU Operator mounts each of these files in place. That takes knowing the image's system, the runtime and the
# ConfigMaps' keys, and a mount that the host lacks keeps a pod from starting. Here the pod decides, by what it finds.
_PACKAGE_SOURCES = f"""\
require_files() {{
  [ -n "`ls "$image$1"`" ] && return
  echo "gpu-fabric: the ConfigMap in fabricManager.driver.$2 is missing or empty. Create it in this namespace." >&2
  is_loaded || exit 1
}}
copy_text() {{ LC_ALL=C sed '1s/^\\xEF\\xBB\\xBF//; s/\\r$//' "$1" > "$2"; }}
if [ -d "$image{paths.POD_REPOSITORIES}" ]; then
  require_files {paths.POD_REPOSITORIES} repoConfigMap
  for folder in "$image/etc/apt/sources.list.d" "$image/etc/yum.repos.d" "$image/etc/zypp/repos.d"; do
    for file in "$image{paths.POD_REPOSITORIES}"/*; do
      [ -d "$folder" ] && [ -f "$file" ] || continue
      case "$file" in
        *.list | *.sources | *.repo) copy_text "$file" "$folder/${{file##*/}}" ;;
        *) cp -L "$file" "$folder" ;;
      esac
    done
  done
fi
if [ -d "$image{paths.POD_CERTIFICATES}" ]; then
  require_files {paths.POD_CERTIFICATES} certConfigMap
  trust() {{
    [ -d "$image$1" ] || return
    for file in "$image{paths.POD_CERTIFICATES}"/*; do
      [ -f "$file" ] && copy_text "$file" "$image$1/gpu-fabric-${{file##*/}}.crt"
    done
    "$2"
  }}
  trust /usr/local/share/ca-certificates update-ca-certificates
  trust /etc/pki/ca-trust/source/anchors update-ca-trust
  trust /etc/pki/trust/anchors update-ca-certificates
fi
# CRI-O has put the subscription there already.
host_etc="$image{paths.POD_HOST_ETC}" secrets="$image/run/secrets"
if [ ! -e "$secrets/rhsm" ] && ls "$host_etc"/pki/entitlement/*.pem > /dev/null 2>&1; then
  mkdir -p "$secrets"
  ln -sfn "$host_etc/pki/entitlement" "$secrets/etc-pki-entitlement"
  ln -sfn "$host_etc/yum.repos.d/redhat.repo" "$secrets/redhat.repo"
  ln -sfn "$host_etc/rhsm" "$secrets/rhsm"
fi
"""

# A container's /dev is a copy, made as it is created. NVIDIA's entry point waits for ib_umad only after that.
CONTAINER_INIT = f"""\
root="${{GPU_FABRIC_ROOT:-}}"
dev="${{root:+$root/dev}}"
{_FINDS_NVLINK5} || exit 0
echo "gpu-fabric: waiting for /dev/infiniband/umad*, which appear once the agent has loaded ib_umad"
until ls "${{dev:-{paths.POD_HOST_DEV}}}"/infiniband/umad* > /dev/null 2>&1; do sleep 1; done
"""

# NVIDIA's entry point starts Fabric Manager once. Restarting the container instead would unload the switches' driver.
CONTAINER_START = f"""\
{_PRELUDE}{_SET_RESTART_MODE}{_OBSERVATIONS}{_WRAPPERS}\
image="${{root:+$root{paths.CONTAINER_DRIVER_ROOT}}}"
config="$image{paths.CONFIG}"
start_fabric_manager() {{
  set_restart_mode "$config"
  if has_nvlink5; then
    for action in stop start; do
      nvidia-fabricmanager-start.sh --mode $action --fm-config-file "$config" --fm-pid-file {paths.PID_FILE} \\
        --nvlsm-config-file /usr/share/nvidia/nvlsm/nvlsm.conf --nvlsm-pid-file {paths.RUN_DIR}/nvlsm.pid
    done
  else
    nv-fabricmanager -c "$config"
  fi
}}
rm -f "$root{paths.DAEMONS_STATUS}" "$root{paths.CONTAINER_READY}"
rm -rf "$board"
{_BEFORE_LOADING}{_PACKAGE_SOURCES}\
main=`exec sh -c 'echo $PPID'`
while sleep 2 && kill -0 "$main" 2>/dev/null; do
  if ! fabric_manager_runs && daemons_ready && has_switches; then start_fabric_manager; fi
done &
NVFM_CONFIG_FABRIC_MODE_RESTART=`restart_mode`
export NVFM_CONFIG_FABRIC_MODE_RESTART
PATH="$wrappers:$PATH"
exec nvidia-driver init
"""

# Unlike the GPU Operator's probe it never runs nvidia-smi, which fails once every GPU is on vfio.
CONTAINER_PROBE = f"""\
root="${{GPU_FABRIC_ROOT:-}}"
{_OBSERVATIONS}\
fail() {{ echo "$1"; exit 1; }}
[ -f "$root/sys/module/nvidia/refcnt" ] || fail "the nvidia module is not loaded"
if [ -e "$root{paths.DAEMONS_STATUS}" ]; then
  daemons_ready || fail "the driver's daemons have not started"
else  # older images write no status, but all of them mount their root last
  [ -e "$root{paths.CONTAINER_DRIVER_ROOT}{paths.NVIDIA_SMI}" ] || fail "the driver is still being installed"
fi
if has_switches || [ "${{NVFM_CONFIG_FABRIC_MODE:-0}}" = 1 ]; then
  fabric_manager_runs || fail "Fabric Manager is not running"
fi
ready="$root{paths.CONTAINER_READY}"
[ -e "$ready" ] || {{ mkdir -p "${{ready%/*}}" && touch "$ready"; }} || true
"""

# Tells the loop in CONTAINER_START that Fabric Manager is about to be stopped on purpose.
CONTAINER_STOP = f"""\
root="${{GPU_FABRIC_ROOT:-}}"
echo NotReady > "$root{paths.DAEMONS_STATUS}"
rm -f "$root{paths.CONTAINER_READY}"
"""

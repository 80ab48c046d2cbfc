#!/bin/bash
# PID 1 of the node's namespaces. It keeps the kubelet from changing this machine, then runs each line of its input.
# Usage: enter.sh FOLDER HOST_ROOT NODE_NAME NODE_ADDRESS
set -euo pipefail
folder=$1 host_root=$2
[ $$ = 1 ] || { echo "run this through unshare, as tests/kubelet/namespaces.py does" >&2; exit 2; }

umount -l /sys
mount -t sysfs -o ro sysfs /sys
if grep -qv "^0::" /proc/self/cgroup; then  # cgroup v1: a hierarchy for each controller
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    if [ -n "$controllers" ]; then
      mkdir "/sys/fs/cgroup/${controllers#name=}"
      mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "/sys/fs/cgroup/${controllers#name=}"
    else
      mkdir /sys/fs/cgroup/unified
      mount -t cgroup2 cgroup2 /sys/fs/cgroup/unified
    fi
  done </proc/self/cgroup
else
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
fi

# A /dev of its own, which has room for pretend vfio nodes and shows no real device to a privileged pod.
mkdir "$folder/dev"
mount -t tmpfs -o mode=755 tmpfs "$folder/dev"
cp -a /dev/{null,zero,full,random,urandom,tty,kmsg,fd,stdin,stdout,stderr} "$folder/dev"
mkdir "$folder/dev/shm"
mount --move "$folder/dev" /dev

for private in /run /var/lib /var/log /dev/shm; do mount -t tmpfs tmpfs "$private"; done
for shared in /var/lib/kubelet /run/cdi; do
  mkdir -p "$host_root$shared" "$shared"
  mount --bind "$host_root$shared" "$shared"
done

# The kubelet insists on these values. It is shown copies, and the real ones are read-only.
mount --bind /proc/sys /proc/sys
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  copy=$(mktemp -p /run)
  echo "${setting#*=}" >"$copy"
  mount --bind "$copy" "/proc/sys/${setting%=*}"
done

mount --make-rshared /
hostname "$3"
ip link set lo up
ip address add "$4/32" dev lo
touch "$folder/entered"

set +e
while read -r line; do eval "$line" </dev/null; done

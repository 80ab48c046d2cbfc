#!/bin/bash
# Gives the emulated host what a container runtime and a kubelet expect of a machine, with cgroup v2.
set -euo pipefail
[ -d /sys/module/relabel ] || { echo "containers.sh runs only inside the emulated host" >&2; exit 1; }

modprobe -a overlay veth
mkdir -p /dev/pts /var/lib /var/log
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t devpts devpts /dev/pts
for folder in /run /var/lib; do mount -t tmpfs tmpfs "$folder"; done
ln -s /run /var/run
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount --make-rshared /

echo "127.0.0.1 localhost" >/etc/hosts
touch /etc/resolv.conf
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

"""A tenant's pod that runs a real QEMU on the GPUs it is granted, with no more rights than KubeVirt's launcher has."""

import re
import time

from gpu_fabric.lab.processes import wait_for
from tests.kubelet.workload import IMAGE

_USER = 107
_START_SECONDS = 300
_POLL_SECONDS = 3  # reading the log takes time from the one emulated CPU
_MONITOR = "/tmp/monitor"
# The firmware's debug port goes to the pod's log. QEMU waits until the device nodes are its own.
_SCRIPT = f"""
for variable in $(env | grep ^PCI_RESOURCE_); do
    for address in $(tr , ' ' <<<"${{variable#*=}}"); do devices+=(-device "vfio-pci,host=$address"); done
done
for file in /var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpus/*/*-metadata.json; do
    [ -e "$file" ] && devices+=(-device "vfio-pci,host=$(grep -oP 'pciBusID": {{"string": "\\K[^"]+' "$file")")
done
echo "waiting for its devices"
until [ -e /tmp/go ]; do sleep 1; done
exec qemu-system-x86_64 -machine q35 -accel tcg,tb-size=16 -m 64 -nodefaults -display none \
    -monitor unix:{_MONITOR},server,nowait -chardev stdio,id=log -device isa-debugcon,iobase=0x402,chardev=log \
    "${{devices[@]}}"
"""
_ASK_MONITOR = """
import socket, sys
with socket.socket(socket.AF_UNIX) as monitor:
    monitor.connect(sys.argv[1])
    monitor.sendall(b"info pci\\n")
    text = b""
    while text.count(b"(qemu)") < 2:
        text += monitor.recv(65536) or sys.exit("QEMU has gone")
print(text.decode())
"""


class Launcher:
    def __init__(self, node, name, limits=None, template=None):
        """It asks for `limits` of a device plugin, or for a claim from that `template`."""
        self._node, self.name = node, name
        container = {
            "name": "main",
            "image": IMAGE,
            "command": ["/usr/bin/bash", "-c", _SCRIPT],
            "resources": {"claims": [{"name": "gpus"}]} if template else {"limits": limits},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
            },
            "volumeMounts": [
                {"name": "usr", "mountPath": "/usr", "readOnly": True},
                {"name": "scratch", "mountPath": "/tmp"},
            ],
        }
        node.create_pod(
            name,
            containers=[container],
            hostNetwork=False,
            resourceClaims=[{"name": "gpus", "resourceClaimTemplateName": template}] if template else [],
            securityContext={"runAsUser": _USER, "runAsGroup": _USER, "runAsNonRoot": True, "fsGroup": _USER},
            volumes=[{"name": "usr", "hostPath": {"path": "/usr"}}, {"name": "scratch", "emptyDir": {}}],
        )

    def boot(self):
        """Start the VM, and return the lines in which its firmware lists the PCI functions that it found."""
        self._await_log("waiting for its devices")
        container = self._container()["containerID"].rpartition("/")[2]
        self.pid = self._node.run("sh", "-c", f"cat /run/containerd/*/k8s.io/{container}/init.pid").stdout.strip()
        # KubeVirt's node agent does these two things for a launcher.
        self._node.run("sh", "-c", f"chown {_USER}:{_USER} /proc/{self.pid}/root/dev/vfio/[0-9]*")
        self._node.run("prlimit", f"--pid={self.pid}", "--memlock=unlimited")
        self._node.run("touch", f"/proc/{self.pid}/root/tmp/go")
        return [line for line in self._await_log("No bootable device") if line.startswith("PCI: init bdf=")]

    def status(self):
        """The fields of the kernel's status of QEMU's process."""
        lines = self._node.run("cat", f"/proc/{self.pid}/status").stdout.splitlines()
        return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}

    def plugged(self):
        """The IDs of the PCI functions that the VM has now."""
        answer = self._node.run("python", "-ISc", _ASK_MONITOR, f"/proc/{self.pid}/root{_MONITOR}").stdout
        return re.findall(r"PCI device (\w{4}:\w{4})", answer)

    def _container(self):
        def started():
            statuses = self._node.pod(self.name)["status"].get("containerStatuses", ())
            return next((status for status in statuses if "containerID" in status), None)

        return wait_for(started, "the launcher's container", _START_SECONDS)

    def _await_log(self, text):
        def printed():
            time.sleep(_POLL_SECONDS)
            status = self._node.pod(self.name)["status"]
            assert status["phase"] in ("Pending", "Running"), status
            lines = self._node.log(self.name) if status["phase"] == "Running" else []
            return any(text in line for line in lines) and lines

        return wait_for(printed, f"the launcher to print {text!r}", _START_SECONDS)

"""A pod's first container as a process, with the command, environment and token that its manifest gives."""

import os
import re
import sys
from pathlib import Path

from gpu_fabric.kube.api import Object
from gpu_fabric.spec import names

# NVIDIA's images, by the component that runs them.
_SIMULATED = {
    "driver": "gpu_fabric.lab.nvidia.driver_pod",
    "dra-driver": "gpu_fabric.lab.publishers.dra_pod",
    "device-plugin": "gpu_fabric.lab.publishers.plugin_pod",
}
_INHERITED = ("PATH", "HOME", "LANG", "PYTHONPATH", "TMPDIR")


def launch(pod: Object, address: str, host_root: Path | None) -> tuple[list[str], dict[str, str]] | None:
    """The command and environment, or None for a pod that is nobody's program: a pretend workload."""
    container = pod["spec"]["containers"][0]
    env = {each["name"]: _value(each, pod, address) for each in container.get("env", ())}
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    inherited["AWS_EC2_METADATA_DISABLED"] = "true"
    labels = pod["metadata"].get("labels", {})
    if labels.get(names.PART_OF_LABEL) == names.PART_OF and labels.get(names.COMPONENT_LABEL) in _SIMULATED:
        own = {"LAB_HOST_ROOT": str(host_root), "LAB_IMAGE": container["image"]}
        return [sys.executable, "-m", _SIMULATED[labels[names.COMPONENT_LABEL]]], inherited | env | own
    if container.get("command", [""])[0] != "gpu-fabric":
        return None
    arguments: list[str] = container["command"][1:] + container.get("args", [])
    arguments = [re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), each) for each in arguments]
    if arguments[:1] == ["agent"]:
        # The default is this machine's own /sys. Whatever the manifest says, an agent gets the simulated tree.
        mounted = (_mounted(each, pod, host_root) for each in arguments if each.startswith("--host-root="))
        root = next(filter(None, mounted), None)
        if root is None:
            return [sys.executable, "-c", "raise SystemExit('this pod mounts no simulated host')"], inherited
        arguments.append(f"--host-root={root}")
    return [sys.executable, "-m", "gpu_fabric", *arguments], inherited | env


def readiness_url(pod: Object, address: str) -> str | None:
    container = pod["spec"]["containers"][0]
    get = container.get("readinessProbe", {}).get("httpGet")
    if get is None or container.get("command", [""])[0] != "gpu-fabric":
        return None
    ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
    return f"http://{address}:{ports.get(get['port'], get['port'])}{get['path']}"


def _mounted(argument: str, pod: Object, host_root: Path | None) -> Path | None:
    """Where a mount of the host's whole tree really is."""
    whole = {
        volume["name"] for volume in pod["spec"].get("volumes", ()) if volume.get("hostPath", {}).get("path") == "/"
    }
    mounts = {
        mount["mountPath"] for mount in pod["spec"]["containers"][0].get("volumeMounts", ()) if mount["name"] in whole
    }
    return host_root if argument.partition("=")[2] in mounts else None


def _value(entry: Object, pod: Object, address: str) -> str:
    path = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
    if path is None:
        return str(entry.get("value", ""))
    if keyed := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return str(pod["metadata"].get(keyed[1], {}).get(keyed[2], ""))
    section, _, key = path.partition(".")
    return address if section == "status" else str(pod[section][key])

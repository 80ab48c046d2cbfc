"""A pod's first container as a process, with the command, environment and token that its manifest gives."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpu_fabric.kube.api import Object
from gpu_fabric.lab.processes import PYTHON
from gpu_fabric.lab.publishers.operands import operand_of
from gpu_fabric.spec import names

# NVIDIA's images, by the component that runs them.
_SIMULATED = {
    "driver": "gpu_fabric.lab.nvidia.driver_pod",
    "dra-driver": "gpu_fabric.lab.publishers.dra_pod",
    "device-plugin": "gpu_fabric.lab.publishers.plugin_pod",
}
# Any other command would act on this machine itself.
_DAEMONS = ("agent", "controller")
# These name a place on the node, so a manifest's value is never passed on.
_PLACES = ("--host-root", "--state-dir", "--listen")
_INHERITED = ("PATH", "HOME", "LANG", "PYTHONPATH", "TMPDIR")
_OWN_PROGRAM = (*PYTHON, "-m", "gpu_fabric.cli.lab_main")
_program_by_image: dict[str, Sequence[str]] = {}


@contextlib.contextmanager
def image(reference: str, program: Sequence[str]) -> Iterator[None]:
    """Meanwhile, `gpu-fabric` in that image is `program`, such as an earlier release. It gets the public flags."""
    _program_by_image[reference] = program
    try:
        yield
    finally:
        del _program_by_image[reference]


def launch(pod: Object, address: str, host_root: Path | None) -> tuple[list[str], dict[str, str]] | None:
    """The command and environment, or None for a pod that is nobody's program: a pretend workload."""
    container = pod["spec"]["containers"][0]
    env = {each["name"]: _value(each, pod, address) for each in container.get("env", ())}
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    inherited["AWS_EC2_METADATA_DISABLED"] = "true"
    labels = pod["metadata"].get("labels", {})
    component = labels.get(names.COMPONENT_LABEL) if labels.get(names.PART_OF_LABEL) == names.PART_OF else None
    if operand_of(pod) == "device-plugin":
        component = "device-plugin"
    if component in _SIMULATED:
        own = {
            "LAB_HOST_ROOT": str(host_root),
            "LAB_IMAGE": container["image"],
            "LAB_POD_UID": pod["metadata"].get("uid", ""),
            "LAB_RUNTIME_CLASS": pod["spec"].get("runtimeClassName", ""),
        }
        return [*PYTHON, "-m", _SIMULATED[component]], inherited | env | own
    words = [*container.get("command", ()), *container.get("args", ())]
    words = [re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), each) for each in words]
    if len(words) < 2 or words[0] != "gpu-fabric" or words[1] not in _DAEMONS:
        return None
    places, rest = _take_places(words[2:])
    forced = [f"--listen={address}:{places.get('--listen', '').rpartition(':')[2] or names.HTTP_PORT}"]
    if words[1] == "agent":
        if host_root is None or places.get("--host-root") not in _host_mounts(pod):
            return [*PYTHON, "-c", "raise SystemExit('this pod mounts no simulated host')"], inherited
        forced.append(f"--host-root={host_root}")
    program = _program_by_image.get(container["image"], _OWN_PROGRAM)
    # Ours come first, where no option that lacks its value can swallow them.
    return [*program, words[1], *forced, *rest], inherited | env


def _take_places(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    places, rest = {}, []
    words = iter(arguments)
    for word in words:
        option, joined, value = word.partition("=")
        if option in _PLACES:
            places[option] = value if joined else next(words, "")
        else:
            rest.append(word)
    return places, rest


def _host_mounts(pod: Object) -> set[str]:
    """Where the container sees the host's whole tree."""
    whole = {
        volume["name"] for volume in pod["spec"].get("volumes", ()) if volume.get("hostPath", {}).get("path") == "/"
    }
    return {
        mount["mountPath"] for mount in pod["spec"]["containers"][0].get("volumeMounts", ()) if mount["name"] in whole
    }


def _value(entry: Object, pod: Object, address: str) -> str:
    path = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath")
    if path is None:
        return str(entry.get("value", ""))
    if keyed := re.fullmatch(r"metadata\.(\w+)\['(.+)'\]", path):
        return str(pod["metadata"].get(keyed[1], {}).get(keyed[2], ""))
    section, _, key = path.partition(".")
    return address if section == "status" else str(pod[section][key])

"""The operating system that a host runs, in the words of `nodeImage`."""

import contextlib

from gpu_fabric.host import Host
from gpu_fabric.spec import SpecError
from gpu_fabric.spec.node_image import NodeImageSettings

_SYSTEMS = {
    ("amzn", "2023"): "al2023",
    **{(name, ""): name for name in ("bottlerocket", "talos", "ubuntu", "rhel")},
    ("rhcos", ""): "openshift",
}


def system_of(host: Host) -> NodeImageSettings | None:
    """None for a system that `nodeImage` has no name for."""
    # /etc's is usually a link, and an absolute one would lead to our own container's file.
    text = host.read("usr/lib/os-release") or host.read("etc/os-release") or ""
    release = {key: value.strip("\"' ") for key, _, value in (line.partition("=") for line in text.splitlines())}
    name, version = release.get("ID", ""), release.get("VERSION_ID", "")
    system = _SYSTEMS.get((name, version)) or _SYSTEMS.get((name, ""))
    if system == "rhel" and release.get("VARIANT_ID") == "coreos":  # from OpenShift 4.19
        system, version = "openshift", release.get("OPENSHIFT_VERSION", "")
    if system is None:
        return None
    variant = release.get("VARIANT_ID") if system == "bottlerocket" else None
    with contextlib.suppress(SpecError):
        return NodeImageSettings.parse({"os": system, "version": version or None, "variant": variant})
    return NodeImageSettings.parse({"os": system})

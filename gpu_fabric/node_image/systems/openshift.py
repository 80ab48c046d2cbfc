"""A MachineConfig, and a MachineConfigPool of its own so that a change reboots only the pool's nodes."""

import re
import urllib.parse
from typing import Any

from gpu_fabric.formats import yaml_text
from gpu_fabric.formats.plain_data import to_data, value_at, without_empty
from gpu_fabric.node_image.merge.merger import Merger, respell_kind
from gpu_fabric.node_image.reading import machine_config
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.node_image.systems import linux
from gpu_fabric.spec.needs import Needs

_API_VERSION = "machineconfiguration.openshift.io/v1"
_ROLE = "machineconfiguration.openshift.io/role"
_IGNITION = "3.2.0"
_UNIQUE = ("config", "extensions")  # Ignition refuses a file, unit or user that is listed twice

Object = dict[str, Any]


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    role = f"gpu-fabric-{needs.pool.name}"
    objects = {"MachineConfigPool": _pool(needs, role), "MachineConfig": _machine_config(needs, role)}
    given: dict[str, list[Object]] = {kind: [] for kind in objects}
    for theirs in yaml_text.load(user_data, "write a MachineConfig or a MachineConfigPool"):
        respell_kind(theirs, objects)
        kind = str(theirs.get("kind") or "MachineConfig")
        if kind not in objects:
            merger.refuse(("kind",), "cannot be merged; give a MachineConfig or a MachineConfigPool", kind)
            continue
        for key in sorted(theirs.keys() - {"apiVersion", "kind", "metadata", "spec"}):
            merger.refuse((key,), f"is not part of a {kind}; put Ignition under spec.config")
        # The merged object has our name and role.
        merger.mapping_at(theirs, "metadata").pop("name", None)
        merger.mapping_at(theirs, "metadata", "labels").pop(_ROLE, None)
        merger.list_at(theirs, "spec", "kernelArguments")
        machine_config.read(merger.notes, theirs, linux.module_files(needs))
        given[kind].append(theirs)
    _use_latest_ignition([objects["MachineConfig"], *given["MachineConfig"]])
    documents = [
        merger.merge(ours, merger.fold(given[kind], (kind,), _UNIQUE), (kind,)) for kind, ours in objects.items()
    ]
    return Rendered(yaml_text.dump(*documents), to_data(documents))


def _use_latest_ignition(configs: list[Object]) -> None:
    sections = [value_at(config, "spec", "config", "ignition") for config in configs]
    sections = [section for section in sections if re.fullmatch(r"3\.\d\.0", str(value_at(section, "version")))]
    latest = max(section["version"] for section in sections)
    for section in sections:
        section["version"] = latest


def _pool(needs: Needs, role: str) -> Object:
    return {
        "apiVersion": _API_VERSION,
        "kind": "MachineConfigPool",
        "metadata": {"name": role, "labels": {f"pools.operator.machineconfiguration.openshift.io/{role}": ""}},
        "spec": {
            "machineConfigSelector": {
                "matchExpressions": [{"key": _ROLE, "operator": "In", "values": ["worker", role]}]
            },
            "maxUnavailable": needs.pool.max_unavailable,
            "nodeSelector": {"matchLabels": dict(needs.pool.node_selector)},
            **({"paused": True} if needs.pool.paused else {}),
        },
    }


def _machine_config(needs: Needs, role: str) -> Object:
    files = linux.module_files(needs)
    if needs.taints:
        # A KubeletConfig object would replace the settings that the nodes inherit from `worker`.
        kubelet = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
        taints = {"registerWithTaints": [taint.to_data() for taint in needs.taints]}
        files["/etc/openshift/kubelet.conf.d/50-gpu-fabric.conf"] = yaml_text.dump(kubelet | taints)
    labels = ",".join(f"{key}={value}" for key, value in needs.labels.items())
    drop_in = {"name": "30-gpu-fabric.conf", "contents": f'[Service]\nEnvironment="CUSTOM_KUBELET_LABELS={labels}"\n'}
    config = {
        "ignition": {"version": _IGNITION},
        "storage": {"files": [_file(path, text) for path, text in sorted(files.items())]},
        "systemd": {"units": [{"name": "kubelet.service", "dropins": [drop_in]}] if labels else []},
    }
    return {
        "apiVersion": _API_VERSION,
        "kind": "MachineConfig",
        "metadata": {"name": f"99-{role}", "labels": {_ROLE: role}},
        "spec": without_empty({"config": config, "kernelArguments": list(needs.kernel_arguments)}),
    }


def _file(path: str, text: str) -> Object:
    return {"path": path, "mode": 0o644, "overwrite": True, "contents": {"source": f"data:,{urllib.parse.quote(text)}"}}

"""KubeVirt's own schemas, and stand-ins for the definitions that its operator installs."""

import functools
import json

import jsonschema
import yaml


@functools.cache
def _load(path):
    return json.loads(path.read_text()) if path.suffix == ".json" else yaml.load(path.read_text(), yaml.CSafeLoader)


def kubevirt_crd(upstream):
    return _load(upstream / "upstream-crds/kubevirt/kv-resource.yaml")


def check_vm(upstream, machine):
    """The first schema is current but accepts misspelt fields; the second is older and refuses them."""
    definitions = _load(upstream / "upstream-crds/kubevirt/swagger.json")["definitions"]
    jsonschema.Draft4Validator({"$ref": "#/definitions/v1.VirtualMachine", "definitions": definitions}).validate(
        machine
    )
    jsonschema.Draft4Validator(_load(upstream / "upstream-crds/kubevirt/virtualmachine_v1.json")).validate(machine)


def open_crd(kind):
    """Holds any object: KubeVirt's repository has no file for these."""
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.kubevirt.io"},
        "spec": {
            "group": "kubevirt.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def launcher_pod(machine, namespace):
    """The parts of a VM's pod that the scheduler and the kubelet act on, derived as KubeVirt derives them."""
    spec = machine["spec"]["template"]["spec"]
    devices = spec["domain"]["devices"]
    entries = [*devices.get("gpus", ()), *devices.get("hostDevices", ())]
    names = [entry["deviceName"] for entry in entries if "deviceName" in entry]
    limits = spec["domain"].get("resources", {}).get("limits", {}) | {name: str(names.count(name)) for name in names}
    claims = [
        {"name": entry["claimName"], "request": entry["requestName"]} for entry in entries if "claimName" in entry
    ]
    container = {"name": "compute", "image": "example.com/launcher", "resources": {"limits": limits, "claims": claims}}
    kept = {key: spec[key] for key in ("nodeSelector", "tolerations", "resourceClaims") if key in spec}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"virt-launcher-{machine['metadata']['name']}", "namespace": namespace},
        "spec": kept | {"containers": [container], "restartPolicy": "Never"},
    }

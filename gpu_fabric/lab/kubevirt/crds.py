"""KubeVirt's three kinds. They type the fields that the simulation reads, and keep any other unchecked."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Object

_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_COUNT = {"type": "integer", "minimum": 0}
_QUANTITY = {"x-kubernetes-int-or-string": True, "pattern": r"^[0-9]{1,19}(\.[0-9]+)?(m|k|[MGTP]|[KMGTP]i)?$"}


def _object(*required: str, **properties: Object) -> Object:
    schema: Object = {"type": "object", "x-kubernetes-preserve-unknown-fields": True, "properties": properties}
    return schema | ({"required": list(required)} if required else {})


def _list(item: Object) -> Object:
    return {"type": "array", "items": item}


def _map(value: Object) -> Object:
    return {"type": "object", "additionalProperties": value}


_DEVICES = _list(_object("name", name=_TEXT, deviceName=_TEXT, claimName=_TEXT, requestName=_TEXT))
_INSTANCE = _object(
    "domain",
    architecture=_TEXT,
    domain=_object(
        "devices",
        cpu=_object(cores=_COUNT, sockets=_COUNT, threads=_COUNT, dedicatedCpuPlacement=_FLAG, numa=_object()),
        machine=_object(type=_TEXT),
        memory=_object(guest=_QUANTITY, hugepages=_object("pageSize", pageSize=_QUANTITY)),
        resources=_object(requests=_map(_QUANTITY), limits=_map(_QUANTITY)),
        devices=_object(gpus=_DEVICES, hostDevices=_DEVICES),
    ),
    nodeSelector=_map(_TEXT),
    resourceClaims=_list(_object("name", name=_TEXT)),
    terminationGracePeriodSeconds=_COUNT,
    volumes=_list(
        _object("name", name=_TEXT, containerDisk=_object("image"), cloudInitNoCloud=_object(userData=_TEXT))
    ),
)
_MACHINE = _object(
    "template",
    running=_FLAG,
    runStrategy=_TEXT,
    template=_object("spec", metadata=_object(labels=_map(_TEXT), annotations=_map(_TEXT)), spec=_INSTANCE),
)
_PERMITTED = _list(_object("resourceName", resourceName=_TEXT, pciVendorSelector=_TEXT))
_KUBEVIRT = _object(
    configuration=_object(
        developerConfiguration=_object(
            featureGates=_list(_TEXT),
            disabledFeatureGates=_list(_TEXT),
            memoryOvercommit=_COUNT,
            cpuAllocationRatio=_COUNT,
        ),
        permittedHostDevices=_object(pciHostDevices=_PERMITTED, mediatedDevices=_PERMITTED, usb=_PERMITTED),
    )
)


def definitions() -> list[Object]:
    return [
        _definition(kinds.KUBEVIRT, "kv", _KUBEVIRT, Phase="phase"),
        _definition(kinds.VIRTUAL_MACHINE, "vm", _MACHINE, Status="printableStatus"),
        _definition(kinds.VIRTUAL_MACHINE_INSTANCE, "vmi", _INSTANCE, Phase="phase", NodeName="nodeName"),
    ]


def _definition(kind: kinds.Kind, short_name: str, spec: Object, **columns: str) -> Object:
    group, _, name = kind.api_version.partition("/")
    version = {
        "name": name,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": _object("spec", spec=spec, status=_object())},
        # An instance's status is written with the rest of it.
        "subresources": {} if kind is kinds.VIRTUAL_MACHINE_INSTANCE else {"status": {}},
        "additionalPrinterColumns": [
            {"name": title, "type": "string", "jsonPath": f".status.{field}"} for title, field in columns.items()
        ],
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind.name, "plural": kind.plural, "shortNames": [short_name, f"{short_name}s"]},
            "versions": [version],
        },
    }

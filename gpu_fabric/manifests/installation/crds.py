"""The four CustomResourceDefinitions, generated from the models."""

from gpu_fabric.api.gpu_node import GpuNodeSpec, GpuNodeStatus
from gpu_fabric.api.gpu_pool import DraDriverSpec, FabricManagerPolicySpec, GpuPoolSpec, PoolStatus
from gpu_fabric.manifests.common import Object, kube_object
from gpu_fabric.spec import names
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.openapi import structural_schema
from gpu_fabric.spec.base.values import POOL_NAME_LENGTH

_POOL_NAME_RULE = {
    "rule": f"size(self.metadata.name) <= {POOL_NAME_LENGTH} && !self.metadata.name.contains('.')",
    "message": f"a pool's name has at most {POOL_NAME_LENGTH} lower-case letters, digits and inner hyphens",
}


def _column(name: str, path: str, kind: str = "string", *, wide: bool = False) -> Object:
    return {"name": name, "jsonPath": path, "type": kind} | ({"priority": 1} if wide else {})


def _definition(
    kind: str, plural: str, spec: Object, status: type[Model], columns: list[Object], **root: object
) -> Object:
    schema = {
        "type": "object",
        "description": spec["description"],
        "required": ["spec"],
        "properties": {"spec": spec, "status": structural_schema(status, rules=False)},
        **root,
    }
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [*columns, _column("Age", ".metadata.creationTimestamp", "date")],
        "schema": {"openAPIV3Schema": schema},
    }
    own_names = {"kind": kind, "plural": plural, "singular": kind.lower(), "categories": ["gpu-fabric"]}
    body = {"group": names.GROUP, "scope": "Cluster", "names": own_names, "versions": [version]}
    return kube_object(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{names.GROUP}", "api", spec=body
    )


def definitions() -> dict[str, Object]:
    pool, phase = _column("Pool", ".spec.pool"), _column("Phase", ".status.phase")
    counts = [_column("Ready", ".status.nodes.ready", "integer"), _column("Nodes", ".status.nodes.total", "integer")]
    gpus, publisher = _column("GPUs", ".status.gpus", "integer"), _column("Publisher", ".status.publisher")
    progress = _column("Progress", ".status.progress", wide=True)
    return {
        "crd-gpupools": _definition(
            "GpuPool",
            "gpupools",
            structural_schema(GpuPoolSpec),
            PoolStatus,
            [phase, *counts, gpus, publisher, progress],
            **{"x-kubernetes-validations": [_POOL_NAME_RULE]},
        ),
        "crd-fabricmanagerpolicies": _definition(
            "FabricManagerPolicy",
            "fabricmanagerpolicies",
            structural_schema(FabricManagerPolicySpec),
            PoolStatus,
            [pool, _column("Mode", ".spec.mode"), phase, *counts, progress],
        ),
        "crd-dradrivers": _definition(
            "DraDriver",
            "dradrivers",
            structural_schema(DraDriverSpec),
            PoolStatus,
            [pool, publisher, phase, *counts, progress],
        ),
        "crd-gpunodes": _definition(
            "GpuNode",
            "gpunodes",
            structural_schema(GpuNodeSpec, rules=False),  # only the controller writes it, from checked objects
            GpuNodeStatus,
            [
                _column("Pool", ".spec.pool.name"),
                _column("Intent", ".spec.intent"),
                phase,
                gpus,
                _column("Reason", ".status.reason"),
                _column("Message", ".status.message", wide=True),
            ],
        ),
    }

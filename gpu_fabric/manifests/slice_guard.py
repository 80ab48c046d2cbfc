"""The admission policy that confines a DRA driver to its own node's ResourceSlices."""

from gpu_fabric.manifests.common import Object


def own_slices_only(account: str, namespace: str, driver: str, who: str) -> Object:
    """The policy's spec, for the pods of a service account. `who` names them in the refusal."""
    slices = {
        "apiGroups": ["resource.k8s.io"],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE", "DELETE"],
        "resources": ["resourceslices"],
    }
    is_driver = f"request.userInfo.username == 'system:serviceaccount:{namespace}:{account}'"
    node = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')"
    # Both the node and the driver of a slice are immutable, so an update needs no look at the old one.
    return {
        "matchConstraints": {"resourceRules": [slices]},
        "matchConditions": [{"name": "dra-driver", "expression": is_driver}],
        "variables": [
            {"name": "node", "expression": node},
            {"name": "slice", "expression": "(request.operation == 'DELETE' ? oldObject : object).spec"},
        ],
        "validations": [
            {
                "expression": "variables.node != '' && variables.slice.?nodeName.orValue('') == variables.node"
                f" && variables.slice.pool.name == variables.node && variables.slice.driver == '{driver}'",
                "message": f"{who} may change only the {driver} slices of the node that its pod runs on",
                "reason": "Forbidden",
            }
        ],
    }

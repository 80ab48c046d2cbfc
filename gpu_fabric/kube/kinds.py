"""The kinds of object that we read or write."""

from typing import NamedTuple

from gpu_fabric.spec import names


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str

    def path(self, namespace: str = "", name: str = "", subresource: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        parts = (root, self.api_version, namespace and f"namespaces/{namespace}", self.plural, name, subresource)
        return "/".join(part for part in parts if part)


CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
EVENT = Kind("v1", "Event", "events")
NAMESPACE = Kind("v1", "Namespace", "namespaces")
NODE = Kind("v1", "Node", "nodes")
POD = Kind("v1", "Pod", "pods")
SERVICE_ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
DEVICE_CLASS = Kind("resource.k8s.io/v1", "DeviceClass", "deviceclasses")
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
RESOURCE_SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")

GPU_POOL = Kind(names.API_VERSION, "GpuPool", "gpupools")
FABRIC_MANAGER_POLICY = Kind(names.API_VERSION, "FabricManagerPolicy", "fabricmanagerpolicies")
DRA_DRIVER = Kind(names.API_VERSION, "DraDriver", "dradrivers")
GPU_NODE = Kind(names.API_VERSION, "GpuNode", "gpunodes")

KUBEVIRT = Kind("kubevirt.io/v1", "KubeVirt", "kubevirts")
VIRTUAL_MACHINE = Kind("kubevirt.io/v1", "VirtualMachine", "virtualmachines")
VIRTUAL_MACHINE_INSTANCE = Kind("kubevirt.io/v1", "VirtualMachineInstance", "virtualmachineinstances")
CLUSTER_POLICY = Kind("nvidia.com/v1", "ClusterPolicy", "clusterpolicies")
GPU_CLUSTER = Kind("nvidia.com/v1alpha1", "GPUCluster", "gpuclusters")
NVIDIA_DRIVER = Kind("nvidia.com/v1alpha1", "NVIDIADriver", "nvidiadrivers")

_IRREGULAR_PLURALS = {"s": "ses", "y": "ies"}


def kind_of(obj: dict[str, object]) -> Kind:
    """The kind of an object, with its plural formed the way Kubernetes' own are."""
    name = str(obj["kind"])
    stem = name.lower()
    return Kind(str(obj["apiVersion"]), name, stem[:-1] + _IRREGULAR_PLURALS.get(stem[-1], f"{stem[-1]}s"))

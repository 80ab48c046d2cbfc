import email
import itertools

import pytest
import yaml

from gpu_fabric.node_image import aws, render
from gpu_fabric.spec import SpecError

SYSTEMS = {
    "bottlerocket": {"os": "bottlerocket", "variant": "aws-k8s-1.34-nvidia", "version": "1.66.0"},
    "talos-1.13": {"os": "talos", "version": "1.13.9"},
    "talos-1.14": {"os": "talos", "version": "1.14.0"},
    "ubuntu": {"os": "ubuntu"},
    "rhel": {"os": "rhel"},
    "al2023": {"os": "al2023", "variant": "nvidia"},
    "openshift": {"os": "openshift"},
}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
TAINT = {"key": "gpu-fabric.io/not-ready", "value": "true", "effect": "NoSchedule"}
VFIO = ["vfio", "vfio_iommu_type1", "vfio_pci"]


def pool(system, image=None, **keys):
    node_image = SYSTEMS[system] | (image or {})
    return {"name": "gpus", "nodeSelector": {"example.com/pool": "gpus"}, "nodeImage": node_image, **keys}


def every_shape(system):
    """Pools that between them take each branch of a renderer."""
    images = [
        {},
        {"cpu": "amd", "startupTaint": False, "iommuPassthrough": False},
        {"cpu": "graviton", "labels": {"example.com/on": "on", "size": "1e30", "empty": ""}},
        {"vfioIds": ["10de:1aef", "10de:10f8"], "kernelArguments": ["audit=0", "pci=realloc"], "modules": ["ib_umad"]},
    ]
    if system in ("ubuntu", "rhel"):
        images.append({"distribution": "rke2", "cpu": "grace"})
    if system in ("ubuntu", "rhel", "al2023"):
        images[1] |= {"packages": ["psmisc"]}
    keys = [{}, {"workload": "kata", "paused": True}, {"workload": "container"}, DRA | {"fabricManager": {}}]
    return [pool(system, image, **more) for image, more in itertools.product(images, keys)]


def karpenter_examples():
    for system in ("bottlerocket", "al2023"):
        declared = pool(system, nodeSelector={"example.com/pool": "gpus", "topology.kubernetes.io/zone": "us-east-1a"})
        common = {"cluster_name": "main", "role": "nodes", "kubernetes_version": "1.34"}
        yield aws.karpenter_objects(declared, "g4dn.metal", **common)
        more = {"replicas": 0, "taints": ["gpu:NoSchedule"], "ami": aws.Ami("ami-0123456789abcdef0", "1.66.0")}
        yield aws.karpenter_objects(declared, ["g7.metal", "g4dn.metal"], **common, **more)


def refusal(declared, user_data=None):
    with pytest.raises(SpecError) as caught:
        render(declared, user_data)
    return str(caught.value)


def warnings(declared, user_data=None):
    return "\n".join(map(str, render(declared, user_data).warnings))


def parts(text):
    """(type, text) for each MIME part, read the way cloud-init reads them."""
    leaves = (part for part in email.message_from_string(text).walk() if not part.is_multipart())
    return [(part.get_content_type(), part.get_payload(decode=True).decode()) for part in leaves]


def documents(text):
    return list(yaml.safe_load_all(text))


def files(cloud_config):
    return {entry["path"]: entry["content"] for entry in cloud_config["write_files"]}

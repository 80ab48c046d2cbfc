"""Downloads the other projects' schemas that the tests check our output against, into the given folder."""

import sys
import urllib.request
from pathlib import Path

_OPERATOR = "NVIDIA/gpu-operator/10ee5b3638b89e11e949412aafa5ba99279c3721/config/crd/bases"
_KUBEVIRT = "kubevirt/kubevirt/79d34c1762169e5b0370ec491cef5ca12e6b504c"
_CATALOG = "datreeio/CRDs-catalog/7b1e26ef9deea49293714d204c1a2270aab1178f/kubevirt.io"
_KARPENTER = "aws/karpenter-provider-aws/bde00654cd316fddb3dccfba3f5ac07039865429/pkg/apis/crds"
_OPENSHIFT = "openshift/api/2a3d73913b5a7caec4c57d5c3d04f51106ec4da3/machineconfiguration/v1/zz_generated.crd-manifests"
_TALOS = "siderolabs/talos/{}/pkg/machinery/config/schemas/config.schema.json"
_IGNITION = "coreos/ignition/a5d574a8d2ad42a6f5702c6982d7c5f67ec05107/config/{}/schema/ignition.json"

_CRDS = {
    "gpu-operator": [
        f"{_OPERATOR}/nvidia.com_{kind}.yaml" for kind in ("clusterpolicies", "gpuclusters", "nvidiadrivers")
    ],
    "kubevirt": [
        f"{_KUBEVIRT}/manifests/generated/kv-resource.yaml",
        f"{_KUBEVIRT}/api/openapi-spec/swagger.json",
        f"{_CATALOG}/virtualmachine_v1.json",
        f"{_CATALOG}/virtualmachineinstance_v1.json",
    ],
    "karpenter": [f"{_KARPENTER}/karpenter.k8s.aws_ec2nodeclasses.yaml", f"{_KARPENTER}/karpenter.sh_nodepools.yaml"],
    "openshift": [
        f"{_OPENSHIFT}/0000_80_machine-config_01_{kind}.crd.yaml" for kind in ("machineconfigs", "machineconfigpools")
    ],
}
_SCHEMAS = {
    "talos-v1.13.9-config.schema.json": _TALOS.format("3ebd10a7c1bd0f81742bdcd0c3fe56d727db7401"),
    "talos-v1.14.0-rc.1-config.schema.json": _TALOS.format("7a84d742b3d53451cbaa1eb91d9b12403e80161c"),
    "ignition-v3_2.json": _IGNITION.format("v3_2"),
    "ignition-v3_4.json": _IGNITION.format("v3_4"),
    "cloud-init-schema-cloud-config-v1.json": "canonical/cloud-init/04eacd06ee60de9dbb9e7be784be20dab7342c1a"
    "/cloudinit/config/schemas/schema-cloud-config-v1.json",
    "node.eks.aws_nodeconfigs.yaml": "awslabs/amazon-eks-ami/81fec2e895854f599974fe4d3d72f61c0a9aaffa"
    "/nodeadm/crds/node.eks.aws_nodeconfigs.yaml",
}
SOURCES = {f"upstream-schemas/{name}": source for name, source in _SCHEMAS.items()} | {
    f"upstream-crds/{project}/{Path(source).name}": source for project, sources in _CRDS.items() for source in sources
}


def main(folder: Path) -> None:
    for name, source in SOURCES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            with urllib.request.urlopen(f"https://raw.githubusercontent.com/{source}", timeout=60) as response:
                (folder / name).write_bytes(response.read())
        except OSError as error:
            sys.exit(f"could not download {source}: {error}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: get_upstream.py FOLDER")
    main(Path(sys.argv[1]))

"""Which AMI a pool's nodes boot: its names in EKS and SSM, and the look-up."""

import re
from dataclasses import dataclass
from typing import Any, NoReturn

from gpu_fabric.node_image.aws import clients
from gpu_fabric.node_image.rendering import Pool, pool_needs
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.node_image import NodeImageSettings

PUBLIC_PARAMETERS = "/aws/service"

_AWS_VARIANT = r"aws-k8s-1\.\d+(-nvidia)?(-fips)?"


@dataclass(frozen=True)
class Ami:
    """An image as SSM describes it."""

    id: str
    version: str
    """The release, such as 1.66.0-1a2b3c4d, as a node group's `release_version` takes it."""
    parameter: str = ""
    """The SSM parameter that gave the ID."""


def look_up_ami(
    pool: Pool, *, kubernetes_version: str | None = None, session: Any = None, prefix: str = PUBLIC_PARAMETERS
) -> Ami:
    """Ask SSM for the pool's version of its image, or the latest if it names none. Raises `SpecError`.

    `session` is a boto3 session. `prefix` replaces /aws/service, for a copy of the parameters in your own account.
    """
    image = pool_needs(pool).image
    folder = ssm_folder(image, kubernetes_release(image, kubernetes_version), prefix)
    parameters = [
        f"{folder}/image_id",
        f"{folder}/{'image_version' if image.os == 'bottlerocket' else 'release_version'}",
    ]
    with clients.client("ssm", session) as ssm:
        found = {each["Name"]: each["Value"] for each in ssm.get_parameters(Names=parameters)["Parameters"]}
        region = ssm.meta.region_name
    for name in parameters:
        if name not in found:
            _refuse(("nodeImage",), f"has no AMI in {region}: SSM lacks {name}; check the variant, version and cpu")
    return Ami(found[parameters[0]], found[parameters[1]], parameters[0])


def kubernetes_release(image: NodeImageSettings, given: str | None) -> str | None:
    """The release that the variant or the caller names. Also refuses an image that EKS does not offer."""
    if image.os not in ("bottlerocket", "al2023"):
        fix = "is not one of EKS's images; use bottlerocket or al2023, or give render(pool).text to your own template"
        _refuse(("nodeImage", "os"), fix, image.os)
    if given is not None and not (isinstance(given, str) and re.fullmatch(r"1\.\d\d+", given)):
        _refuse(("kubernetes_version",), 'is not a Kubernetes release; write it as text, such as "1.34"', given)
    if image.kubernetes_version is None:
        return given
    if not re.fullmatch(_AWS_VARIANT, image.variant or ""):
        _refuse(("nodeImage", "variant"), "is not a variant for EKS; use one such as aws-k8s-1.34", image.variant)
    named = f"1.{image.kubernetes_version[1]}"
    if given not in (None, named):
        _refuse(("kubernetes_version",), f"differs from {named} in nodeImage.variant; make them agree", given)
    return named


def ami_type(image: NodeImageSettings) -> str:
    arch = "ARM_64" if image.is_arm else "x86_64"
    if image.os == "al2023":
        return f"AL2023_{arch}_{'NVIDIA' if image.is_nvidia_variant else 'STANDARD'}"
    flavours = [flavour for flavour in ("NVIDIA", "FIPS") if flavour.lower() in (image.variant or "").split("-")]
    return "_".join(["BOTTLEROCKET", arch, *flavours])


def ssm_folder(image: NodeImageSettings, kubernetes: str | None, prefix: str = PUBLIC_PARAMETERS) -> str:
    if kubernetes is None:
        _refuse(("kubernetes_version",), 'is needed to name the AMI; give the release of your cluster, such as "1.34"')
    prefix, arch = prefix.rstrip("/"), "arm64" if image.is_arm else "x86_64"
    if image.os == "bottlerocket":
        variant = image.variant if image.kubernetes_version else f"aws-k8s-{kubernetes}"
        version = ".".join([*image.version.partition("-")[0].split("."), "0"][:3]) if image.version else "latest"
        return f"{prefix}/bottlerocket/{variant}/{arch}/{version}"
    variant, date = image.variant or "standard", al2023_date(image)
    release = f"amazon-eks-node-al2023-{arch}-{variant}-{kubernetes}-v{date}" if date else "recommended"
    return f"{prefix}/eks/optimized-ami/{kubernetes}/amazon-linux-2023/{arch}/{variant}/{release}"


def al2023_date(image: NodeImageSettings) -> str | None:
    """The date that names an AL2023 AMI. Refuses a version that has none."""
    if image.os != "al2023" or image.version is None:
        return None
    if not (dated := re.search(r"20\d{6}$", image.version)):
        fix = "names no AL2023 AMI, as it has no date; write it like 1.34.1-20251101, or leave it out for the latest"
        _refuse(("nodeImage", "version"), fix, image.version)
    return dated[0]


def full_release(image: NodeImageSettings) -> str | None:
    """The version, if it is written in the full form that pins a managed node group."""
    return image.version if re.fullmatch(r"\d+\.\d+\.\d+-[0-9a-f]{8}", image.version or "") else None


def _refuse(path: KeyPath, message: str, given: object = None) -> NoReturn:
    raise SpecError([Problem(path, message, given)])

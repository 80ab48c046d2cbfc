"""Whether an instance type can serve a pool."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from gpu_fabric.node_image.aws import clients
from gpu_fabric.node_image.rendering import Pool
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import PoolSpec, Problem, SpecError
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.pool_keys import PoolKeys

_PATH = ("instance_types",)
_MOST = 20  # EKS's limit for one node group
_NAME = r"[a-z0-9][-a-z0-9]{0,30}\.[-a-z0-9]{1,30}"
_NO_VMS = "is not bare metal and has no nested virtualization, so it cannot host VMs"
_CPUS_BY_MAKER = {"Intel": "intel", "AMD": "amd", "AWS": "graviton", "NVIDIA": "grace"}
# The x86 families with NVIDIA GPUs. Their names do not tell the maker.
_FAMILIES = {
    "intel": ("g4dn", "g7", "g7e", "p3dn", "p4d", "p4de", "p5en", "p6-b200", "p6-b300", "p7-rubin"),
    "amd": ("g5", "g6", "g6e", "g6f", "gr6", "gr6f", "p5", "p5e"),
}

Description = dict[str, Any]


def preflight(pool: Pool, instance_types: str | Sequence[str], *, session: Any = None) -> None:
    """Ask EC2 whether these types can serve the pool. If not, raise a `SpecError` that names those that can."""
    spec, names = PoolSpec.parse(pool), tidy(instance_types)
    with clients.client("ec2", session) as ec2:
        described = {name: _describe(ec2, name) for name in names}
        causes = {
            name: _unfit(spec, description) if description else f"is not offered in {ec2.meta.region_name}"
            for name, description in described.items()
        }
        if any(causes.values()):
            only = [] if spec.workload == "container" else [{"Name": "bare-metal", "Values": ["true"]}]
            pages = ec2.get_paginator("describe_instance_types").paginate(Filters=only)
            fit = sorted(t["InstanceType"] for page in pages for t in page["InstanceTypes"] if not _unfit(spec, t))
            fix = f"use one of {', '.join(fit)}" if fit else f"no type in {ec2.meta.region_name} fits this pool"
            problems = [Problem(_PATH, f"{cause}; {fix}", name) for name, cause in causes.items() if cause]
            raise SpecError(problems, f"pool {spec.name}")


def tidy(instance_types: str | Sequence[str]) -> list[str]:
    given = list(instance_types) if isinstance(instance_types, list | tuple | set) else [instance_types]
    if not 1 <= len(given) <= _MOST:
        raise SpecError([Problem(_PATH, f"has {len(given)} types; list from 1 to {_MOST}")])
    names = sorted({str(name).strip().lower() for name in given})
    fix = "is not an instance type; write it like g4dn.metal"
    if problems := [Problem(_PATH, fix, name[:80]) for name in names if not re.fullmatch(_NAME, name)]:
        raise SpecError(problems)
    return names


def problems_by_name(pool: PoolKeys, names: list[str]) -> Iterator[Problem]:
    """What a type's name tells without asking EC2."""
    for name in names:
        if pool.workload != "container" and "metal" not in name:
            fix = "use a type such as g4dn.metal or g7.metal, or pass look_up=True to ask EC2"
            yield Problem(_PATH, f"is not bare metal, so it cannot host VMs; {fix}", name)
        if pool.node_image and (cause := _wrong_cpu(pool.node_image, name.partition(".")[0])):
            yield Problem(_PATH, cause, name)


def _wrong_cpu(image: NodeImageSettings, family: str) -> str | None:
    is_graviton = re.fullmatch(r"[a-z]+\d+g[a-z]*", family)
    cpu = "graviton" if is_graviton else next((cpu for cpu, known in _FAMILIES.items() if family in known), None)
    if cpu is None or image.cpu == cpu or (image.cpu is None and not is_graviton):
        return None
    return f"has the cpu {cpu}, but nodeImage.cpu is {image.cpu or 'unset (x86)'}; set nodeImage.cpu to {cpu}"


def _describe(ec2: Any, name: str) -> Description | None:
    try:
        return next(iter(ec2.describe_instance_types(InstanceTypes=[name])["InstanceTypes"]), None)
    except ec2.exceptions.ClientError as error:
        if clients.error_code(error).startswith("InvalidInstanceType"):
            return None
        raise


def _unfit(pool: PoolKeys, description: Description) -> str | None:
    processor = description.get("ProcessorInfo", {})
    if not any(gpu.get("Manufacturer") == "NVIDIA" for gpu in description.get("GpuInfo", {}).get("Gpus", [])):
        return "has no NVIDIA GPU"
    hosts_vms = description.get("BareMetal") or "nested-virtualization" in processor.get("SupportedFeatures", [])
    if pool.workload != "container" and not hosts_vms:
        return _NO_VMS
    if resolve(pool).primary.fabric_mode == "shared-nvswitch" and description["InstanceType"].startswith("g"):
        return "has no NVSwitch, which the mode shared-nvswitch needs"
    if (image := pool.node_image) is None:
        return None
    cpu = _CPUS_BY_MAKER.get(processor.get("Manufacturer", ""))
    is_arm = "arm64" in processor.get("SupportedArchitectures", [])
    if is_arm != image.is_arm or (cpu and image.cpu not in (None, cpu)):
        declared = image.cpu or "unset (x86)"
        return f"has the cpu {cpu or ('arm64' if is_arm else 'x86')}, but nodeImage.cpu is {declared}"
    return None

"""What the components export for each pool. `spec.guest.pool` reads it back in a tenant's stack."""

from dataclasses import asdict

from gpu_fabric import hardware
from gpu_fabric.manifests import kubevirt
from gpu_fabric.manifests.common import Object
from gpu_fabric.plan.resolve import resolve
from gpu_fabric.spec import resources
from gpu_fabric.spec.guest.pool import FORMAT_VERSION
from gpu_fabric.spec.pool import PoolSpec

__all__ = ["pool_output"]

# The taint that clouds and guides put on GPU nodes. Our own taints are there to keep workloads off.
_GPU_TAINT = {"key": resources.NVIDIA_GPU, "operator": "Exists", "effect": "NoSchedule"}


def pool_output(pool: PoolSpec) -> Object:
    """A pool's output. It has text keys and no nulls, so that it comes through a stack reference as it went in."""
    group = resolve(pool).primary
    offered = asdict(group.resources)
    offered["partitions"] = {str(size): name for size, name in offered["partitions"].items()}
    offered["containerGpus"] = resources.NVIDIA_GPU if pool.container_gpus else None
    offered["gpus"] = group.publisher.fixed_resource or offered["gpus"]
    ids = group.devices.ids
    on_arm = hardware.all_on_grace(ids) or (pool.node_image is not None and pool.node_image.is_arm)
    traits = {"hgx": any(gpu.on_hgx for gpu in hardware.known_gpus(ids).values()), "grace": kubevirt.grace_ids(group)}
    return {
        "formatVersion": FORMAT_VERSION,
        "name": pool.name,
        "workload": pool.workload,
        "publisher": group.publisher.name,
        "fabricMode": group.fabric_mode,
        "architecture": "arm64" if on_arm else "amd64",
        **{key: True for key, holds in traits.items() if holds},
        **({"wholeBoard": True, "boardSwitches": list(hardware.switch_counts(ids))} if pool.whole_board else {}),
        # Not the controller's pool label: an autoscaler knows only the labels that a node is born with.
        "nodeSelector": dict(pool.node_selector),
        "tolerations": [dict(_GPU_TAINT)],
        "resources": {key: value for key, value in offered.items() if value},
        **({"deviceClass": group.device_class} if group.device_class else {}),
        "kubevirt": {
            "featureGates": kubevirt.feature_gates([pool]),
            "pciHostDevices": kubevirt.pci_host_devices([pool]),
        },
    }

"""The suffixes of the components' children, found by rendering one declaration of each sort."""

from collections.abc import Mapping

from gpu_fabric.manifests import pool as wanted
from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.guest import vm
from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.manifests.installation import objects as installation
from gpu_fabric.manifests.quota import quota_objects
from gpu_fabric.spec.cluster import Installation
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from gpu_fabric.spec.quota import QuotaSpec
from gpu_fabric.spec.standalone import StandalonePool

Row = tuple[str, str, str]

_STATUS = "with `wait: ready`"
_BY_DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}


def by_component() -> dict[str, list[Row]]:
    """Each child's suffix, its kind, and when it exists."""

    def cluster(**keys: object) -> Mapping[str, Object]:
        return installation.installation_objects(Installation.parse({"image": "image", **keys}))

    def pool(**keys: object) -> Mapping[str, Object]:
        return wanted.pool_objects(_pool(**keys), _pool())

    def policy(**driver: str) -> Mapping[str, Object]:
        given = _pool(fabricManager={"mode": "shared-nvswitch", "driver": driver})
        assert given.fabric_manager is not None
        return wanted.policy_objects(given.name, given.fabric_manager, given, inline=True)

    def dra(**keys: object) -> Mapping[str, Object]:
        return wanted.dra_driver_objects(_pool(**_BY_DRA | {"dra": {"enabled": True, **keys}}), _pool(), inline=True)

    def machine(**keys: object) -> Mapping[str, Object]:
        spec = VirtualMachineSpec.parse({"image": "image", "pool": pool_output(_pool(**keys))})
        return vm.virtual_machine_objects(spec, "vm")

    def alone(kind: str) -> list[Row]:
        return [("pool", "GpuPool, read", "on its own"), ("status", f"{kind}, read", f"on its own, {_STATUS}")]

    return {
        "GpuPassthroughCluster": [
            *_rows(
                cluster(),
                ("with `monitoring.alerts`", cluster(monitoring={"alerts": True})),
                ("with `monitoring.dashboard`", cluster(monitoring={"dashboard": True})),
            ),
            ("pool-<pool's name>", "GpuPool component", "for each pool"),
            ("quota-<namespace>", "GpuQuota component", "for each quota"),
        ],
        "GpuPool": [
            *_rows(
                pool(devicePlugin={"enabled": False}),
                ("in a VM pool with the device plugin", pool(workload="kata")),
                ("in a `kubevirt` pool with the device plugin", pool()),
                ("in a `container` pool with NVIDIA's device plugin", pool(workload="container")),
                ("with `wholeBoard`", pool(wholeBoard=True)),
            ),
            ("status", "GpuPool, read", _STATUS),
            ("fabric", "FabricManagerPolicy component", "with `fabricManager`"),
            ("dra", "DraDriver component", "with `dra`"),
        ],
        "FabricManagerPolicy": [
            *_rows(policy(), ("with the driver source `container`", policy(image="image"))),
            *alone("FabricManagerPolicy"),
        ],
        "DraDriver": [
            *_rows(dra(), ("with `standardDeviceClasses`", dra(standardDeviceClasses=True))),
            *alone("DraDriver"),
        ],
        "GpuQuota": [
            *_rows(quota_objects(QuotaSpec.parse({"namespace": "tenant", "gpus": {}}), {})),
            ("pool-<pool's name>", "GpuPool, read", "on its own, for each pool that it names"),
        ],
        "GpuVirtualMachine": [
            *_rows(machine(), ("on a DRA pool", machine(**_BY_DRA))),
            ("ssh-keys", "Secret", "with `sshKeys`"),
        ],
    }


def _pool(**keys: object) -> StandalonePool:
    return StandalonePool.parse({"name": "pool", "nodeSelector": {"pool": "pool"}, **keys})


def _rows(always: Mapping[str, Object], *cases: tuple[str, Mapping[str, Object]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for when, objects in (("always", always), *cases):
        for role, obj in objects.items():
            rows.setdefault(role, (role, obj["kind"], when))
    return list(rows.values())

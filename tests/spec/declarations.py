"""Pools that several test modules use."""

from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.spec import PoolSpec
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec

SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}
DRA = {"devicePlugin": {"enabled": False}, "dra": {"enabled": True}}
OWN_DRA = DRA | {"dra": {"enabled": True, "driver": "gpu-fabric"}}


def pool(name="hgx", **keys):
    return PoolSpec.parse({"name": name, "nodeSelector": {"example.com/pool": name}, **keys})


def dra_pool(name="hgx", dra=None, **keys):
    return pool(name, **DRA | {"dra": {"enabled": True, **(dra or {})}} | keys)


def vm(on, **keys):
    return VirtualMachineSpec.parse({"pool": pool_output(on), "image": "example.com/disk:1", **keys})


def kata(on, **keys):
    return KataPodSpec.parse({"pool": pool_output(on), "image": "example.com/app:1", **keys})

"""Advice about Fabric Manager that involves other keys of the pool. What cannot work is in `spec.support`."""

from collections.abc import Iterator

from gpu_fabric.problems import Problem
from gpu_fabric.spec import roles
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool_keys import PoolKeys

_POLICY = ("fabricManager",)
_TAG_PREFIXES = {"ubuntu": ("ubuntu",), "rhel": ("rhel", "rocky"), "openshift": ("rhcos", "rhel")}


def warnings(pool: PoolKeys) -> Iterator[Problem]:
    if (settings := pool.fabric_manager) is None:
        return
    if settings.mode == "vgpu":
        advice = (
            "only configures Fabric Manager: gpu-fabric neither creates nor publishes virtual functions. "
            "Activate a partition with `gpu-fabric fabric activate ID --vf ADDRESS`"
        )
        yield Problem((*_POLICY, "mode"), advice, settings.mode)
    if roles.host_settings(pool):
        yield from _tag_warnings(pool, settings)
    elif settings.applied != FabricManagerSettings().applied:
        yield Problem(_POLICY, "has driver or Fabric Manager settings that go unused, since the VM runs both itself")


def _tag_warnings(pool: PoolKeys, settings: FabricManagerSettings) -> Iterator[Problem]:
    driver = settings.driver
    prefixes = _TAG_PREFIXES.get(pool.node_image.os) if pool.node_image else None
    if prefixes and driver.os and not driver.image and not driver.os.startswith(prefixes):
        advice = f"does not match nodeImage.os, so the driver may not build; expected a tag such as {prefixes[0]}…"
        yield Problem((*_POLICY, "driver", "os"), advice, driver.os)

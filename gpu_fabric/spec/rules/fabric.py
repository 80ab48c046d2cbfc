"""Rules about Fabric Manager that involve other keys of the pool."""

from collections.abc import Iterator

from gpu_fabric import hardware
from gpu_fabric.problems import Problem
from gpu_fabric.spec import roles
from gpu_fabric.spec.fabric import FabricManagerSettings
from gpu_fabric.spec.pool_keys import PoolKeys

_POLICY = ("fabricManager",)
_MODE = (*_POLICY, "mode")
_DRIVER = (*_POLICY, "driver")
_TAG_PREFIXES = {"ubuntu": ("ubuntu",), "rhel": ("rhel", "rocky"), "openshift": ("rhcos", "rhel"), "al2023": ("amzn",)}


def problems(pool: PoolKeys) -> Iterator[Problem]:
    settings = pool.fabric_manager
    if settings is None:
        return
    if settings.driver_source == "gpu-operator" and roles.binder(pool) == "agent":
        fix = (
            "cannot serve a pool that our agent binds, since the operator's driver pod takes every GPU off vfio when "
            "it starts; use source host or container, or publish through DRA"
        )
        yield Problem((*_DRIVER, "source"), fix, settings.driver_source)
    if settings.mode == "shared-nvswitch":
        yield from (Problem(_MODE, fix, settings.mode) for fix in _shared_mode_refusals(pool))
    if roles.host_settings(pool):
        yield from _driver_too_old(pool, settings)
        yield from _os_problems(pool, settings)


def warnings(pool: PoolKeys) -> Iterator[Problem]:
    settings, mode = pool.fabric_manager, roles.fabric_mode(pool)
    on_hgx = any(gpu.on_hgx for gpu in hardware.known_gpus(pool.devices.ids).values())
    if mode == "full-passthrough" and roles.binder(pool) == "agent" and (settings or on_hgx):
        yield Problem(_MODE, hardware.PART_OF_BOARD_WARNING, mode)
    if mode == "full-passthrough" and roles.binder(pool) == "publisher" and on_hgx:
        yield Problem(_MODE, "leaves the NVSwitches on the host, so VMs get no NVLink; use shared-nvswitch", mode)
    if settings is None:
        return
    if mode == "vgpu":
        advice = (
            "only configures Fabric Manager: gpu-fabric neither creates nor publishes virtual functions. "
            "Activate a partition with `gpu-fabric fabric activate ID --vf ADDRESS`"
        )
        yield Problem(_MODE, advice, mode)
    if roles.host_settings(pool):
        yield from _image_warnings(pool, settings)
    elif settings.applied != FabricManagerSettings().applied:
        yield Problem(_POLICY, "has driver or Fabric Manager settings that go unused, since the VM runs both itself")


def _shared_mode_refusals(pool: PoolKeys) -> Iterator[str]:
    gpus = hardware.known_gpus(pool.devices.ids)
    if pool.workload == "container" and roles.publisher(pool) != "dra":
        yield (
            "needs someone to activate partitions, and for containers only the DRA driver that gpu-fabric deploys "
            "does; set dra.enabled: true and devicePlugin.enabled: false, or use mode full-passthrough"
        )
    if any(gpu.board == hardware.HGX_A100 for gpu in gpus.values()):
        yield f"cannot work on HGX A100 (devices.ids): {hardware.A100_REFUSAL}"
    if unswitched := [pci_id for pci_id, gpu in gpus.items() if gpu.nvswitch is False]:
        yield f"needs NVSwitches, which {', '.join(unswitched)} (devices.ids) never has; use mode full-passthrough"


def _driver_too_old(pool: PoolKeys, settings: FabricManagerSettings) -> Iterator[Problem]:
    version = settings.driver.version
    oldest = max((gpu.oldest_driver or 0 for gpu in hardware.known_gpus(pool.devices.ids).values()), default=0)
    if version and int(version.split(".")[0]) < oldest:
        yield Problem((*_DRIVER, "version"), f"is too old for the GPUs in devices.ids; use {oldest} or later", version)


def _os_problems(pool: PoolKeys, settings: FabricManagerSettings) -> Iterator[Problem]:
    image = pool.node_image
    if image is None or image.os not in ("bottlerocket", "talos"):
        return
    if image.os == "talos":
        why = "Talos' extension fixes Fabric Manager's configuration, and no pod there may load a driver"
    elif image.has_host_publishers:
        why = "Bottlerocket's NVIDIA variants bring their own driver and fix Fabric Manager's configuration"
    else:
        why = "Bottlerocket's standard variants have no NVIDIA driver, and NVIDIA has no driver image for them"
    if settings.mode != "full-passthrough":
        yield Problem(_MODE, f"cannot be set: {why}; use full-passthrough, or another nodeImage.os", settings.mode)
    elif settings.driver_source != "host":
        yield Problem(_DRIVER, f"cannot be deployed: {why}; remove it", settings.driver.to_data())
    elif keys := [key for key in settings.config if key != "FABRIC_MODE"]:
        yield Problem(_POLICY, f"cannot set {', '.join(keys)}: {why}; remove those settings")


def _image_warnings(pool: PoolKeys, settings: FabricManagerSettings) -> Iterator[Problem]:
    driver = settings.driver
    if settings.driver_source != "container" or driver.image:
        return
    if settings.mode == "vgpu":
        yield Problem(_DRIVER, "names NVIDIA's public driver, which has no vGPU manager; give your own build as image")
    prefixes = _TAG_PREFIXES.get(pool.node_image.os) if pool.node_image else None
    if prefixes and driver.os and not driver.os.startswith(prefixes):
        advice = f"does not match nodeImage.os, so the driver may not build; expected a tag such as {prefixes[0]}…"
        yield Problem((*_DRIVER, "os"), advice, driver.os)

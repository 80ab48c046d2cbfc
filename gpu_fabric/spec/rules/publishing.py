"""Rules about publishing that involve other keys of the pool."""

from collections.abc import Iterator

from gpu_fabric import hardware
from gpu_fabric.problems import Problem
from gpu_fabric.spec import resources, roles, versions
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import BOARD_GPUS, PARTITION_SIZES, DraSettings

_NVIDIA_PLUGIN_KEYS = ("version", "image", "runtimeClassName", "passDeviceSpecs")
_DRA_DEPLOYMENT_KEYS = ("version", "image", "driverRoot", "featureGates")
_NVIDIA_DRA_KEYS = (*_DRA_DEPLOYMENT_KEYS, "standardDeviceClasses")


def problems(pool: PoolKeys) -> Iterator[Problem]:
    publisher = roles.publisher(pool)
    if publisher == "device-plugin":
        yield from _own_plugin_problems(pool)
    elif publisher in ("nvidia-device-plugin", "host-device-plugin"):
        yield from _nvidia_plugin_problems(pool)
    elif publisher in ("dra", "host-dra") and pool.dra is not None:
        yield from _dra_problems(pool, pool.dra)
    if pool.container_gpus and (fix := _why_no_split(pool, pool.container_gpus)):
        yield Problem(("containerGpus",), fix, pool.container_gpus)
    if pool.whole_board and (cause := _why_no_whole_board(pool)):
        yield Problem(("wholeBoard",), f"could admit no VM, since {cause}; change that, or remove it", True)
    elif pool.whole_board and publisher == "dra" and pool.dra and pool.dra.standard_device_classes:
        fix = "cannot be enforced on NVIDIA's standard classes; turn dra.standardDeviceClasses off, or remove it"
        yield Problem(("wholeBoard",), fix, True)


def warnings(pool: PoolKeys) -> Iterator[Problem]:
    publisher = roles.publisher(pool)
    if roles.fabric_mode(pool) == "vgpu":
        return
    if publisher == "none":
        advice = "and dra.enabled is not on, so nothing offers this pool's GPUs; turn one on unless you run your own"
        yield Problem(("devicePlugin", "enabled"), f"is off {advice}", False, "no-publisher")
    elif publisher in ("dra", "host-dra") and pool.dra is not None:
        yield from _dra_warnings(pool, pool.dra)
    elif publisher == "gpu-fabric-dra" and pool.dra is not None:
        yield from _unused("dra", pool.dra.to_data(), _NVIDIA_DRA_KEYS, "it is for NVIDIA's DRA driver")
    elif pool.device_plugin.enabled is not False:
        yield from _plugin_warnings(pool)


def _own_plugin_problems(pool: PoolKeys) -> Iterator[Problem]:
    name = resources.base_name(pool)
    if pool.workload == "kata" and not all(part[0].isalpha() for part in name.split("/")):
        fix = "cannot name CDI devices for Kata; set a resourceName whose two parts each start with a letter"
        yield Problem(("devicePlugin", "resourceName"), fix, name)


def _why_no_whole_board(pool: PoolKeys) -> str | None:
    devices, layout = pool.devices, pool.device_plugin.partitions
    if roles.binder(pool) == "none" or roles.publisher(pool) == "none":
        return "gpu-fabric offers none of this pool's GPUs to VMs"
    if pool.container_gpus:
        return "containerGpus keeps part of each board"
    if (len(devices.addresses or ()) or devices.count or BOARD_GPUS) != BOARD_GPUS:
        return f"`devices` does not take the {BOARD_GPUS} GPUs of a board"
    if cards := [gpu.name for gpu in hardware.known_gpus(devices.ids).values() if gpu.nvswitch is False]:
        return f"the {cards[0]} is on no board with NVSwitches"
    if roles.fabric_mode(pool) != "shared-nvswitch":
        return "NVIDIA's DRA driver passes no NVSwitch through" if roles.binder(pool) == "publisher" else None
    fixed = roles.publisher(pool) == "device-plugin" and layout not in ("flexible", (BOARD_GPUS,))
    return f"devicePlugin.partitions has no partition of {BOARD_GPUS}" if fixed else None


def _why_no_split(pool: PoolKeys, count: int) -> str | None:
    """What the declaration alone has against this many GPUs for containers. IOMMU groups are known only on a node."""
    devices = pool.devices
    selected = len(devices.addresses or ()) or devices.count
    if selected and count >= selected:
        return f"leaves none of a node's {selected} GPUs for VMs; lower it, or use the workload container"
    if roles.fabric_mode(pool) != "shared-nvswitch":
        return None
    layout = pool.device_plugin.partitions if roles.publisher(pool) == "device-plugin" else "flexible"
    room = BOARD_GPUS - (1 if layout == "flexible" else sum(layout))
    if count in (sizes := [size for size in PARTITION_SIZES if size <= room]):
        return None
    choices = f"write one of {', '.join(map(str, [0, *sizes]))}"
    if layout == "flexible":
        return f"must be the size of one partition that leaves GPUs for VMs; {choices}"
    return f"must be the size of one partition that fits beside devicePlugin.partitions; {choices}, or list fewer"


def _nvidia_plugin_problems(pool: PoolKeys) -> Iterator[Problem]:
    name = pool.device_plugin.resource_name
    if name not in (None, resources.NVIDIA_GPU):
        fix = f"cannot be honoured: NVIDIA's device plugin offers {resources.NVIDIA_GPU} to containers; remove it"
        yield Problem(("devicePlugin", "resourceName"), fix, name)
    for key, listed in (("ids", pool.devices.ids), ("addresses", pool.devices.addresses)):
        if listed:
            fix = (
                "cannot be honoured: NVIDIA's device plugin offers every GPU of a node; "
                "remove it, or publish through DRA and select by devices.addresses"
            )
            yield Problem(("devices", key), fix, list(listed))


def _dra_problems(pool: PoolKeys, dra: DraSettings) -> Iterator[Problem]:
    if pool.workload == "container":
        if pool.devices.ids:
            fix = "cannot be honoured: the DRA driver gives no PCI ID for a container's GPU; use devices.addresses"
            yield Problem(("devices", "ids"), fix, list(pool.devices.ids))
        return
    for gate, other in versions.EXCLUSIVE_GATES:
        if other == versions.PASSTHROUGH_GATE and dra.feature_gates.get(gate):
            fix = "stops a driver that serves VMs from starting; remove it, or use the workload container"
            yield Problem(("dra", "featureGates", gate), fix, True)
    for pci_id in _pinned_gpus(pool):
        fix = (
            "pins a GPU to vfio at boot, but the DRA driver must find it on nvidia and binds it for each VM itself; "
            "remove it (a card's audio function may stay), or publish through the device plugin"
        )
        yield Problem(("nodeImage", "vfioIds"), fix, pci_id)


def _pinned_gpus(pool: PoolKeys) -> list[str]:
    image = pool.node_image
    if image is None:
        return []
    return sorted({*image.pinned_gpu_ids, *(set(image.vfio_ids) & set(pool.devices.ids or ()))})


def _plugin_warnings(pool: PoolKeys) -> Iterator[Problem]:
    plugin, publisher = pool.device_plugin, roles.publisher(pool)
    if pool.dra is not None and pool.dra.enabled:
        advice = "has no effect: the device plugin is on too, and wins; set devicePlugin.enabled: false to use DRA"
        yield Problem(("dra", "enabled"), advice, True, "device-plugin-wins")
    if not roles.runs_nvidia_plugin(pool):
        why = "the OS runs its own device plugin" if pool.workload == "container" else "it is for container pools"
        yield from _unused("devicePlugin", plugin.to_data(), _NVIDIA_PLUGIN_KEYS, why)
    if publisher != "device-plugin":
        yield from _unused("devicePlugin", plugin.to_data(), ("numaHints",), "it is for our own plugin, in VM pools")
    if publisher == "device-plugin" and plugin.resource_name == resources.NVIDIA_GPU:
        advice = "is what ordinary GPU containers ask for, and they cannot use a GPU on vfio; choose another name"
        yield Problem(("devicePlugin", "resourceName"), advice, plugin.resource_name)
    if plugin.partitions != "flexible":
        if roles.fabric_mode(pool) != "shared-nvswitch":
            advice = "has no effect until the pool's fabricManager.mode is shared-nvswitch"
            yield Problem(("devicePlugin", "partitions"), advice, list(plugin.partitions))
        elif spare := BOARD_GPUS - sum(plugin.partitions) - (pool.container_gpus or 0):
            advice = f"leaves {spare} of a board's {BOARD_GPUS} GPUs unused; add partitions to offer them"
            yield Problem(("devicePlugin", "partitions"), advice, list(plugin.partitions), "spare-gpus")


def _dra_warnings(pool: PoolKeys, dra: DraSettings) -> Iterator[Problem]:
    if roles.publisher(pool) == "host-dra":
        yield from _unused("dra", dra.to_data(), _DRA_DEPLOYMENT_KEYS, "the OS runs its own DRA driver")
        return
    if dra.is_newer_than_known:
        advice = "is newer than gpu-fabric knows, and is deployed like v{}.{}".format(*dra.release.minor)
        yield Problem(("dra", "version"), advice, dra.driver_version)
    tagged = versions.version_in_tag(dra.image)
    if tagged and versions.minor_of(tagged) != versions.minor_of(dra.driver_version):
        advice = f"is tagged {tagged}, but gets the settings of version {dra.driver_version}; make the two agree"
        yield Problem(("dra", "image"), advice, dra.image)


def _unused(section: str, given: dict[str, object], keys: tuple[str, ...], why: str) -> Iterator[Problem]:
    for key in keys:
        if given.get(key):
            yield Problem((section, key), f"has no effect: {why}; remove it", given[key])

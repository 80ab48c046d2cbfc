"""A pool's place in the support table."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum

from gpu_fabric import hardware
from gpu_fabric.spec import needs, roles, versions
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.pool_keys import PoolKeys

UNKNOWN = "unknown"  # a system or board that is not declared, or that we do not know
DRA_DRIVER_BRANCH = 565  # the oldest that the DRA driver asks for


class Trait(Enum):
    """What sets a row apart besides the axes. The value is how the manual says it."""

    NEEDS_DRIVER = "NVIDIA's driver on the host"
    SETS_FABRIC = "`fabricManager` applied on the host"
    FABRIC_CONFIG = "keys of `fabricmanager.cfg`"
    DISABLES_SWITCH = "`disable-switch` in `failureModes`"
    DISABLES_LOST_SWITCH = "`disable-switch` for `nvswitch` or `trunkLink`"
    POLICY = "`fabricManager`"
    OWN_DRIVER_IMAGE = "`driver.image`"
    HOST_SUBSCRIPTION = "`driver.hostSubscription`, the default for a RHEL tag"
    PACKAGE_MIRROR = "`driver.repoConfigMap`"
    PINNED_DRIVER = "`driver.version`"
    DRIVER_TOO_OLD = "a driver older than the GPUs' [oldest](limits.md#known-gpus)"
    DRIVER_UNLISTED = "a driver older than the first that [lists](limits.md#known-gpus) the GPUs"
    DRIVER_BEFORE_DRA = f"a driver older than {DRA_DRIVER_BRANCH}"
    NVIDIA_VARIANT = "an NVIDIA variant"
    VARIANT_BEFORE_DRA = "a variant for Kubernetes before 1.34"
    PSMISC = "psmisc in `nodeImage.packages`"
    VFIO_IDS = "`nodeImage.vfioIds`"
    GRACE_CPU = "`nodeImage.cpu: grace`"
    IDS = "`devices.ids`"
    UNKNOWN_ID = "an ID that has no [row](limits.md#known-gpus)"
    A100 = "an HGX A100"
    MAY_HAVE_AUDIO = "cards that may have audio or USB"
    KUBEVIRT_GRACE = "a Grace GPU that KubeVirt knows"
    OTHER_GRACE = "a Grace GPU that KubeVirt does not know"
    CONTAINER_GPUS = "`containerGpus`"
    WHOLE_BOARD = "`wholeBoard`"
    NVIDIA_PLUGIN = "NVIDIA's device plugin, deployed by us"
    DEVICE_SPECS = "`devicePlugin.passDeviceSpecs`"
    DRA_PARTITIONS = "DRA driver v0.5 or later"
    DRA_UNBINDS_AUDIO = "a DRA driver that unbinds audio (v0.5)"
    OWN_DRA_FILES = "`dra.image` or `dra.driverRoot`"


@dataclass(frozen=True)
class Setup:
    """A pool, with the system and the GPUs that are known of it: declared, or as one node shows them."""

    pool: PoolKeys
    image: NodeImageSettings | None
    ids: tuple[str, ...]
    axes: dict[str, frozenset[str]]
    """By axis. Only `board` can have more than one value."""
    traits: frozenset[Trait]

    @property
    def gpus(self) -> dict[str, hardware.Gpu]:
        return hardware.known_gpus(self.ids)

    @property
    def oldest_driver(self) -> int:
        return max((gpu.oldest_driver or 0 for gpu in self.gpus.values()), default=0)

    @property
    def listed_driver(self) -> int:
        return max((gpu.listed_driver or 0 for gpu in self.gpus.values()), default=0)


def setup_of(pool: PoolKeys, image: NodeImageSettings | None = None, ids: Collection[str] = ()) -> Setup:
    """`image` and `ids` are what a node shows. Each counts only where the pool declares none."""
    image, gpu_ids = pool.node_image or image, pool.devices.ids or tuple(sorted(set(ids)))
    gpus = hardware.known_gpus(gpu_ids).values()
    boards = {gpu.board for gpu in gpus} | ({UNKNOWN} if not gpus or hardware.unknown_ids(gpu_ids) else set())
    single = {
        "system": image.os if image else UNKNOWN,
        "workload": pool.workload,
        "publisher": roles.publisher(pool),
        "binder": roles.binder(pool),
        "mode": roles.fabric_mode(pool),
        "source": roles.driver_source(pool),
    }
    axes = {axis: frozenset({value}) for axis, value in single.items()} | {"board": frozenset(boards)}
    found = (*_of_policy(pool, gpus), *_of_image(image), *_of_gpus(pool, gpu_ids), *_of_publishers(pool))
    return Setup(pool, image, gpu_ids, axes, frozenset(trait for trait, holds in found if holds))


_Traits = Iterator[tuple[Trait, object]]


def _of_policy(pool: PoolKeys, gpus: Collection[hardware.Gpu]) -> _Traits:
    yield Trait.NEEDS_DRIVER, needs.needs_nvidia_driver(pool)
    yield Trait.POLICY, pool.fabric_manager
    if (settings := roles.host_settings(pool)) is None:
        return
    modes, driver = settings.failure_modes, settings.driver
    yield Trait.SETS_FABRIC, True
    yield Trait.FABRIC_CONFIG, settings.config.keys() - {"FABRIC_MODE"}
    yield Trait.DISABLES_SWITCH, "disable-switch" in (modes.access_link, modes.trunk_link, modes.nvswitch)
    yield Trait.DISABLES_LOST_SWITCH, "disable-switch" in (modes.trunk_link, modes.nvswitch)
    yield Trait.OWN_DRIVER_IMAGE, driver.image
    yield Trait.HOST_SUBSCRIPTION, driver.uses_host_subscription
    yield Trait.PACKAGE_MIRROR, driver.repo_config_map
    if driver.version:
        branch = int(driver.version.split(".")[0])
        yield Trait.PINNED_DRIVER, True
        yield Trait.DRIVER_BEFORE_DRA, branch < DRA_DRIVER_BRANCH
        yield Trait.DRIVER_TOO_OLD, any(branch < (gpu.oldest_driver or 0) for gpu in gpus)
        yield Trait.DRIVER_UNLISTED, any(branch < (gpu.listed_driver or 0) for gpu in gpus)


def _of_image(image: NodeImageSettings | None) -> _Traits:
    if image is not None:
        yield Trait.NVIDIA_VARIANT, image.is_nvidia_variant
        yield Trait.VARIANT_BEFORE_DRA, (image.kubernetes_version or (0, 0)) < needs.BOTTLEROCKET_DRA_KUBERNETES
        yield Trait.PSMISC, "psmisc" in (image.packages or ())
        yield Trait.VFIO_IDS, image.vfio_ids
        yield Trait.GRACE_CPU, image.cpu == "grace"


def _of_gpus(pool: PoolKeys, ids: tuple[str, ...]) -> _Traits:
    gpus = hardware.known_gpus(ids)
    on_grace = {pci_id for pci_id, gpu in gpus.items() if gpu.on_grace}
    yield Trait.IDS, pool.devices.ids
    yield Trait.UNKNOWN_ID, hardware.unknown_ids(ids)
    yield Trait.A100, any(gpu.board == hardware.HGX_A100 for gpu in gpus.values())
    yield Trait.MAY_HAVE_AUDIO, not ids or any(pci_id not in gpus or gpus[pci_id].audio for pci_id in ids)
    yield Trait.KUBEVIRT_GRACE, on_grace & hardware.KUBEVIRT_GRACE_IDS
    yield Trait.OTHER_GRACE, on_grace - hardware.KUBEVIRT_GRACE_IDS


def _of_publishers(pool: PoolKeys) -> _Traits:
    yield Trait.CONTAINER_GPUS, pool.container_gpus
    yield Trait.WHOLE_BOARD, pool.whole_board
    yield Trait.NVIDIA_PLUGIN, roles.runs_nvidia_plugin(pool)
    yield Trait.DEVICE_SPECS, pool.device_plugin.pass_device_specs
    if (dra := pool.dra) is not None:
        yield Trait.DRA_PARTITIONS, versions.PARTITION_GATE in dra.release.gates
        yield Trait.DRA_UNBINDS_AUDIO, dra.release.unbinds_audio
        yield Trait.OWN_DRA_FILES, dra.image or dra.driver_root

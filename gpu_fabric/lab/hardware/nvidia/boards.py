"""The simulated boards' module IDs and partitions, after public listings of real ones."""

from gpu_fabric.lab.hardware.machines import Machine

Table = dict[int, tuple[int, ...]]  # module IDs, by partition ID

_HALVES = ((1, 2, 3, 4, 5, 6, 7, 8), (1, 2, 3, 4), (5, 6, 7, 8))
_SINGLES = tuple((module,) for module in range(1, 9))
_HOPPER: Table = dict(enumerate((*_HALVES, (1, 3), (2, 4), (5, 7), (6, 8), *_SINGLES)))
_BLACKWELL: Table = dict(enumerate((*_HALVES, (1, 2), (3, 4), (5, 6), (7, 8), *_SINGLES), 1))

# The module ID of each GPU in PCI order, on two real servers.
_USUAL_WIRING = (2, 4, 1, 3, 7, 5, 6, 8)
_WIRING = dict.fromkeys(("hgx-b200", "hgx-h100-shared-groups"), (5, 7, 6, 8, 1, 3, 2, 4))


def has_nvlink5(machine: Machine) -> bool:
    return any(switch.vpd for switch in machine.nvswitches)


def partitions(machine: Machine) -> Table:
    """The A100 gets Hopper's, for want of a listing."""
    return _BLACKWELL if has_nvlink5(machine) else _HOPPER


def module_ids(machine: Machine) -> dict[str, int]:
    """By address. A card with no NVSwitch has a number too."""
    addresses = sorted(gpu.address for gpu in machine.gpus)
    wiring = _WIRING.get(machine.name, _USUAL_WIRING) if machine.nvswitches else ()
    return dict.fromkeys(addresses, 1) | dict(zip(addresses, wiring, strict=False))

"""Which functions of one host a GPU group takes."""

from gpu_fabric import pci
from gpu_fabric.plan.node_plan import GpuGroup


def selection_of(group: GpuGroup, inventory: pci.Inventory) -> pci.Selection:
    """The binder's selection. NVSwitches go to vfio only with the whole board: GPUs that stay need them on the host."""
    devices = group.devices

    def selection(nvswitches: bool) -> pci.Selection:
        return pci.Selection(devices.ids or (), devices.addresses or (), nvswitches, devices.allow_boot_display)

    gpus_only = selection(nvswitches=False)
    if group.binder != "agent" or group.fabric_mode != "full-passthrough" or not inventory.nvswitches:
        return gpus_only
    taken = pci.select(inventory, gpus_only).gpus
    # A card of another model, such as a display card, is not on the board.
    board = [gpu for gpu in inventory.gpus if gpu.id in {each.id for each in taken}]
    return selection(nvswitches=len(taken) == len(board) and len(taken) > 1)

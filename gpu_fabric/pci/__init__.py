"""A host's GPUs, and moving them between host drivers and vfio. Standard library only."""

from gpu_fabric.pci.address import normalize_address, normalize_id
from gpu_fabric.pci.binder import Binder
from gpu_fabric.pci.checks import why_no_iommu
from gpu_fabric.pci.diagnosis import Diagnosis, diagnose
from gpu_fabric.pci.groups import UsableGroup, usable_groups
from gpu_fabric.pci.holders import Holder, holders
from gpu_fabric.pci.inventory import Card, Function, Inventory, Kind, is_vfio, scan
from gpu_fabric.pci.report import Move, Notice, Reason, Report
from gpu_fabric.pci.selection import Selected, Selection, select

__all__ = [
    "Binder",
    "Card",
    "Diagnosis",
    "Function",
    "Holder",
    "Inventory",
    "Kind",
    "Move",
    "Notice",
    "Reason",
    "Report",
    "Selected",
    "Selection",
    "UsableGroup",
    "diagnose",
    "holders",
    "is_vfio",
    "normalize_address",
    "normalize_id",
    "scan",
    "select",
    "usable_groups",
    "why_no_iommu",
]

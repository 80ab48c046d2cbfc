"""Lets a module that has moved be imported by its old name."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "gpu_fabric."
_MOVED = {
    "controller.gpu_operator": "compat.controller_gpu_operator",
    "controller.kubevirt": "compat.controller_kubevirt",
    "kube.clock": "kube.timestamps",
    "manifests.vm": "manifests.guest.vm",
    "manifests.vm_pool": "manifests.guest.pool",
    "spec.node": "api.gpu_node",
    "spec.vm": "spec.guest.vm",
    "spec.vm_pool": "spec.guest.pool",
}


class Finder:
    """An entry for `sys.meta_path`, and the loader of the modules that it finds."""

    def find_spec(self, name: str, _path: object = None, _target: object = None, /) -> ModuleSpec | None:
        moved = name.startswith(_PACKAGE) and name.removeprefix(_PACKAGE) in _MOVED
        return ModuleSpec(name, self) if moved else None  # type: ignore[arg-type]

    def create_module(self, _spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        new_name = _PACKAGE + _MOVED[module.__name__.removeprefix(_PACKAGE)]
        sys.modules[module.__name__] = importlib.import_module(new_name)

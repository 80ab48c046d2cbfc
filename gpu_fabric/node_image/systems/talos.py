"""A Talos machine configuration patch, and the Image Factory schematic that goes with it."""

from collections.abc import Iterator
from typing import Any

from gpu_fabric.formats import yaml_text
from gpu_fabric.formats.plain_data import to_data, value_at, without_empty
from gpu_fabric.node_image.merge.checks import check_labels, check_taint_objects, check_taints
from gpu_fabric.node_image.merge.merger import Merger, is_deletion, respell_kind
from gpu_fabric.node_image.reading import talos as reading
from gpu_fabric.node_image.result import Rendered
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec.needs import Needs, needs_nvidia_driver

_NVIDIA_MODULES = ("nvidia", "nvidia_uvm", "nvidia_drm", "nvidia_modeset")
_KINDS_OF_1_14 = ("KernelModuleConfig", "KubeNodeConfig", "KubeletConfig")
_KIND_BY_OLD_KEY = {
    "kernel": "KernelModuleConfig",
    "kubelet": "KubeletConfig",
    "nodeAnnotations": "KubeNodeConfig",
    "nodeLabels": "KubeNodeConfig",
    "nodeTaints": "KubeNodeConfig",
}
_UNIQUE = ("modules", "podSubnets", "serviceSubnets", "systemExtensions")

Document = dict[str, Any]


def render(needs: Needs, user_data: str, merger: Merger) -> Rendered:
    ours = _documents(needs) if needs.image.is_at_least(1, 14) else _machine_section(needs)
    patch = {_identity(document): document for document in ours}
    given: dict[tuple[str, str], list[Document]] = {}
    schematics = []
    for theirs in yaml_text.load(user_data, "write a strategic merge patch, as a JSON patch cannot be merged"):
        respell_kind(theirs, (*_KINDS_OF_1_14, "PCIDriverRebindConfig", "SecurityProfileConfig"))
        if "kind" not in theirs and theirs.keys() & {"customization", "overlay"}:
            merger.list_at(theirs, "customization", "extraKernelArgs")
            reading.read_schematic(merger.notes, theirs)
            schematics.append(theirs)
        else:
            given.setdefault(_identity(theirs), []).append(theirs)
    schematic = merger.merge(_schematic(needs), merger.fold(schematics, (), _UNIQUE))
    for identity, group in given.items():
        place = tuple(part for part in identity if part)
        own, theirs = patch.get(identity), merger.fold(group, place, _UNIQUE)
        _check(needs, theirs, merger)
        reading.read_document(merger.notes, theirs)
        if deletions := list(_deletions(own, theirs, place)):
            for deleted in deletions:
                merger.refuse(
                    deleted, "`$patch: delete` would remove what the pool needs; remove it, or change the pool"
                )
            continue
        if own and own.get("image") == "" and "image" in theirs:
            del own["image"]
        patch[identity] = merger.merge(own or {}, theirs, place)
    # The machine section has no kind, and stays first.
    documents = sorted(patch.values(), key=lambda document: "kind" in document) or [{"machine": {}}]
    return Rendered(
        yaml_text.dump(*documents),
        to_data(documents, yaml_1_2=True),
        yaml_text.dump(schematic),
        to_data(schematic, yaml_1_2=True),
    )


def _modules(needs: Needs) -> list[Document]:
    pinned = [f"ids={','.join(needs.image.vfio_ids)}"] if needs.image.vfio_ids else []
    names = needs.modules + (_NVIDIA_MODULES if needs_nvidia_driver(needs.pool) else ())
    modules = ({"name": name, "parameters": pinned if name == "vfio_pci" else []} for name in dict.fromkeys(names))
    return [without_empty(module) for module in modules]


def _kubelet_config(needs: Needs) -> Document:
    """The kubelet's configuration, with our taints.

    Talos would keep trying to put back a taint of its own, so the kubelet registers with ours instead.
    """
    return without_empty({"registerWithTaints": [taint.to_data() for taint in needs.taints]})


def _machine_section(needs: Needs) -> list[Document]:
    machine = {
        "kernel": {"modules": _modules(needs)},
        "kubelet": {"extraConfig": _kubelet_config(needs)},
        "nodeLabels": needs.labels,
    }
    return [{"machine": without_empty(machine)}]


def _documents(needs: Needs) -> list[Document]:
    documents = [{"kind": "KernelModuleConfig", **module} for module in _modules(needs)]
    if needs.labels:
        documents.append({"kind": "KubeNodeConfig", "labels": needs.labels})
    if needs.taints:
        # The schema requires `image`, and in a patch an empty one keeps the node's own.
        documents.append({"kind": "KubeletConfig", "image": "", "config": _kubelet_config(needs)})
    if needs.disables_isolation:
        documents.append({"kind": "SecurityProfileConfig", "workloadIsolation": False})
    return [{"apiVersion": "v1alpha1", **document} for document in documents]


def _schematic(needs: Needs) -> Document:
    extensions = ["kata-containers"] if needs.pool.workload == "kata" else []
    if needs_nvidia_driver(needs.pool):
        # Fabric Manager fails on a host with no NVSwitch, so only a pool that declares it gets it.
        fabric = ["nvidia-fabricmanager"] if needs.pool.fabric_manager else []
        branch = needs.image.driver_branch or "production"
        modules = reading.EXTENSION_BY_MODULE_TYPE[needs.image.kernel_module_type or "open"]
        extensions += [f"{name}-{branch}" for name in ("nvidia-container-toolkit", *fabric, modules)]
    customization = {
        "extraKernelArgs": list(needs.kernel_arguments),
        "systemExtensions": {"officialExtensions": [f"siderolabs/{name}" for name in extensions]},
    }
    return {"customization": without_empty(customization)}


def _identity(document: Document) -> tuple[str, str]:
    return str(document.get("kind", "")), str(document.get("name", ""))


def _deletions(ours: Any, theirs: Any, path: KeyPath) -> Iterator[KeyPath]:
    """The places where `theirs` deletes something that we write."""
    if ours is not None and is_deletion(theirs):
        yield path
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        for key, value in ours.items():
            yield from _deletions(value, theirs.get(key), (*path, key))
    elif isinstance(ours, list) and isinstance(theirs, list):
        # An item is chosen by a key and value beside `$patch`.
        pairs = [pair for own in ours if isinstance(own, dict) for pair in own.items()]
        for index, item in enumerate(theirs):
            if is_deletion(item) and any(pair in pairs for pair in item.items()):
                yield (*path, index)


def _check(needs: Needs, theirs: Document, merger: Merger) -> None:
    kind, _ = _identity(theirs)
    if not kind:
        _check_machine_section(needs, theirs, merger)
    elif not (kind.isascii() and kind.isalnum()):
        merger.refuse(("kind",), "is not a kind; use ASCII letters and digits only, as in KubeNodeConfig", kind)
    elif kind in _KINDS_OF_1_14 and not needs.image.is_at_least(1, 14):
        merger.refuse(("kind",), "exists from Talos 1.14 on; use `machine`, or raise nodeImage.version", kind)
    elif kind == "KubeNodeConfig":
        _check_labels(merger.mapping_at(theirs, "labels"), (kind, "labels"), merger)
    elif kind == "KernelModuleConfig":
        _check_module(needs, theirs, merger)
    elif kind == "KubeletConfig":
        _check_kubelet_arguments(needs, theirs, merger, "extraArgs")
        check_taint_objects(merger, theirs, "config", "registerWithTaints")


def _check_machine_section(needs: Needs, theirs: Document, merger: Merger) -> None:
    for key in sorted(theirs.keys() - {"cluster", "debug", "machine", "persist", "version"}):
        merger.refuse((key,), "is not part of a Talos patch; use machine, cluster, customization, or a `kind`")
    machine = merger.mapping_at(theirs, "machine")
    if needs.image.is_at_least(1, 14):
        for key in sorted(machine.keys() & _KIND_BY_OLD_KEY.keys()):
            fix = f'move it to a {_KIND_BY_OLD_KEY[key]} document, or set nodeImage.version to "1.13"'
            merger.refuse(("machine", key), f"cannot be mixed with the documents of Talos 1.14; {fix}")
    _check_labels(merger.mapping_at(theirs, "machine", "nodeLabels"), ("machine", "nodeLabels"), merger)
    merger.list_at(theirs, "machine", "install", "extraKernelArgs")
    _check_kubelet_arguments(needs, theirs, merger, "machine", "kubelet", "extraArgs")
    check_taint_objects(merger, theirs, "machine", "kubelet", "extraConfig", "registerWithTaints")
    for module in merger.list_at(theirs, "machine", "kernel", "modules"):
        _check_module(needs, module, merger)


def _check_labels(labels: Document, path: KeyPath, merger: Merger) -> None:
    if not is_deletion(labels):
        check_labels(merger, {key: value for key, value in labels.items() if not is_deletion(value)}, path)


def _check_module(needs: Needs, module: object, merger: Merger) -> None:
    merger.list_at(module, "parameters")
    if needs.image.vfio_ids and value_at(module, "name") == "vfio-pci":
        advice = "is vfio_pci under another name, and Talos may load it first, without our IDs; write vfio_pci"
        merger.warn(("vfio-pci",), advice)


def _check_kubelet_arguments(needs: Needs, theirs: Document, merger: Merger, *path: str) -> None:
    given = value_at(theirs, *path, "register-with-taints")
    if given and isinstance(given, str):
        check_taints(merger, given.split(","), (*path, "register-with-taints"))
    for taint in needs.taints:
        if given is not None and str(taint) not in str(given):
            fix = f"would replace {taint}, which the pool needs; add it there, or use registerWithTaints"
            merger.refuse((*path, "register-with-taints"), fix, given)

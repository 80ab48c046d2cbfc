"""The objects of NVIDIA's GPU Operator, and the annotation that lists our edits of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from gpu_fabric.api.views.base import Data, Labels, View, at, list_at, metadata_of
from gpu_fabric.api.views.pods import environment_of
from gpu_fabric.spec import names

EDITS_ANNOTATION = f"{names.GROUP}/driver-environment"
_FORMAT_VERSION = 1


class EnvEntry(NamedTuple):
    """An entry of an `env` list. `data` is all of it, to write back."""

    name: str
    value: str
    data: Data

    @classmethod
    def of(cls, data: Data) -> "EnvEntry":
        return cls(data["name"], data.get("value", ""), data)


class EnvironmentEdits(NamedTuple):
    """The pools that we edit a driver's environment for, and the entry that each of ours replaced, if any."""

    pools: list[str]
    replaced: Mapping[str, EnvEntry | None]

    def to_text(self) -> str:
        replaced = {name: entry.data if entry else None for name, entry in self.replaced.items()}
        return json.dumps({"version": _FORMAT_VERSION, "pools": self.pools, "replaced": replaced}, sort_keys=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class OperatorDriverView(View):
    """A ClusterPolicy or NVIDIADriver, as far as it describes the driver's pods and how containers get GPUs."""

    enabled: bool
    defers_to_nvidia_drivers: bool
    node_selector: Labels
    environment: tuple[EnvEntry, ...]
    has_plugin: bool  # it deploys NVIDIA's device plugin
    configures_plugin: bool  # with a file, which may share each GPU out
    toolkit_needs_cdi: bool  # it deploys a toolkit that does not make NVIDIA's runtime the default

    @classmethod
    def of(cls, obj: Data) -> Self:
        driver = (at(obj, "spec", "driver") if obj["kind"] == "ClusterPolicy" else obj.get("spec")) or {}

        def is_on(section: str) -> bool:
            return obj["kind"] == "ClusterPolicy" and at(obj, "spec", section, "enabled") is not False

        toolkit = {each["name"]: each.get("value") for each in list_at(obj, "spec", "toolkit", "env")}
        is_default = toolkit.get("NVIDIA_RUNTIME_SET_AS_DEFAULT") == "true"
        return cls(
            **metadata_of(obj),
            has_plugin=is_on("devicePlugin"),
            configures_plugin=bool(at(obj, "spec", "devicePlugin", "config", "name")),
            toolkit_needs_cdi=is_on("toolkit") and is_on("cdi") and not is_default,
            enabled=driver.get("enabled", True),
            defers_to_nvidia_drivers=bool(driver.get("useNvidiaDriverCRD")),
            node_selector=driver.get("nodeSelector") or {},
            environment=tuple(map(EnvEntry.of, list_at(driver, "env"))),
        )

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name}"

    def edits(self) -> EnvironmentEdits | None:
        """Our edits so far, or None if their annotation cannot be read."""
        text = self.annotations.get(EDITS_ANNOTATION)
        if text is None:
            return EnvironmentEdits([], {})
        try:
            stored = json.loads(text)
            replaced = {name: None if e is None else EnvEntry.of(e) for name, e in stored["replaced"].items()}
            well_formed = all(entry is None or entry.name == name for name, entry in replaced.items())
            well_formed = well_formed and all(isinstance(name, str) for name in stored["pools"])
            readable = stored["version"] == _FORMAT_VERSION and well_formed
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        return EnvironmentEdits(stored["pools"], replaced) if readable else None


@dataclass(frozen=True, slots=True, kw_only=True)
class OperandPodView(View):
    """Any pod on a node, as far as it shows whether and how the operator runs it, and whether it may have a GPU."""

    node_selector: Labels
    environment: Labels
    limits: frozenset[str]  # the resources that it asks for
    has_claims: bool
    ended: bool

    @classmethod
    def of(cls, obj: Data) -> Self:
        spec = obj["spec"]
        containers = (*list_at(spec, "initContainers"), *list_at(spec, "containers"))
        return cls(
            **metadata_of(obj),
            node_selector=spec.get("nodeSelector") or {},
            environment=dict(environment_of(spec)),
            limits=frozenset(name for each in containers for name in at(each, "resources", "limits") or ()),
            has_claims=bool(spec.get("resourceClaims")),
            ended=at(obj, "status", "phase") in ("Succeeded", "Failed"),
        )

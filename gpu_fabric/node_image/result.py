"""What rendering gives."""

from dataclasses import dataclass, field
from typing import Any

from gpu_fabric.problems import Problem


@dataclass(frozen=True)
class Rendered:
    """One renderer's output."""

    text: str
    """The user data, ready to paste."""
    data: Any
    """The same as plain data: Bottlerocket's tables, the cloud-config, the NodeConfig, or a list of documents."""
    schematic_text: str | None = None
    """Talos: the Image Factory schematic."""
    schematic: dict[str, Any] | None = None
    """Talos: the schematic as plain data."""


@dataclass(frozen=True, kw_only=True)
class NodeImage(Rendered):
    """A pool's node settings. The lists and labels are what the pool asks for, before user data is merged in."""

    os: str
    kernel_arguments: list[str]
    modules: list[str]
    labels: dict[str, str]
    taints: list[dict[str, str]]
    warnings: list[Problem] = field(default_factory=list)

    def to_data(self) -> dict[str, Any]:
        """Plain camelCase data, as in a component's outputs."""
        talos = {"schematicText": self.schematic_text, "schematic": self.schematic} if self.schematic_text else {}
        return {
            "os": self.os,
            "text": self.text,
            "data": self.data,
            "kernelArguments": self.kernel_arguments,
            "modules": self.modules,
            "labels": self.labels,
            "taints": self.taints,
            **talos,
        }

"""The TypedDicts of pulumi_gpu_fabric.args, generated from the models."""

import textwrap
import types
import typing
from typing import Annotated, Literal, get_args, get_origin

from pydantic import JsonValue

from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.marks import marks_of
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.guest.pool import PoolOutput
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from gpu_fabric.spec.quota import QuotaSpec
from gpu_fabric.spec.standalone import StandaloneDraDriver, StandalonePolicy, StandalonePool
from tools.keys import one_line, type_name

_ROOTS: dict[type[Model], str] = {
    ClusterSpec: "GpuPassthroughClusterArgs",
    StandalonePool: "GpuPoolArgs",
    StandalonePolicy: "FabricManagerPolicyArgs",
    StandaloneDraDriver: "DraDriverArgs",
    QuotaSpec: "GpuQuotaArgs",
    VirtualMachineSpec: "GpuVirtualMachineArgs",
    KataPodSpec: "KataPodArgs",
}
_HEADER = '''"""The components' arguments. Generated from gpu_fabric.spec by `make generated`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from pulumi import Input
'''


def render() -> str:
    classes: dict[str, str] = {}

    def class_for(model: type[Model], path: tuple[str, ...]) -> str:
        name = _ROOTS.get(model) or f"{type_name(model)}Args"
        lines = [f"class {name}(TypedDict, total=False):", _docstring(model.__doc__), ""]
        for key, field in model.model_fields.items():
            plain = marks_of(model)[key].plain
            text = type_for(field.annotation, (*path, key), plain)
            text = text if plain else f"Input[{text}]"
            # At the top level a required key may come either in `args` or as a keyword.
            lines += [f"    {key}: {f'Required[{text}]' if field.is_required() and model not in _ROOTS else text}"]
            lines += [_docstring(field.description)]
        classes.setdefault(name, "\n".join(lines))
        return name

    def type_for(annotation: object, path: tuple[str, ...], plain: bool) -> str:
        origin, parts = get_origin(annotation), get_args(annotation)
        if origin is Annotated:
            return type_for(parts[0], path, plain)
        if origin is Literal:
            return f"Literal[{', '.join(map(repr, parts))}]"
        if origin in (types.UnionType, typing.Union):
            return " | ".join(type_for(part, path, plain) for part in parts)
        if origin in (tuple, dict):
            item = type_for(parts[1 if origin is dict else 0], path, plain)
            item = item if plain else f"Input[{item}]"
            return f"Mapping[str, {item}]" if origin is dict else f"Sequence[{item}]"
        if annotation is JsonValue:
            return "Any"
        if annotation is PoolOutput:  # passed on whole
            return "Mapping[str, Any]"
        if isinstance(annotation, type) and issubclass(annotation, Model):
            return class_for(annotation, path)
        return "None" if annotation is type(None) else typing.cast(type, annotation).__name__

    for model in _ROOTS:
        class_for(model, ())
    return "\n\n".join([f"{_HEADER}\n__all__ = {sorted(classes)!r}", *classes.values()]) + "\n"


def _docstring(text: str | None) -> str:
    return textwrap.fill(f'"""{one_line(text)}"""', 116, initial_indent="    ", subsequent_indent="    ")

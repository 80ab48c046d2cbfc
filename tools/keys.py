"""The components' keys, read from the models. Every generated file starts from these."""

import ast
import functools
import inspect
import itertools
import textwrap
from dataclasses import dataclass
from typing import Any, get_args

from pydantic.alias_generators import to_camel
from pydantic_core import to_jsonable_python

import pulumi_gpu_fabric as components
from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.marks import Marks, marks_of
from gpu_fabric.spec.base.model import Model
from gpu_fabric.spec.base.openapi import structural_schema
from gpu_fabric.spec.guest.pool import PoolOutput
from gpu_fabric.spec.guest.vm import VirtualMachineSpec
from gpu_fabric.spec.quota import QuotaSpec
from gpu_fabric.spec.standalone import StandaloneDraDriver, StandalonePolicy, StandalonePool

Schema = dict[str, Any]

MODEL_BY_COMPONENT: dict[type, type[Model]] = {
    components.GpuPassthroughCluster: ClusterSpec,
    components.GpuPool: StandalonePool,
    components.FabricManagerPolicy: StandalonePolicy,
    components.DraDriver: StandaloneDraDriver,
    components.GpuQuota: QuotaSpec,
    components.GpuVirtualMachine: VirtualMachineSpec,
}


@dataclass(frozen=True)
class Key:
    """One key of a model. `schema` holds its type and limits."""

    path: tuple[str, ...]
    python_name: str
    description: str
    required: bool
    default: object
    schema: Schema
    marks: Marks

    @property
    def name(self) -> str:
        return self.path[-1]

    @property
    def plain(self) -> bool:
        return self.marks.plain

    @property
    def model(self) -> type[Model] | None:
        return self.marks.model

    @property
    def opaque(self) -> bool:
        """Another component's output, which is passed on whole."""
        return self.model is PoolOutput

    @property
    def is_free_form(self) -> bool:
        """A mapping in another project's terms, which is passed on whole."""
        return self.schema.get("type") == "object" and "x-kubernetes-preserve-unknown-fields" in self.schema

    @property
    def children(self) -> list["Key"]:
        return keys_of(self.model, self.path) if self.model and not self.opaque else []


@functools.cache
def keys_of(model: type[Model], path: tuple[str, ...] = ()) -> list[Key]:
    """The required keys come first."""
    schemas = structural_schema(model, rules=False)["properties"]
    keys = []
    for name, field in model.model_fields.items():
        marks = marks_of(model)[name]
        default = None if field.is_required() or marks.model else field.get_default(call_default_factory=True)
        key = to_camel(name)
        about = one_line(field.description)
        keys.append(
            Key((*path, key), name, about, field.is_required(), to_jsonable_python(default), schemas[key], marks)
        )
    return sorted(keys, key=lambda each: not each.required)


def type_name(model: type[Model]) -> str:
    return model.__name__.removesuffix("Settings").removesuffix("Spec")


def outputs_of(component: type) -> dict[str, tuple[Any, str]]:
    """The type of each output's value, and its docstring."""
    ours = (owner for owner in component.__mro__ if owner.__module__.startswith(components.__name__))
    return {name: (get_args(kind)[0], about) for owner in ours for name, (kind, about) in attributes_of(owner).items()}


def attributes_of(owner: type) -> dict[str, tuple[Any, str]]:
    """The annotation and the docstring of each public attribute that a class declares."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
    assert isinstance(definition, ast.ClassDef)
    attributes = {}
    for first, second in itertools.pairwise(definition.body):
        if isinstance(first, ast.AnnAssign) and not (name := ast.unparse(first.target)).startswith("_"):
            assert isinstance(second, ast.Expr), f"{name} needs a docstring"
            attributes[name] = inspect.get_annotations(owner)[name], one_line(ast.literal_eval(second.value))
    return attributes


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())

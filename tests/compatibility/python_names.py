"""The surface that Python programs see."""

import dataclasses
import dis
import enum
import importlib
import inspect
import itertools
import typing

import pydantic

_INNER = {
    "cli": "binding commands device_options fabric host_options insight inspection",
    "controller": "gpu_operator kubevirt",
    "lab.hardware": "host machines",
    "manifests": "driver kubevirt publishers vm vm_pool",
    "pci": "address binder diagnosis groups holders inventory report selection",
    "spec": "fabric files resources",
}
_OUTER = "cli fabric host lab.hardware lab.nvidia node_image node_image.aws outcome pci publish spec"
# Every module of the first release that has an `__all__`, but for five that no package exported and that only served
# the insides of a command or of the agent: cli.hosts, cli.moving, cli.shortcut, agent.fabric and agent.publishing.
MODULES = (
    *(f"pulumi_gpu_fabric{name}" for name in ("", ".args", ".stack", ".virtual_machine")),
    *(f"gpu_fabric.{name}" for name in _OUTER.split()),
    *(f"gpu_fabric.{package}.{name}" for package, names in _INNER.items() for name in names.split()),
)
_PROTOCOLS = ("__call__", "__enter__", "__exit__", "__iter__", "__len__")


def collect(modules=MODULES):
    surface = {}
    for name in modules:
        module = importlib.import_module(name)
        members = surface[f"python {name}"] = {}
        for key in module.__all__:
            value = getattr(module, key)
            members[key] = "" if inspect.isclass(value) else _about(value)
            if inspect.isclass(value):
                _add_class(surface, f"python {name}.{key}", value)
    return surface


def _add_class(surface, subject, cls):
    if typing.is_typeddict(cls):
        keys = {key: "required" if key in cls.__required_keys__ else "" for key in cls.__annotations__}
        surface[subject] = dict(sorted(keys.items()))
        return
    if issubclass(cls, enum.Enum):
        surface[subject] = {name: f"value={member.value}" for name, member in cls.__members__.items()}
        return
    members = surface[subject] = {}
    own = [base for base in cls.__mro__ if "gpu_fabric" in base.__module__]
    foreign = next(base for base in cls.__mro__ if base not in own)
    if foreign not in (object, typing.Generic, typing.Protocol):
        members[f"is-a-{foreign.__name__}"] = ""
    if issubclass(cls, pydantic.BaseModel):
        _add_fields(surface, subject, cls)
    elif foreign is not typing.Protocol and (not issubclass(cls, BaseException) or inspect.isfunction(cls.__init__)):
        members[""] = _signature(cls)
    if issubclass(cls, tuple):
        members["unpacks"] = f"to={'|'.join(cls._fields)}"  # one more field would break `a, b = value`
    for name in sorted({name for base in own for name in _names_in(base)} - members.keys()):
        if not name.startswith(("_", "model_")) or name in _PROTOCOLS:
            static = inspect.getattr_static(cls, name, None)
            is_method = inspect.isfunction(static) or isinstance(static, classmethod | staticmethod)
            members[name] = _signature(getattr(cls, name), skip=inspect.isfunction(static)) if is_method else ""


def _add_fields(surface, subject, model):
    members = surface.setdefault(subject, {})
    for name, field in model.model_fields.items():
        members[name] = "required" if field.is_required() else f"default={_literal(field.default)}"
        for nested in _models_in(field.annotation):
            _add_fields(surface, f"{subject}.{name}", nested)


def _names_in(cls):
    """What a class defines, and what its constructor sets."""
    yield from (*vars(cls), *inspect.get_annotations(cls))
    for constructor in filter(inspect.isfunction, map(vars(cls).get, ("__init__", "__post_init__"))):
        for loaded, stored in itertools.pairwise(dis.get_instructions(constructor)):
            if stored.opname == "STORE_ATTR" and loaded.argrepr.endswith("self"):
                yield stored.argval


def _models_in(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _models_in(argument)


def _about(value):
    if inspect.isroutine(value):
        return _signature(value)
    if typing.get_origin(value) is typing.Literal:
        return f"of={'|'.join(typing.get_args(value))}"
    if isinstance(value, dict):
        return f"of={'|'.join(value)}"
    return f"value={value}" if isinstance(value, str | int) else ""


@dataclasses.dataclass
class _Shown:
    text: str

    def __repr__(self):
        return self.text


def _signature(function, *, skip=False):
    """Without annotations, whose types may be renamed or moved."""
    parameters = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else _Shown(_literal(each.default))
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(parameters[skip:]))


def _literal(default):
    return repr(default) if type(default) in (type(None), bool, int, float, str) or default == () else "..."

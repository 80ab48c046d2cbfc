"""The Pulumi package schema, from which SDKs for other languages are generated."""

import json
import re
from typing import Any, NotRequired, get_args, get_origin, is_typeddict

from gpu_fabric import __version__
from pulumi_gpu_fabric._component import PACKAGE
from tools.keys import MODEL_BY_COMPONENT, Key, Schema, attributes_of, keys_of, one_line, outputs_of, type_name

_ANY = {"$ref": "pulumi.json#/Any"}
# They were released so. A type would break programs in Go, and paths in Pulumi YAML such as status.hgx.phase.
_UNTYPED = ("pools", "pool", "status")


def render() -> Schema:
    types: Schema = {}
    resources = {}
    for component, model in MODEL_BY_COMPONENT.items():
        keys, outputs = keys_of(model), outputs_of(component)
        resources[_token(component.__name__)] = {
            "isComponent": True,
            "description": one_line(component.__doc__),
            "inputProperties": {key.name: _property(key, "", types) for key in keys},
            "requiredInputs": [key.name for key in keys if key.required],
            "properties": {
                name: _output(name, kind, types) | {"description": about} for name, (kind, about) in outputs.items()
            },
            "required": list(outputs),
        }
    return {
        "name": PACKAGE,
        "version": __version__,
        "description": "Turns the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines.",
        "license": "Apache-2.0",
        "keywords": ["kind/component", "category/infrastructure", "kubernetes", "gpu", "kubevirt", "vfio"],
        "language": {name: {"respectSchemaVersion": True} for name in ("csharp", "go", "nodejs", "python")},
        "types": dict(sorted(types.items())),
        "resources": resources,
    }


def _token(name: str) -> str:
    return f"{PACKAGE}:index:{name}"


def _define(name: str, definition: Schema, types: Schema) -> Schema:
    if types.setdefault(_token(name), definition) != definition:
        raise ValueError(f"two different types are both named {name}; rename a model or a key")
    return {"$ref": f"#/types/{_token(name)}"}


def _property(key: Key, owner: str, types: Schema) -> Schema:
    # Not the schema's own `default`: an SDK would send it, and then a later release could not change it.
    default = "" if key.default in (None, [], {}) else f" The default is `{json.dumps(key.default).strip(chr(34))}`."
    return _type(key, key.schema, owner, types) | {"description": key.description + default}


def _type(key: Key, schema: Schema, owner: str, types: Schema) -> Schema:
    if key.opaque or key.is_free_form:
        return dict(_ANY)
    result: Schema
    if "properties" in schema:
        assert key.model is not None
        name, children = type_name(key.model), key.children
        definition = {
            "type": "object",
            "description": one_line(key.model.__doc__),
            "properties": {child.name: _property(child, name, types) for child in children},
            "required": [child.name for child in children if child.required],
        }
        result = _define(name, definition, types)
    elif "type" not in schema:  # a word, or a list of numbers
        words = [choice for choice in schema["enum"] if isinstance(choice, str)]
        result = {"oneOf": [_enum(key, words, owner, types), {"type": "array", "items": {"type": "integer"}}]}
    elif "enum" in schema:
        result = _enum(key, schema["enum"], owner, types)
    else:
        parts = {part: schema[part] for part in ("items", "additionalProperties") if part in schema}
        result = {"type": schema["type"]} | {part: _type(key, each, owner, types) for part, each in parts.items()}
    return result | ({"plain": True} if key.plain else {})


def _enum(key: Key, choices: list[str], owner: str, types: Schema) -> Schema:
    """A reference to the enum type of a key.

    Named by its key alone where a component takes that key too, so that both have one type.
    """
    shared = {each.name for model in MODEL_BY_COMPONENT.values() for each in keys_of(model)}
    name = ("" if key.name in shared else owner) + _pascal(key.name)
    models = {type_name(each.model) for model in MODEL_BY_COMPONENT.values() for each in keys_of(model) if each.model}
    name += "Choice" * (name in models)  # another component may have a whole section under that key
    noun = re.findall("[A-Z][a-z]*", name)[-1]  # an identifier cannot start with a digit
    members = [{"name": noun * choice[0].isdigit() + _pascal(choice), "value": choice} for choice in choices]
    return _define(name, {"type": "string", "description": key.description, "enum": members}, types)


def _pascal(text: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in text.split("-"))


def _output(name: str, kind: Any, types: Schema) -> Schema:
    return {"type": "object", "additionalProperties": _ANY} if name in _UNTYPED else _of_annotation(kind, types)


def _of_annotation(kind: Any, types: Schema) -> Schema:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is NotRequired:
        return _of_annotation(parts[0], types)
    if origin in (dict, list):
        container, key = ("object", "additionalProperties") if origin is dict else ("array", "items")
        return {"type": container, key: _of_annotation(parts[-1], types)}
    if not is_typeddict(kind):
        return dict(_ANY) if kind is Any else {"type": {str: "string", int: "integer", bool: "boolean"}[kind]}
    attributes = attributes_of(kind)
    definition = {
        "type": "object",
        "description": one_line(kind.__doc__),
        "properties": {
            name: _of_annotation(each, types) | {"description": about} for name, (each, about) in attributes.items()
        },
        "required": [name for name in attributes if name in kind.__required_keys__],
    }
    return _define(kind.__name__, definition, types)

"""The JSON Schema that gives editors completion and checks for cluster files and stack files."""

from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.files import STACK_KEYS
from pulumi_gpu_fabric._component import PACKAGE
from tools.keys import Key, Schema, keys_of, type_name

_LIMITS = ("enum", "pattern", "minimum", "maximum", "maxLength", "maxItems", "maxProperties")
_SECRET = {"properties": {"secure": {"type": "string"}}, "required": ["secure"], "additionalProperties": False}


def render() -> Schema:
    definitions: Schema = {"Secret": {"type": "object", "description": "Encrypted by Pulumi.", **_SECRET}}
    keys = keys_of(ClusterSpec)
    definitions["Cluster"] = _mapping(keys, "Cluster", definitions)
    # Other projects' keys, such as kubernetes:context, are theirs to check. So is a key that an environment supplies.
    config = _mapping(keys, "Cluster", definitions, f"{PACKAGE}:")
    config["patternProperties"][f"^(?!{PACKAGE}:)[^:]+:"] = {}
    del config["allOf"]
    definitions["Stack"] = {"type": "object", "properties": {"config": config}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gpu-fabric cluster file or stack file",
        "$comment": "Generated from gpu_fabric.spec by `make generated`.",
        "type": "object",
        "if": {"anyOf": [{"required": [key]} for key in sorted(STACK_KEYS)]},
        "then": _reference("Stack"),
        "else": _reference("Cluster"),
        "definitions": dict(sorted(definitions.items())),
    }


def _reference(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _mapping(keys: list[Key], owner: str, definitions: Schema, prefix: str = "") -> Schema:
    """The schema of a mapping with these keys. Only camelCase is offered for completion. snake_case is accepted."""
    properties, aliases, required = {}, {}, []
    for key in keys:
        about = {"description": key.description} | ({} if key.default in (None, [], {}) else {"default": key.default})
        definitions[f"{owner}.{key.name}"] = about | _value(key, key.schema, definitions, nullable=not key.required)
        properties[prefix + key.name] = _reference(f"{owner}.{key.name}")
        if key.python_name != key.name:
            aliases[f"^{prefix}{key.python_name}$"] = _reference(f"{owner}.{key.name}")
        if key.required:
            spellings = [{"required": [prefix + each]} for each in dict.fromkeys((key.name, key.python_name))]
            required.append({"anyOf": spellings} if spellings[1:] else spellings[0])
    parts = {"properties": properties, "patternProperties": aliases, "allOf": required}
    return {"type": "object", **{name: part for name, part in parts.items() if part}, "additionalProperties": False}


def _value(key: Key, schema: Schema, definitions: Schema, *, nullable: bool = False, free: bool = False) -> Schema:
    """The schema of a key's value. A `free` value is that of a label, where a bare `true` or number means that text."""
    if "properties" in schema:
        assert key.model is not None
        result = _mapping(key.children, type_name(key.model), definitions)
    else:
        result = {name: schema[name] for name in ("type", *_LIMITS) if name in schema}
    if "items" in schema:
        result["items"] = _value(key, schema["items"], definitions)
    if "additionalProperties" in schema:
        result["additionalProperties"] = _value(key, schema["additionalProperties"], definitions, free=True)
        result |= {"minProperties": 1} if key.required else {}
    if "type" not in result:  # a layout, whose sizes may come in any order
        words = [choice for choice in schema["enum"] if isinstance(choice, str)]
        layouts = [choice for choice in schema["enum"] if isinstance(choice, list)]
        sizes = {"enum": sorted({size for layout in layouts for size in layout})}
        listed = {"type": "array", "items": sizes, "minItems": 1, "maxItems": max(map(len, layouts))}
        return {"anyOf": [{"enum": [*words, None]}, listed]}
    kind = result["type"]
    kinds = [kind, *(["number", "boolean"] if free and kind == "string" else []), *(["null"] if nullable else [])]
    result["type"] = kinds if kinds[1:] else kind
    if nullable and "enum" in result:
        result["enum"] = [*result["enum"], None]
    if kind == "string" and not key.plain:
        return {"if": {"type": "object"}, "then": _reference("Secret"), "else": result}
    return result

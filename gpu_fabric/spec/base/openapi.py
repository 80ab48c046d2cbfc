"""Models as the structural OpenAPI schemas that a CRD takes."""

import functools
import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from gpu_fabric.spec.base.model import Model

_VALIDATIONS = "x-kubernetes-validations"
# Defaults stay in the code: the API server would store them, and then "unset" could not be told from "set".
_DROPPED = {"$defs", "default", "propertyNames", "title"}


class _WithCelRules(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if rules := schema["cls"].cel_rules:
            result[_VALIDATIONS] = [rule._asdict() for rule in rules]
        return result


def structural_schema(model: type[Model], *, rules: bool = True) -> dict[str, Any]:
    """A model's schema, with its CEL `rules` or without. Each call gives a copy of its own."""
    schema = json.loads(_json_schema(model))
    return _flatten(schema, schema.get("$defs", {}), _DROPPED if rules else _DROPPED | {_VALIDATIONS})


@functools.cache
def _json_schema(model: type[Model]) -> str:
    return json.dumps(model.model_json_schema(schema_generator=_WithCelRules))


def _flatten(node: dict[str, Any], definitions: dict[str, Any], dropped: set[str]) -> dict[str, Any]:
    own = {key: value for key, value in node.items() if key not in dropped}
    if reference := own.pop("$ref", None):
        return _flatten(definitions[reference.rpartition("/")[2]] | own, definitions, dropped)
    if {"type": "null"} in own.get("anyOf", ()):
        (branch,) = (each for each in own.pop("anyOf") if each != {"type": "null"})
        return _flatten(branch | own, definitions, dropped)
    if "const" in own:
        own["enum"] = [own.pop("const")]
    if "description" in own:
        own["description"] = " ".join(own["description"].split())
    if by_pattern := own.pop("patternProperties", None):
        (own["additionalProperties"],) = by_pattern.values()
    if "properties" in own:
        own.pop("additionalProperties", None)  # the API server refuses unknown keys by itself
        own["properties"] = {key: _flatten(each, definitions, dropped) for key, each in own["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(own.get(key), dict):
            own[key] = _flatten(own[key], definitions, dropped)
    return own

"""Upstream schemas, closed in memory so that a misspelt key fails."""

import functools
import json

import jsonschema
import yaml


def closed(schema, root):
    if isinstance(schema, list):
        return [closed(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "allOf" in schema:  # Ignition's inheritance: closed one by one, each half would refuse the other's keys
        halves = [root["definitions"]["storage"]["definitions"]["node"], schema["allOf"][1]]
        assert schema["allOf"][0] == {"$ref": "#/definitions/storage/definitions/node"}
        schema = halves[0] | {"properties": halves[0]["properties"] | halves[1]["properties"]}
    result = {key: closed(value, root) for key, value in schema.items()}
    if schema.get("type") == "object" and "properties" in schema and "additionalProperties" not in schema:
        result["additionalProperties"] = bool(schema.get("x-kubernetes-preserve-unknown-fields"))
    return result


@functools.cache
def validator(path):
    if path.suffix == ".json":
        schema = json.loads(path.read_text())
    else:
        crd = yaml.load(path.read_text(), yaml.CSafeLoader)
        schema = next(v for v in crd["spec"]["versions"] if v["storage"])["schema"]["openAPIV3Schema"]
    # Talos's and cloud-init's are closed already.
    schema = schema if path.name.startswith(("talos", "cloud-init")) else closed(schema, schema)
    return jsonschema.validators.validator_for(schema, jsonschema.Draft7Validator)(schema)


def check(path, document):
    """Also shows that the schema would have caught an unknown key."""
    validator(path).validate(document)
    assert not validator(path).is_valid(document | {"unknown": 1})

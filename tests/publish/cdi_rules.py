"""The rules of the CDI specification (1.1.0) and its reference parser, for the fields of a device plugin's files."""

import json
import re

_VERSIONS = ["0.3.0", "0.4.0", "0.5.0", "0.6.0", "0.7.0", "0.8.0", "1.0.0", "1.1.0"]
_NAME = r"[A-Za-z0-9]([A-Za-z0-9_.-]*[A-Za-z0-9])?"
_DNS_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"


def check(spec):
    assert set(spec) == {"cdiVersion", "kind", "devices"}, "a runtime refuses unknown fields"
    version = _VERSIONS.index(spec["cdiVersion"])
    vendor, _, name = spec["kind"].partition("/")
    assert re.fullmatch(_DNS_NAME, vendor)
    assert re.fullmatch(_NAME, name)
    assert len(vendor) <= 253
    assert len(name) <= 63
    assert (vendor[0] + name[0]).isalpha()
    assert "." not in name or version >= _VERSIONS.index("0.6.0")
    assert len({device["name"] for device in spec["devices"]}) == len(spec["devices"]) > 0
    for device in spec["devices"]:
        assert set(device) == {"name", "containerEdits"}
        assert re.fullmatch(_NAME, device["name"])
        assert not device["name"][0].isdigit() or version >= _VERSIONS.index("0.5.0")
        edits = device["containerEdits"]
        assert set(edits) <= {"env", "deviceNodes", "mounts"}
        assert all(mount["hostPath"] and mount["containerPath"] for mount in edits.get("mounts", ()))
        assert any(edits.values())
        assert all(re.fullmatch(r"[^=]+=.*", variable) for variable in edits.get("env", ()))
        assert all(set(node) == {"path"} and node["path"].startswith("/") for node in edits.get("deviceNodes", ()))


def resolve(specs):
    """The device paths of each `kind=name`, as a runtime would load them. A name given twice is an error there."""
    found = {}
    for spec in specs:
        check(spec)
        for device in spec["devices"]:
            name = f"{spec['kind']}={device['name']}"
            assert name not in found
            found[name] = [node["path"] for node in device["containerEdits"].get("deviceNodes", ())]
    return found


def load(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]

"""The surface that scripts see: flags, JSON keys, the CRDs that `render` prints, and metrics."""

import hashlib
import json
import tempfile
import urllib.request
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

from gpu_fabric.lab.hardware import SimulatedHost
from gpu_fabric.lab.nvidia import SimulatedNvidia
from tests.compatibility import command
from tests.compatibility.surface import add_json

_CLUSTER = {
    "image": "image:1",
    "pools": [{"name": "a", "nodeSelector": {"pool": "a"}, "nodeImage": {"os": "talos", "version": "1.14"}}],
}
_LIMITS = {"max": ("maximum", "maxLength", "maxItems", "maxProperties"), "min": ("minimum", "minLength", "minItems")}


def collect():
    surface = {}
    _add_flags(surface, "command gpu-fabric", click.Context(command.root(), **command.root().context_settings))
    with tempfile.TemporaryDirectory() as folder:
        _add_host_commands(surface, Path(folder))
        file = Path(folder, "cluster.yaml")
        file.write_text(json.dumps(_CLUSTER))
        add_json(surface, "json node-image", _json("node-image", file), depth=1)
        rendered = _json("render", file)
    add_json(surface, "json render", rendered, depth=1)
    for crd in (obj["spec"] for obj in rendered["items"] if obj["kind"] == "CustomResourceDefinition"):
        for version in crd["versions"]:
            subject = f"crd {crd['names']['plural']}/{version['name']}"
            _add_fields(surface, subject, version["schema"]["openAPIV3Schema"])
            surface[subject]["named"] = f"{crd['names']['kind']}.{crd['group']} {crd['scope']}"
    return surface


def collect_live(run, metrics_urls, subjects):
    """What needs a cluster. `run` gives a command's output, and `subjects` are what to `explain`."""
    surface = {}
    add_json(surface, "json status", json.loads(run("status", "--json")))
    for subject in subjects:
        add_json(surface, "json explain", json.loads(run("explain", subject, "--json")))
    metrics = {}
    for url in metrics_urls:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
            families = list(text_string_to_metric_families(answer.read().decode()))
        for family in families:
            for sample in family.samples if family.name.startswith("gpu_fabric") else ():
                metrics[sample.name] = " ".join([family.type, *(f"{{{label}}}" for label in sorted(sample.labels))])
    return surface | {"metrics": dict(sorted(metrics.items()))}


def _add_flags(surface, subject, context):
    members = surface[subject] = {}
    parameters = context.command.get_params(context)
    arguments = [each for each in parameters if isinstance(each, click.Argument)]
    for parameter in parameters:
        info = parameter.to_info_dict()
        kind, default = info["type"], info["default"]
        words = {
            "flag" if info.get("is_flag") else "value": True,
            "many": info["multiple"] or info["nargs"] == -1,
            "required": info["required"],
            f"env={info['envvar']}": info["envvar"],
            f"default={default}": default and isinstance(default, str | int | float | Path),
            f"of={'|'.join(kind.get('choices', ()))}": "choices" in kind,
            **{f"{limit}={kind.get(limit)}": kind.get(limit) is not None for limit in _LIMITS},
        }
        names = [f"argument-{arguments.index(parameter) + 1}"] if parameter in arguments else parameter.opts
        members |= dict.fromkeys([*names, *parameter.secondary_opts], " ".join(filter(words.get, words)))
    if isinstance(context.command, click.Group):
        for name in context.command.list_commands(context):
            _add_flags(surface, f"{subject} {name}", click.Context(context.command.get_command(context, name), context))


def _add_host_commands(surface, folder):
    """Each command runs where it has moves, refusals and warnings to show."""

    def add(host, name, *arguments):
        add_json(surface, f"json {name}", _json(*name.split(), *arguments, "--host-root", host.root))

    desk = SimulatedHost.create(folder / "desk", "workstation")
    gpu = desk.layout.gpus[-1].address
    for verb in ("bind", "restore", "bind", "unbind"):
        with desk.hold([gpu], pod="tenant/vm"):
            add(desk, "inventory")
            add(desk, "doctor")
            add(desk, verb, "--device-id", gpu)
        add(desk, verb, "--device-id", gpu)

    pinned = SimulatedHost.create(folder / "pinned", "workstation", vfio_ids=[desk.layout.gpus[-1].id])
    for verb in ("doctor", "bind", "restore", "unbind"):
        add(pinned, verb, "--device-id", gpu)

    board = SimulatedHost.create(folder / "board", "hgx-h100")
    config = board.path("usr/share/nvidia/nvswitch/fabricmanager.cfg")
    SimulatedNvidia(board).install_on_host()
    config.write_text(config.read_text().replace("FABRIC_MODE=0", "FABRIC_MODE=1"))
    board.run(["systemctl", "start", "nvidia-fabricmanager"])
    for verb, *arguments in (["list"], ["map"], ["activate", 3], ["deactivate", 3]):
        add(board, f"fabric {verb}", *arguments)


def _json(*arguments):
    result = command.run(*arguments, "--json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def _add_fields(surface, subject, schema):
    members = surface[subject] = {}
    for name, field in schema["properties"].items():
        members[name] = _words(field) + " required" * (name in schema.get("required", ()))
        if inner := field.get("items") or field.get("additionalProperties"):
            name, field = f"{name}[]", inner
            members[name] = _words(field)
        if "properties" in field:
            _add_fields(surface, f"{subject}.{name}", field)


def _words(field):
    words = [field.get("type", "any")]
    words += [f"{limit}={field[key]}" for limit, keys in _LIMITS.items() for key in keys if key in field]
    if "enum" in field:
        words.append("of=" + "|".join("".join(map(str, each)) for each in field["enum"]))
    if "pattern" in field:  # as a digest, for its length
        words.append(f"pattern={hashlib.sha256(field['pattern'].encode()).hexdigest()[:6]}")
    return " ".join(words)

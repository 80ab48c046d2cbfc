"""docs/reference/keys.md, from the models."""

import json
from collections.abc import Iterable, Iterator

from gpu_fabric.spec import files
from gpu_fabric.spec.base.marks import OnChange
from gpu_fabric.spec.guest.pool import PoolOutput
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from tools import children
from tools.keys import MODEL_BY_COMPONENT, Key, Schema, keys_of, one_line, outputs_of
from tools.markdown import escaped, heading, table

_INTRODUCTION = f"""\
{heading("Keys and outputs", "gpu_fabric/spec")}

[Keys](#keys) · [Text formats](#text-formats) · [Outputs](#outputs) · [Child resources](#child-resources)

## Keys

Components, cluster files and stack files take the same keys, in camelCase or snake_case. An unknown or repeated key is
an error, and null means unset. A key with "no" under Output decides which resources exist, so it must be a plain value.
Any other may be a `pulumi.Output` or a secret.

Change says what a new value [costs each node](../how-to/change.md) of the pool:

- `none`: nothing happens there.
- `live`: it takes effect while workloads run.
- `resplit`: it waits for the workloads on the GPUs that [change sides](../how-to/containers.md#change-the-split).
- `drain`: it waits until the node is idle.
- `release`: it waits likewise, and then the node is undone and set up again.

A default that is spelt out, or a key of a section that is not in effect, drains nothing. A change costs more than its
key says when something else follows from it. Another binder or driver DaemonSet releases the node. Another publisher,
resource name or DRA driver root drains it. That concerns `name`, `workload`, both `enabled` keys, and the `os` and
`variant` of `nodeImage`.

A cluster file holds the keys of GpuPassthroughCluster as YAML or JSON. It may be {files.MAX_BYTES // 1024} KiB long,
{files.MAX_DEPTH} levels deep, and hold {files.MAX_VALUES:,} values with its aliases expanded.

For completion and checks in an editor, start the file with this line, giving the path from the file to
`schemas/cluster.schema.json`. The schema checks each key alone; `gpu-fabric render FILE` also checks
the rules between keys.

```yaml
# yaml-language-server: $schema=../schemas/cluster.schema.json
```
"""
_TYPE_NAMES = {"string": "text", "integer": "integer", "boolean": "boolean"}


def render() -> str:
    parts = (_keys(), _outputs(), _children())
    return "\n\n".join([_INTRODUCTION.rstrip(), *(block for part in parts for block in part)]) + "\n"


def _code(names: Iterable[object]) -> str:
    return ", ".join(f"`{name if isinstance(name, str) else json.dumps(name)}`" for name in names)


def _link(title: str) -> str:
    return f"[{title}](#{title.lower().replace('.', '')})"


def _keys() -> Iterator[str]:
    """The sections about keys. A key that several components take is described once."""
    described: dict[tuple[str, str], str] = {}
    formats: dict[str, dict[str, None]] = {}

    def section(title: str, about: str | None, keys: list[Key], of_nodes: bool) -> Iterator[str]:
        yield from (f"### {title}", escaped(one_line(about)))
        elsewhere: dict[str, list[str]] = {}
        own = []
        for key in keys:
            first = described.setdefault((key.name, key.description), title)
            own.append(key) if first == title else elsewhere.setdefault(first, []).append(key.name)
        for key in own:
            if pattern := _innermost(key.schema).get("pattern"):
                formats.setdefault(pattern, {})[".".join(key.path)] = None
        if own:
            headings = ("Key", "Type", "Default", "Limit", "Output", *(["Change"] if of_nodes else []), "Meaning")
            yield table(headings, (_key_row(key, of_nodes) for key in own))
        if elsewhere:
            yield "\n".join(f"- As in {_link(first)}: {_code(names)}." for first, names in elsewhere.items())
        for key in own:
            if key.model and key.children:
                yield from section(".".join(key.path), key.model.__doc__, key.children, of_nodes)

    for component, model in MODEL_BY_COMPONENT.items():
        yield from section(component.__name__, component.__doc__, keys_of(model), model is not VirtualMachineSpec)
    about = "A Python function that gives the `spec` of a Kata pod."
    yield from section("kata_pod", about, keys_of(KataPodSpec), of_nodes=False)
    yield from ("## Text formats", "The pattern of a list or map is that of its values.")
    yield table(("Keys", "Pattern"), ((_code(keys), f"`{pattern}`") for pattern, keys in formats.items()))


def _innermost(schema: Schema) -> Schema:
    return schema.get("items") or schema.get("additionalProperties") or schema


def _key_row(key: Key, with_cost: bool) -> tuple[str, ...]:
    default = "required" if key.required else "" if key.default in (None, [], {}) else _code([key.default])
    output = "no" if key.plain else "yes"
    on_change = key.marks.on_change
    cost = ["" if on_change is OnChange.BY_KEY else on_change.value] if with_cost else []
    return f"`{key.name}`", _type(key, key.schema), default, _limit(key.schema), output, *cost, key.description


def _type(key: Key, schema: Schema) -> str:
    if key.opaque:
        return "[a pool's output](#a-pools-output)"
    if key.is_free_form:
        return "map"
    if "properties" in schema:
        return _link(".".join(key.path))
    if "enum" in schema:
        words = [choice for choice in schema["enum"] if isinstance(choice, str)]
        return _code(words) + ("" if words == schema["enum"] else ", or list of integer")
    if schema["type"] in _TYPE_NAMES:
        return _TYPE_NAMES[schema["type"]]
    return f"{'list' if 'items' in schema else 'map'} of {_type(key, _innermost(schema))}"


def _limit(schema: Schema) -> str:
    if layouts := [choice for choice in schema.get("enum", ()) if isinstance(choice, list)]:
        sizes = sorted({size for layout in layouts for size in layout})
        return f"sizes {', '.join(map(str, sizes))}; {max(map(sum, layouts))} GPUs in all"
    if "maximum" in schema:
        return f"{schema['minimum']:,} to {schema['maximum']:,}"
    entries, length = schema.get("maxItems") or schema.get("maxProperties"), _innermost(schema).get("maxLength")
    return " of ".join(filter(None, (entries and f"{entries} entries", length and f"{length} characters")))


def _outputs() -> Iterator[str]:
    yield "## Outputs"
    rows = [
        (component.__name__, f"`{name}`", "text" if kind is str else "map", about)
        for component in MODEL_BY_COMPONENT
        for name, (kind, about) in outputs_of(component).items()
    ]
    yield table(("Component", "Output", "Type", "Meaning"), rows)
    yield "### A pool's output"
    keys = [each for key in keys_of(PoolOutput) for each in (key, *(key.children if key.name == "resources" else ()))]
    extra = [
        ("`kubevirt`", "The `featureGates` and `pciHostDevices` that KubeVirt needs for the pool."),
        ("`nodeImage`", "The [node settings](../how-to/node-images.md), if the pool has `nodeImage`."),
    ]
    yield table(("Key", "Meaning"), [*((f"`{'.'.join(key.path)}`", key.description) for key in keys), *extra])


def _children() -> Iterator[str]:
    yield "## Child resources"
    yield (
        "A child is named `<component's name>-<suffix>`. These names stay the same between releases, so aliases, "
        "transforms and `--target` can rely on them."
    )
    for component, rows in children.by_component().items():
        yield f"### Children of {component}"
        yield table(("Suffix", "Kind", "Exists"), ((f"`{suffix}`", kind, when) for suffix, kind, when in rows))

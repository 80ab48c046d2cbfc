"""docs/reference/support-table.md, from the support table."""

from collections.abc import Iterator

from gpu_fabric.api.reasons import Reason
from gpu_fabric.spec.support.row import Check, Row, When
from gpu_fabric.spec.support.table import SECTIONS
from tools.markdown import heading

_HEAD = f"""\
{heading("Support table", "gpu_fabric/spec/support")}

What KubeVirt, Kata, NVIDIA's software and each system can run. Preview and the agents go by these same rows. A pool has
at least one row in each section, and the worst of its rows counts. The rows were read from the sources that they name.
The [evidence](../evidence.md) says what has run.

| Verdict | Means |
|---|---|
| works | Nothing in the sources stands against it |
| needs | Some set-up can run it. Preview warns where the declaration shows the need |
| cannot work | No key and no preparation of the node makes it run with upstream's images. Preview refuses it |

- A node goes by the system in its `os-release` where the pool has no `nodeImage`, and by its own GPUs where the pool
  has no `devices.ids`. What it finds is a warning and costs no GPU, except a missing `fuser` while no VM could start.
- A stored pool that a later release refuses keeps its nodes as they are, and gives `InvalidPool`. It can be changed to
  one that passes, or destroyed.
- `publisher` and `binder` [follow from the keys](../how-to/publishers.md), `source` is the driver's, and
  `board` comes from the [GPU's ID](limits.md#known-gpus). `unknown` is what is not declared, or not in our lists.
"""
_ANY = {
    "config": "those keys",
    "listed": "the first that does",
    "oldest": "their oldest branch",
    "unknown": "an ID",
    "unswitched": "this GPU",
}


def render() -> str:
    lines = [_HEAD]
    for title, rows in SECTIONS.items():
        lines += [f"## {title}", "", "| When | Verdict | Why | Preview | In the cluster | Read in |", "|---" * 6 + "|"]
        lines += [f"| {' | '.join(_cells(row))} |" for row in rows]
        lines.append("")
    return "\n".join(lines)


def _cells(row: Row) -> Iterator[str]:
    yield f'<a id="{row.name}"></a>{"; ".join(_conditions(row.when))}'
    yield {"works": "works", "needs": f"needs {row.need}", "cannot": "cannot work"}[row.verdict]
    yield f"`{row.key}` {row.text.format_map(_ANY)}" if row.key else row.text
    if not row.previewed:
        yield "silent"
    else:
        yield "refuses" if row.verdict == "cannot" else f"warns without {row.met_by.value}" if row.met_by else "warns"
    yield _in_the_cluster(row)
    yield "; ".join(f"{source.project} ({source.version}): `{source.file}`" for source in row.sources)


def _conditions(when: When) -> Iterator[str]:
    for axis, values in when.axes.items():
        yield f"{axis} {', '.join(f'`{value}`' for value in values)}"
    if when.before:
        yield f"before {'.'.join(map(str, when.before))}"
    yield from (f"with {trait.value}" for trait in when.having)
    yield from (f"without {trait.value}" for trait in when.without)


def _in_the_cluster(row: Row) -> str:
    if row.check is Check.FUSER:
        return f"`{Reason.FUSER_MISSING}` {row.check.value}"
    if row.check:
        return f"`{Reason.UNSUPPORTED if row.verdict == 'cannot' else Reason.NEED_NOT_MET}` {row.check.value}"
    if row.reported_as:
        return f"`{Reason(row.reported_as)}`"
    return {"works": "", "needs": "not checked", "cannot": f"`{Reason.INVALID_POOL}`"}[row.verdict]

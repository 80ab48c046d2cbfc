"""docs/reference/reasons.md, from the catalogue."""

from gpu_fabric.api.reasons import Reason, ReasonState
from tools.markdown import heading

_HEAD = f"""\
{heading("Reasons", "gpu_fabric/api/reasons.py")}

Every reason that a status, an event, `explain` or a host command gives. Its message names the pod, device or file.
"""
_SECTIONS: dict[ReasonState, tuple[str, str]] = {
    "failed": ("Failed", "Something needs mending. More failed nodes than `maxFailed` fail `pulumi up`."),
    "waiting": ("Waiting", "Someone else has to act. `pulumi up` warns and carries on."),
    "warning": ("Warnings", "These deserve a look, and stop nothing."),
    "progressing": ("Progressing", "`pulumi up` waits for these. One that outlasts its deadline counts as failed."),
    "ready": ("Done", "Nothing is wrong."),
}


def render() -> str:
    lines = [_HEAD]
    for state, (title, about) in _SECTIONS.items():
        lines += [f"## {title}", "", about, "", "| Reason | Cause | Fix |", "|---|---|---|"]
        lines += [f"| `{each}` | {each.cause} | {each.fix} |" for each in sorted(Reason) if each.state == state]
        lines.append("")
    return "\n".join(lines)

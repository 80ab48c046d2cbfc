"""docs/reference/metrics.md, from the metrics and the alert rules."""

import re

from gpu_fabric.agent import metrics as agent
from gpu_fabric.controller import metrics as controller
from gpu_fabric.manifests.monitoring import alerts
from tools.markdown import heading, table

_ABOUT = """\
The controller and the agents serve `/metrics`, `/healthz` and `/readyz` on port 9465 of the pod's address, with the
usual `process_*` metrics. Only the leading controller serves `gpu_fabric_pool_*`."""


def render() -> str:
    metrics = (
        (f"`{each.name}`", ", ".join(f"`{label}`" for label in each.labels), each.about)
        for each in (*controller.METRICS, *agent.METRICS)
    )
    rules = (
        (f"`{each['alert']}`", each["labels"]["severity"], each["for"], _plain(" ".join(each["annotations"].values())))
        for each in alerts.rule_groups()["groups"][0]["rules"]
    )
    parts = (
        heading("Metrics and alerts", "gpu_fabric"),
        _ABOUT,
        "## Metrics",
        table(("Metric", "Labels", "Meaning"), metrics),
        "## Alerts",
        table(("Alert", "Severity", "After", "Says"), rules),
    )
    return "\n\n".join(parts) + "\n"


def _plain(template: str) -> str:
    return re.sub(r"{{ \$labels\.(\w+) }}", lambda label: label[1].upper(), template)

"""How Prometheus finds our pods: as a PodMonitor, and as a job of its own configuration."""

import re

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names

_PORT = "http"
_JOB_LABEL = "app.kubernetes.io/name"
_COMPONENTS = ["agent", "controller"]
_DROP_CLAIMED_NODE = {"action": "labeldrop", "regex": "exported_node"}


def pod_monitor() -> Object:
    endpoint = {
        "port": _PORT,
        "path": "/metrics",
        "relabelings": [_set_node("sourceLabels", "targetLabel")],
        "metricRelabelings": [_DROP_CLAIMED_NODE],
    }
    return {
        "selector": {
            "matchLabels": {names.PART_OF_LABEL: names.PART_OF},
            "matchExpressions": [{"key": names.COMPONENT_LABEL, "operator": "In", "values": _COMPONENTS}],
        },
        "jobLabel": _JOB_LABEL,
        "podMetricsEndpoints": [endpoint],
    }


def job(namespace: str) -> Object:
    """An entry of `scrape_configs` that gives the same series as the PodMonitor."""
    kept = {
        _pod_label(names.PART_OF_LABEL): names.PART_OF,
        _pod_label(names.COMPONENT_LABEL): "|".join(_COMPONENTS),
        "__meta_kubernetes_pod_container_port_name": _PORT,
    }
    return {
        "job_name": names.PART_OF,
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [namespace]}}],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [label], "regex": value} for label, value in kept.items()),
            {"source_labels": [_pod_label(_JOB_LABEL)], "target_label": "job"},
            _set_node("source_labels", "target_label"),
        ],
        "metric_relabel_configs": [_DROP_CLAIMED_NODE],
    }


def _set_node(sources_key: str, target_key: str) -> Object:
    """An agent's `node` is the one that it runs on, whatever it claims."""
    sources = [_pod_label(names.COMPONENT_LABEL), "__meta_kubernetes_pod_node_name"]
    return {"action": "replace", sources_key: sources, "regex": "agent;(.+)", target_key: "node"}


def _pod_label(key: str) -> str:
    return f"__meta_kubernetes_pod_label_{re.sub('[./-]', '_', key)}"

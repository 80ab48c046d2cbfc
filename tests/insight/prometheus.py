"""The real promtool and Prometheus, and our monitoring objects in the forms that they take."""

import json
import re
import shutil
import subprocess

import httpx2
import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.lab.processes import free_ports
from gpu_fabric.manifests.monitoring import dashboard


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing: install Debian's prometheus package")


def promtool(folder, *arguments):
    done = subprocess.run([program("promtool"), *arguments], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def panel_queries(pool=".*", interval="1m"):
    """By title, with the variables filled in as Grafana would."""
    return {
        panel["title"]: re.sub(r"\$__\w+", interval, panel["targets"][0]["expr"].replace("$pool", pool))
        for panel in dashboard.model()["panels"]
    }


def scrape_config(monitor, pods):
    """What the Prometheus Operator makes of a PodMonitor, for the fields that ours has.

    Debian's Prometheus has no Kubernetes discovery, so each port of `pods` is a target with the labels that gives.
    """

    def label(key):
        return "__meta_kubernetes_pod_label_" + key.translate(str.maketrans("./-", "___"))

    def rule(given):
        renamed = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
        return {renamed.get(key, key): value for key, value in given.items()}

    def target(pod, port):
        labels = {label(key): value for key, value in pod["metadata"]["labels"].items()}
        labels["__meta_kubernetes_pod_node_name"] = pod["spec"]["nodeName"]
        labels["__meta_kubernetes_pod_container_port_name"] = port.get("name", "")
        return {"targets": [f"{pod['status']['podIP']}:{port['containerPort']}"], "labels": labels}

    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    keep = {label(key): value for key, value in spec["selector"]["matchLabels"].items()}
    keep |= {label(each["key"]): "|".join(each["values"]) for each in spec["selector"]["matchExpressions"]}
    keep["__meta_kubernetes_pod_container_port_name"] = endpoint["port"]
    return {
        "job_name": "podMonitor",
        "scrape_interval": "2s",
        "metrics_path": endpoint["path"],
        "static_configs": [target(pod, port) for pod in pods for port in pod["spec"]["containers"][0].get("ports", ())],
        "relabel_configs": [
            *({"action": "keep", "source_labels": [key], "regex": value} for key, value in keep.items()),
            {"source_labels": [label(spec["jobLabel"])], "target_label": "job"},
            *map(rule, endpoint["relabelings"]),
        ],
        "metric_relabel_configs": list(map(rule, endpoint["metricRelabelings"])),
    }


class Prometheus:
    """Scrapes a lab's pods, and ends with that lab."""

    def __init__(self, lab, monitor):
        folder = lab.folder / "prometheus"
        folder.mkdir()
        pods = lab.api.items(kinds.POD, monitor["metadata"]["namespace"])
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape_config(monitor, pods)]}))
        promtool(folder, "check", "config", "prometheus.yml")
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self._address}"]
        lab.plane.processes.start([program("prometheus"), *flags], folder / "log", {}, folder)

    def query(self, expression):
        """Each series' labels and value. Empty while Prometheus is starting."""
        try:
            url = f"http://{self._address}/api/v1/query"
            answer = httpx2.get(url, params={"query": expression}, timeout=30, trust_env=False)
        except httpx2.ConnectError:
            return []
        if answer.status_code == 503:
            return []
        assert answer.is_success, answer.text
        return [(each["metric"], float(each["value"][1])) for each in answer.json()["data"]["result"]]

"""The real promtool and Prometheus, and our monitoring objects in the forms that they take."""

import json
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest

from gpu_fabric.lab.processes import free_ports
from gpu_fabric.manifests import dashboard


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is missing: install Debian's prometheus package")


def promtool(folder, *arguments):
    done = subprocess.run([program("promtool"), *arguments], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def panel_queries(pool=".*", interval="1m"):
    """By title, with the variables filled in as Grafana would."""
    return {
        panel["title"]: panel["targets"][0]["expr"].replace("$pool", pool).replace("$__rate_interval", interval)
        for panel in dashboard.model()["panels"]
    }


def scrape_config(monitor, kubeconfig):
    """What the Prometheus Operator makes of a PodMonitor, for the fields that ours has."""

    def label(key):
        return "__meta_kubernetes_pod_label_" + key.translate(str.maketrans("./-", "___"))

    def rule(given):
        renamed = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
        return {renamed.get(key, key): value for key, value in given.items()}

    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    keep = {label(key): value for key, value in spec["selector"]["matchLabels"].items()}
    keep |= {label(each["key"]): "|".join(each["values"]) for each in spec["selector"]["matchExpressions"]}
    keep["__meta_kubernetes_pod_container_port_name"] = endpoint["port"]
    discovery = {"role": "pod", "kubeconfig_file": str(kubeconfig)}
    return {
        "job_name": "podMonitor",
        "scrape_interval": "1s",
        "metrics_path": endpoint["path"],
        "kubernetes_sd_configs": [discovery | {"namespaces": {"names": [monitor["metadata"]["namespace"]]}}],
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
        (folder / "prometheus.yml").write_text(
            json.dumps({"scrape_configs": [scrape_config(monitor, lab.plane.kubeconfig)]})
        )
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={self._address}"]
        lab.plane.processes.start([program("prometheus"), *flags], folder / "log", {}, folder)

    def query(self, expression):
        """Each series' labels and value. Empty while Prometheus is starting."""
        url = f"http://{self._address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
                return [(each["metric"], float(each["value"][1])) for each in json.load(answer)["data"]["result"]]
        except OSError as error:
            assert getattr(error, "code", 503) == 503, error.read()
            return []

"""Objects for the Prometheus Operator and Grafana."""

import json

from gpu_fabric.manifests.common import Object, kube_object
from gpu_fabric.manifests.monitoring import alerts, dashboard, scraping
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import Installation

_API = "monitoring.coreos.com/v1"
_COMPONENT = "monitoring"


def monitoring_objects(installation: Installation) -> dict[str, Object]:
    settings = installation.monitoring

    def labelled(api: str, kind: str, name: str, defaults: dict[str, str], **fields: Object) -> Object:
        obj = kube_object(api, kind, name, _COMPONENT, installation.namespace, **fields)
        obj["metadata"]["labels"] = defaults | obj["metadata"]["labels"] | settings.labels
        return obj

    objects = {}
    if settings.alerts:
        objects["pod-monitor"] = labelled(_API, "PodMonitor", names.PART_OF, {}, spec=scraping.pod_monitor())
        objects["alert-rules"] = labelled(_API, "PrometheusRule", names.PART_OF, {}, spec=alerts.rule_groups())
    if settings.dashboard:
        # Pulumi deletes and re-creates a ConfigMap whose data changes, so no setting goes into the data. Its name is
        # fixed because Grafana's sidecar would remove a successor's file along with the old ConfigMap.
        data = {"gpu-fabric.json": json.dumps(dashboard.model(), indent=1)}
        objects["dashboard"] = labelled(
            "v1", "ConfigMap", "gpu-fabric-dashboard", {"grafana_dashboard": "1"}, data=data
        )
    return objects

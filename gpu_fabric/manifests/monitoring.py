"""Objects for the Prometheus Operator and Grafana."""

from gpu_fabric.manifests.common import Object
from gpu_fabric.spec.cluster import Installation


def monitoring_objects(installation: Installation) -> dict[str, Object]:
    return {}

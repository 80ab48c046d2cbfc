"""A cluster: the one installation of gpu-fabric, and the pools declared with it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from gpu_fabric.problems import Problem
from gpu_fabric.spec import names, resources
from gpu_fabric.spec.base.marks import (
    LABELS_OUTPUT,
    OUTPUT,
    PLAIN,
    UNREAD_OUTPUT,
    UNREAD_TEXT_OUTPUT,
    OnChange,
)
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.base.values import Image, LabelKey, LabelValue, Namespace, ObjectName, WholeNumber
from gpu_fabric.spec.pool import PoolSpec


class DeploymentOptions(Model):
    """Where a declaration's pods run, how their images are pulled, and how `pulumi up` waits for them."""

    namespace: Annotated[Namespace, OnChange.RELEASE, UNREAD_TEXT_OUTPUT] = names.DEFAULT_NAMESPACE
    """The namespace of gpu-fabric's pods. GpuPassthroughCluster creates it."""
    image_pull_secrets: Annotated[tuple[ObjectName, ...], OnChange.LIVE, UNREAD_OUTPUT] = Field(
        default=(), max_length=16
    )
    """Names of image pull Secrets in that namespace."""
    image_pull_policy: Annotated[Literal["IfNotPresent", "Always", "Never"], OnChange.LIVE, UNREAD_OUTPUT] = (
        "IfNotPresent"
    )
    """When the kubelet pulls the images."""
    wait: Annotated[Literal["ready", "accepted"], OnChange.NONE, PLAIN] = "ready"
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: Annotated[WholeNumber, OnChange.NONE, PLAIN] = Field(default=1800, ge=10, le=86_400)
    """How long `pulumi up` and `pulumi destroy` wait for each object."""


Placement = DeploymentOptions  # the name under which callers of the first release's manifests know it


class KubeVirtSettings(Model):
    """KubeVirt's own configuration."""

    manage: Annotated[bool, OnChange.NONE, OUTPUT] = True
    """Merge the pools' resource names and feature gates into the KubeVirt resource."""


class ControllerSettings(Model):
    """Where the controller runs."""

    replicas: Annotated[WholeNumber, OnChange.NONE, OUTPUT] = Field(default=1, ge=1, le=5)
    """How many run. One leads, and the others stand by."""
    node_selector: Annotated[dict[LabelKey, LabelValue], OnChange.NONE, LABELS_OUTPUT] = Field(
        default_factory=dict, max_length=16
    )
    """The labels that its nodes must have. The default is any Linux node."""
    tolerated_taints: Annotated[tuple[LabelKey, ...], OnChange.NONE, OUTPUT] = Field(default=(), max_length=16)
    """Keys of further taints that it tolerates, besides those of control-plane and GPU nodes."""


class MonitoringSettings(Model):
    """Objects for the Prometheus Operator and Grafana. The pods serve /metrics either way."""

    alerts: Annotated[bool, OnChange.NONE, PLAIN] = False
    """Create a PodMonitor and a PrometheusRule. Their CRDs must be installed."""
    dashboard: Annotated[bool, OnChange.NONE, PLAIN] = False
    """Create a ConfigMap that Grafana's sidecar loads as a dashboard."""
    labels: Annotated[dict[LabelKey, LabelValue], OnChange.NONE, LABELS_OUTPUT] = Field(
        default_factory=dict, max_length=16
    )
    """Labels for those objects, such as the `release` that your Prometheus selects by."""


class Installation(DeploymentOptions):
    """The controller and the agents."""

    image: Annotated[Image, OnChange.LIVE, UNREAD_TEXT_OUTPUT]
    """The gpu-fabric image that the controller and the agents run."""
    kubevirt: Annotated[KubeVirtSettings, OnChange.BY_KEY, OUTPUT] = Field(default_factory=KubeVirtSettings)
    """KubeVirt's own configuration."""
    controller: Annotated[ControllerSettings, OnChange.BY_KEY, OUTPUT] = Field(default_factory=ControllerSettings)
    """Where the controller runs."""
    monitoring: Annotated[MonitoringSettings, OnChange.BY_KEY, PLAIN] = Field(default_factory=MonitoringSettings)
    """Alert rules and a dashboard, both off by default."""

    def problems(self) -> Iterator[Problem]:
        if self.namespace == "default" or self.namespace.startswith("kube-"):
            fix = (
                f"belongs to Kubernetes, and a destroy deletes the namespace; use one such as {names.DEFAULT_NAMESPACE}"
            )
            yield Problem(("namespace",), fix, self.namespace)


class ClusterSpec(Installation):
    """The arguments of GpuPassthroughCluster, and the content of a cluster file."""

    pools: Annotated[tuple[PoolSpec, ...], OnChange.BY_KEY, PLAIN] = Field(default=(), max_length=256)
    """The pools. More can be added from other stacks."""

    @classmethod
    def problems_in_raw(cls, data: Mapping[str, Any]) -> Iterator[Problem]:
        pools = data.get("pools")
        first_index: dict[str, int] = {}
        for index, pool in enumerate(pools if isinstance(pools, list | tuple) else ()):
            name = _raw_name(pool)
            if name is not None and first_index.setdefault(name, index) != index:
                fix = f"is also the name of pools[{first_index[name]}]; give each pool its own name"
                yield Problem(("pools", index, "name"), fix, name)

    def problems(self) -> Iterator[Problem]:
        yield from super().problems()
        index_of = {pool.name: index for index, pool in enumerate(self.pools)}
        for clash in resources.clashes(self.pools):
            yield Problem(("pools", index_of[clash.pool], *clash.path), clash.message)

    def warnings(self) -> Iterator[Problem]:
        """What is allowed but may surprise."""
        for index, pool in enumerate(self.pools):
            yield from (warning.under("pools", index) for warning in pool.warnings())
            for other in self.pools[:index]:
                ours, theirs = pool.node_selector.items(), other.node_selector.items()
                if ours <= theirs or theirs <= ours:
                    advice = f"overlaps the selector of pool {other.name}; the older pool keeps a node that both select"
                    yield Problem(("pools", index, "nodeSelector"), advice)


def _raw_name(pool: object) -> str | None:
    if isinstance(pool, PoolSpec):
        return pool.name
    if isinstance(pool, Mapping):
        return next((str(v).strip() for k, v in pool.items() if fold(k) == "name" and isinstance(v, str | int)), None)
    return None

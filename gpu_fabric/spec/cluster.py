"""A cluster: the one installation of gpu-fabric, and the pools declared with it."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from gpu_fabric.problems import Problem
from gpu_fabric.spec import images, names, resources
from gpu_fabric.spec.base.marks import (
    LABELS_OUTPUT,
    OUTPUT,
    PLAIN,
    UNREAD_OUTPUT,
    UNREAD_TEXT_OUTPUT,
    OnChange,
)
from gpu_fabric.spec.base.model import Model, fold
from gpu_fabric.spec.base.values import (
    PATH_PATTERN,
    Image,
    LabelKey,
    LabelValue,
    Namespace,
    ObjectName,
    Text,
    WarningNames,
    WholeNumber,
)
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.quota import QuotaSpec

_KubeletDir = Annotated[
    str,
    Text(
        PATH_PATTERN,
        56,  # our sockets lie below it, and a socket's path holds 108 bytes
        "is not an absolute path of letters, digits and -_. only; write it like /var/lib/k0s/kubelet",
        lambda text: text.rstrip("/"),
    ),
]
_Mirror = Annotated[
    str,
    Text(
        images.MIRROR_PATTERN,
        256,
        "is not a registry's host and path; write it like mirror.example.com:5000/gpus, with no https:// and no tag",
        lambda text: text.rstrip("/").lower(),
    ),
]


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
    registry_mirror: Annotated[_Mirror | None, OnChange.DRAIN, UNREAD_OUTPUT] = None
    """A registry, with or without a path, for every image that is a default of ours or names no registry itself."""
    kubelet_dir: Annotated[_KubeletDir, OnChange.DRAIN, UNREAD_OUTPUT] = names.KUBELET_DIR
    """The kubelet's `--root-dir`. k0s has /var/lib/k0s/kubelet, MicroK8s /var/snap/microk8s/common/var/lib/kubelet."""
    accept_warnings: Annotated[WarningNames, OnChange.NONE, PLAIN] = ()
    """The names of warnings that are not to be shown again. Each stands in brackets after its warning."""
    wait: Annotated[Literal["ready", "accepted"], OnChange.NONE, PLAIN] = "ready"
    """Whether `pulumi up` waits for the nodes and checks them, or returns once the API server has the objects."""
    timeout_seconds: Annotated[WholeNumber, OnChange.NONE, PLAIN] = Field(default=1800, ge=10, le=86_400)
    """How long `pulumi up` and `pulumi destroy` wait for each object."""

    def mirrored(self, image: str, *, is_default: bool = False) -> str:
        """The reference by which a pod pulls `image`."""
        return images.mirrored(image, self.registry_mirror, is_default=is_default)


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
    """Create a PodMonitor and a PrometheusRule. Without their CRDs, use `gpu-fabric monitoring` instead."""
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
    quotas: Annotated[tuple[QuotaSpec, ...], OnChange.BY_KEY, PLAIN] = Field(default=(), max_length=1024)
    """Tenants' shares of those pools, each as GpuQuota takes it."""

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
        first_index: dict[str, int] = {}
        for index, quota in enumerate(self.quotas):
            yield from (problem.under("quotas", index) for problem in quota.unknown_pools(index_of))
            if first_index.setdefault(quota.namespace, index) != index:
                fix = f"also has quotas[{first_index[quota.namespace]}]; name all its pools in one quota"
                yield Problem(("quotas", index, "namespace"), fix, quota.namespace)

    def warnings(self) -> Iterator[Problem]:
        """What is allowed but may surprise."""
        for index, pool in enumerate(self.pools):
            yield from (warning.under("pools", index) for warning in pool.warnings())
            for other in self.pools[:index]:
                ours, theirs = pool.node_selector.items(), other.node_selector.items()
                if ours <= theirs or theirs <= ours:
                    advice = f"overlaps the selector of pool {other.name}; the older pool keeps a node that both select"
                    yield Problem(("pools", index, "nodeSelector"), advice, name="overlap")


def _raw_name(pool: object) -> str | None:
    if isinstance(pool, PoolSpec):
        return pool.name
    if isinstance(pool, Mapping):
        return next((str(v).strip() for k, v in pool.items() if fold(k) == "name" and isinstance(v, str | int)), None)
    return None

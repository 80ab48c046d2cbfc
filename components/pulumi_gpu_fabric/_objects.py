"""Kubernetes objects as resources of the Kubernetes provider."""

import functools
import importlib.metadata
from collections.abc import Mapping, Sequence
from typing import Any

import pulumi

from gpu_fabric.api.gpu_pool import SETTLED
from gpu_fabric.formats.plain_data import value_at
from gpu_fabric.manifests.cluster import stage
from gpu_fabric.manifests.common import Object
from gpu_fabric.spec import names
from gpu_fabric.spec.cluster import DeploymentOptions

Objects = Mapping[str, Object]

_ANNOTATION = "pulumi.com/"


class KubeObject(pulumi.CustomResource):
    """The same resource that the provider's typed class makes, without the second it takes to import those."""

    metadata: pulumi.Output[Object]
    spec: pulumi.Output[Object]
    status: pulumi.Output[Object | None]

    def __init__(self, name: str, api_version: str, kind: str, fields: Object, opts: pulumi.ResourceOptions) -> None:
        group_version = api_version if "/" in api_version else f"core/{api_version}"
        opts = pulumi.ResourceOptions.merge(opts, pulumi.ResourceOptions(version=_provider_version()))
        super().__init__(f"kubernetes:{group_version}:{kind}", name, fields, opts)


@functools.cache
def _provider_version() -> str:
    return importlib.metadata.version("pulumi-kubernetes")


def provider_of(resource: pulumi.Resource) -> pulumi.ProviderResource | None:
    """A resource's Kubernetes provider, or None for the default one."""
    return resource.get_provider("kubernetes:core/v1:Node")


def only_renders(component: pulumi.Resource) -> bool:
    """Whether the default provider serves the component and only writes files. An explicit one hides its settings."""
    return provider_of(component) is None and bool(pulumi.Config("kubernetes").get("renderYamlToDirectory"))


def with_outputs(provisional: Objects, alternative: Objects, real: pulumi.Output[Objects]) -> dict[str, Object]:
    """The `provisional` objects, with their contents taken from `real` once that is known.

    An unknown name is previewed as a replacement, so metadata stays plain where `alternative` has the same.
    """

    def checked(objects: Objects) -> Objects:
        if objects.keys() != provisional.keys():
            differing = ", ".join(sorted(objects.keys() ^ provisional.keys()))
            raise pulumi.RunError(f"an Output decided whether these exist: {differing}; give that value plain")
        return objects

    def later(*path: str) -> pulumi.Output[Any]:
        return resolved.apply(lambda objects: value_at(objects, *path))

    resolved = real.apply(checked)
    result = {}
    for role, obj in provisional.items():
        metadata: Object = {}
        for key, value in obj["metadata"].items():
            if key == "annotations":
                metadata[key] = {name: later(role, "metadata", key, name) for name in value}
            else:
                metadata[key] = value if value == alternative[role]["metadata"][key] else later(role, "metadata", key)
        fields = {key: later(role, key) for key in obj if key not in ("apiVersion", "kind", "metadata")}
        result[role] = obj | fields | {"metadata": metadata}
    return result


def create(
    parent: pulumi.Resource,
    prefix: str,
    objects: Objects,
    options: DeploymentOptions,
    *,
    after: pulumi.Input[Sequence[pulumi.Resource]] = (),
    workloads_after: Sequence[pulumi.Resource] = (),
    last_after: Sequence[pulumi.Resource] = (),
    awaited: bool = False,
    secret: bool = False,
) -> dict[str, KubeObject]:
    """Children named `<prefix>-<role>`, each depending on `after` and on those of earlier stages.

    DaemonSets and our own kinds also depend on `workloads_after`, and the objects of the last stage on `last_after`.
    With `awaited`, Pulumi waits for the object of our own kinds to stop changing. With `secret`, its status is secret.
    """
    timeout = f"{options.timeout_seconds}s"
    last_stage = max(map(stage, objects.values()), default=0)
    created: dict[str, KubeObject] = {}
    for role, obj in sorted(objects.items(), key=lambda item: stage(item[1])):
        ours = obj["apiVersion"] == names.API_VERSION
        annotations = obj["metadata"].get("annotations", {}) | _pulumi_annotations(obj, options, awaited)
        metadata = obj["metadata"] | ({"annotations": annotations} if annotations else {})
        earlier = [created[other] for other in created if stage(objects[other]) < stage(obj)]
        workloads = workloads_after if ours or obj["kind"] == "DaemonSet" else ()
        last = last_after if stage(obj) == last_stage else ()
        opts = pulumi.ResourceOptions(
            parent=parent,
            depends_on=joined(after, [*earlier, *workloads, *last]),
            custom_timeouts=pulumi.CustomTimeouts(create=timeout, update=timeout, delete=timeout),
            additional_secret_outputs=["status"] if secret and ours else None,
        )
        created[role] = KubeObject(
            f"{prefix}-{role}", obj["apiVersion"], obj["kind"], obj | {"metadata": metadata}, opts
        )
    return created


def joined(
    first: pulumi.Input[Sequence[pulumi.Resource]], second: pulumi.Input[Sequence[pulumi.Resource]]
) -> pulumi.Input[Sequence[pulumi.Resource]]:
    if isinstance(first, Sequence) and isinstance(second, Sequence):
        return [*first, *second]
    return pulumi.Output.all(first, second).apply(lambda both: [*both[0], *both[1]])


def read(parent: pulumi.Resource, name: str, kind: str, id_: pulumi.Input[str], *, secret: bool = False) -> KubeObject:
    """One of our objects as it is now. A resource's own outputs come from state, and are stale in a later update."""
    opts = pulumi.ResourceOptions(
        parent=parent,
        id=id_,
        # The SDK drops what a read's id depends on, so whatever used the read could outlive the object.
        depends_on=pulumi.Output.from_input(id_).apply(lambda _: []),
        additional_secret_outputs=["spec", "status"] if secret else None,
    )
    return KubeObject(name, names.API_VERSION, kind, dict.fromkeys(("metadata", "spec", "status")), opts)


def _pulumi_annotations(obj: Object, options: DeploymentOptions, awaited: bool) -> dict[str, str]:
    waits = options.wait == "ready"
    annotations = {}
    if obj["kind"] == "DaemonSet" or (obj["kind"] == "Deployment" and not waits):
        annotations["skipAwait"] = "true"  # one dead node would block a DaemonSet for good
    if obj["kind"] != "Deployment":
        # Foreground deletion takes a DaemonSet's pods whatever its finalizers, and stalls up to 30 s on a new kind.
        annotations["deletionPropagationPolicy"] = "background"
    if obj["apiVersion"] == names.API_VERSION and awaited and waits:
        # Waiting for Ready would sit out the whole timeout on a pool that has failed.
        annotations["waitFor"] = f"jsonpath={{.status.progress}}={SETTLED}"
    return {_ANNOTATION + key: value for key, value in annotations.items()}

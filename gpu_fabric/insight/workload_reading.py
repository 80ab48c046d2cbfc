"""Reading one pod or VM. All but `placed_pods` needs rights in its namespace alone."""

from collections.abc import Iterator

from gpu_fabric.api.views.base import View
from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.api.views.kubevirt import InstanceView, MachineView
from gpu_fabric.api.views.tenant_pod import EventView, TenantPodView
from gpu_fabric.controller.snapshot import Snapshot
from gpu_fabric.controller.sources import Source
from gpu_fabric.insight.cluster import Cluster, Workload
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object


class WorkloadReader:
    """It raises `ApiError`."""

    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._namespace = api, namespace

    def pod(self, name: str) -> Workload | None:
        found = self._api.get(kinds.POD, name, self._namespace)
        pod = TenantPodView.of(found) if found else None
        return None if pod is None else Workload(pod, None, None, self._warnings(pod), self._placed_pods)

    def virtual_machine(self, name: str) -> Workload | None:
        found = self._api.get(kinds.VIRTUAL_MACHINE, name, self._namespace)
        machine = MachineView.of(found) if found else None
        found = self._api.get(kinds.VIRTUAL_MACHINE_INSTANCE, name, self._namespace)
        instance = InstanceView.of(found) if found else None
        if machine is None and instance is None:
            return None
        pod = self._launcher_pod(instance) if instance else None
        return Workload(pod, machine, instance, self._warnings(pod) + self._warnings(instance), self._placed_pods)

    def tenants_view(self) -> Cluster:
        """As much of the cluster as the namespace shows: its own claims, and no node or pool."""
        claims = map(ClaimView.of, self._if_allowed(kinds.RESOURCE_CLAIM))
        return Cluster(Snapshot(0), {claim.qualified_name: claim for claim in claims}, one_namespace=True)

    def _launcher_pod(self, instance: InstanceView) -> TenantPodView | None:
        selector = f"kubevirt.io=virt-launcher,kubevirt.io/created-by={instance.uid}"
        pods = map(TenantPodView.of, self._api.items(kinds.POD, self._namespace, labelSelector=selector))
        return max(pods, key=lambda each: each.created, default=None)

    def _warnings(self, about: View | None) -> list[EventView]:
        if about is None:
            return []
        selector = f"type=Warning,involvedObject.uid={about.uid}"
        return list(map(EventView.of, self._if_allowed(kinds.EVENT, fieldSelector=selector)))

    def _if_allowed(self, kind: kinds.Kind, **selectors: str) -> list[Object]:
        try:
            return self._api.items(kind, self._namespace, **selectors)
        except ApiError as error:
            if error.code not in (403, 404):
                raise
            return []

    def _placed_pods(self) -> Iterator[TenantPodView]:
        placed = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}
        return (pod for _, pod in Source(kinds.POD, TenantPodView.of, selectors=placed).read(self._api))

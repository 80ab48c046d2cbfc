"""Whole questions to a live cluster, as both the commands and the components ask them. They raise `ApiError`."""

from collections.abc import Sequence

from gpu_fabric.api.views.kubevirt import InstanceView
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.insight.cluster import Workload
from gpu_fabric.insight.explanation import Explanation
from gpu_fabric.insight.impact import Impact, changed_pools, impact_of
from gpu_fabric.insight.reading import NotInstalledError, Reader
from gpu_fabric.insight.workload_reading import WorkloadReader
from gpu_fabric.insight.workloads import explain_workload
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object


def impact(api: Api, objects: Sequence[Object], namespace: str) -> Impact:
    """What applying `objects` would do. `namespace` is gpu-fabric's, where it is not installed yet."""
    try:
        reader = Reader(api, brief=True)
    except NotInstalledError:
        reader = Reader(api, namespace=namespace, brief=True)
    if not changed_pools(reader.declarations(), objects):
        return Impact(disruptive=False, pools=[])
    return impact_of(reader.read(), objects)


def explain_within(reader: WorkloadReader, workload: Workload) -> Explanation:
    """The explanation of a workload from its namespace alone."""
    cluster = reader.tenants_view()
    return explain_workload(workload, cluster, evaluate(cluster.snapshot))


def explain_vm(api: Api, namespace: str, name: str) -> Explanation | None:
    """The explanation of a VM, from as much as the caller may read."""
    reader = WorkloadReader(api, namespace)
    if (workload := reader.virtual_machine(name)) is None:
        return None
    try:
        cluster = Reader(api).read()
        return explain_workload(workload, cluster, evaluate(cluster.snapshot))
    except NotInstalledError:
        pass
    except ApiError as error:
        if error.code != 403:
            raise
    return explain_within(reader, workload)


def is_running(api: Api, namespace: str, vm: str) -> bool:
    """Whether a VM's guest runs. It takes one request, where an explanation reads the cluster."""
    found = api.get(kinds.VIRTUAL_MACHINE_INSTANCE, vm, namespace)
    instance = InstanceView.of(found) if found else None
    return instance is not None and instance.phase == "Running" and not instance.deleting

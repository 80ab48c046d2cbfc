"""Installing the simulated KubeVirt in a cluster, and its one control loop."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab.kubevirt import configuration, crds, instances, machines, nodes
from gpu_fabric.lab.kubevirt.objects import controller_uid
from gpu_fabric.lab.kubevirt.webhook import running_webhook
from gpu_fabric.lab.processes import wait_for

_log = logging.getLogger(__name__)

_LAUNCHERS = "kubevirt.io=virt-launcher"
_RETRY_SECONDS = 1.0


@contextlib.contextmanager
def running_kubevirt(api: Api) -> Iterator[None]:
    """Needs only an administrator's `api`, and serves every node, simulated or not. Its objects stay after it ends."""
    _install(api)
    changed, stopped = threading.Event(), threading.Event()
    watched = (kinds.KUBEVIRT, kinds.VIRTUAL_MACHINE, kinds.VIRTUAL_MACHINE_INSTANCE, kinds.NODE)
    informers = [Informer(api, kind, changed.set) for kind in watched]
    informers.append(Informer(api, kinds.POD, changed.set, labelSelector=_LAUNCHERS))

    def loop() -> None:
        while not stopped.is_set():
            changed.clear()
            unfinished = _try(functools.partial(_reconcile, api))
            if not stopped.is_set():
                changed.wait(_RETRY_SECONDS if unfinished else None)

    thread = threading.Thread(target=loop, name="virt-controller", daemon=True)
    with running_webhook(api):
        for informer in informers:
            informer.start()
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            changed.set()
            for informer in informers:
                informer.stop()
            thread.join()


def _install(api: Api) -> None:
    for definition in crds.definitions():
        api.apply(definition)
    api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": configuration.NAMESPACE}})
    metadata = {"name": configuration.NAME, "namespace": configuration.NAMESPACE}
    resource = {"apiVersion": kinds.KUBEVIRT.api_version, "kind": kinds.KUBEVIRT.name, "metadata": metadata, "spec": {}}

    def served() -> Object | None:
        with contextlib.suppress(ApiError):
            api.items(kinds.VIRTUAL_MACHINE)
            return api.apply(resource)
        return None

    wait_for(served, "KubeVirt's kinds")
    api.patch(kinds.KUBEVIRT, configuration.NAME, {"status": {"phase": "Deployed"}}, configuration.NAMESPACE, "status")


def _reconcile(api: Api) -> bool:
    """Reads from the API server, not the watches, so that no step is taken twice on an old view."""
    settings = configuration.read(api)
    all_machines = {each["metadata"]["uid"]: each for each in api.items(kinds.VIRTUAL_MACHINE)}
    all_instances = api.items(kinds.VIRTUAL_MACHINE_INSTANCE)
    pod_of = {controller_uid(each): each for each in api.items(kinds.POD, labelSelector=_LAUNCHERS)}
    instance_of = {controller_uid(each): each for each in all_instances}
    steps: list[Callable[[], bool | None]] = [
        *(functools.partial(nodes.reconcile, api, node, settings) for node in api.items(kinds.NODE)),
        *(functools.partial(machines.reconcile, api, each, instance_of.get(uid)) for uid, each in all_machines.items()),
    ]
    for each in all_instances:
        pod, owned = pod_of.get(each["metadata"]["uid"]), controller_uid(each) in all_machines
        steps.append(functools.partial(instances.reconcile, api, each, pod, settings, owned=owned))
    return sum(map(_try, steps)) > 0


def _try(step: Callable[[], bool | None]) -> bool:
    """Whether it is to be tried again."""
    try:
        return bool(step())
    except ApiError as error:
        _log.log(logging.DEBUG if error.code in (404, 409) else logging.WARNING, "simulated KubeVirt: %s", error)
        return True

"""What a pool's declaration puts on a node, reduced to what decides how a change is made."""

import functools
import json
from dataclasses import dataclass

from gpu_fabric.kube.api import Object
from gpu_fabric.manifests.driver import driver_label
from gpu_fabric.manifests.publishers import publisher_daemon_set_name
from gpu_fabric.spec import resources, roles
from gpu_fabric.spec.pool import PoolSpec
from gpu_fabric.spec.rules import fabric as fabric_rules

# They decide which nodes change and when, so a node need not hear of them.
_PACING_KEYS = {"maxUnavailable", "maxFailed", "paused"}


@dataclass(frozen=True, eq=False)
class Footprint:
    """A change of `host` undoes everything on the node first. A change of `offer` only waits until it is idle."""

    spec: PoolSpec
    data: Object
    publisher: roles.Publisher
    driver_daemon_set: str | None
    publisher_daemon_set: str | None
    resources: str
    keeps_operator_driver: bool
    host: object
    offer: object


def footprint(pool: Object, *, stored: bool = False) -> Footprint:
    """From a pool as data. Raises `SpecError`. What a node has `stored` passed the rules of its day, and stands."""
    found = _footprint(json.dumps({k: v for k, v in pool.items() if k not in _PACING_KEYS}, sort_keys=True), True)
    if not stored:
        _footprint(json.dumps(found.data, sort_keys=True), False)
    return found


@functools.lru_cache(maxsize=1024)
def _footprint(text: str, provisional: bool) -> Footprint:
    data = json.loads(text)
    spec = PoolSpec.parse(data, provisional=provisional)
    binder, publisher = roles.binder(spec), roles.publisher(spec)
    settings = fabric_rules.host_settings(spec)
    driver, publisher_daemon_set = driver_label(spec), publisher_daemon_set_name(spec)
    offered = resources.resources(spec)
    layout = spec.device_plugin.partitions if offered.partitions else None
    return Footprint(
        spec=spec,
        data=data,
        publisher=publisher,
        driver_daemon_set=driver,
        publisher_daemon_set=publisher_daemon_set,
        resources=",".join(offered.all()),
        keeps_operator_driver=binder != "agent" and driver is None,
        host=(binder, settings and settings.applied, driver),
        offer=(spec.workload, spec.devices, publisher, publisher_daemon_set, offered, layout),
    )

"""A support bundle: our objects, their nodes, events and logs. It never reads a Secret or a tenant's object."""

import json
import platform
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpu_fabric import __version__
from gpu_fabric.controller.evaluation import evaluate
from gpu_fabric.controller.sources import OURS
from gpu_fabric.insight.overview import overview
from gpu_fabric.insight.presenting import as_data
from gpu_fabric.insight.reading import Reader
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.spec import names

FORMAT_VERSION = 1
MOST_NODES_WITH_LOGS = 20
_LOG_LINES = 2000
_REMOVED = "<removed>"
_DEPLOYMENT = kinds.Kind("apps/v1", "Deployment", "deployments")
_OUR_KINDS = (kinds.GPU_POOL, kinds.FABRIC_MANAGER_POLICY, kinds.DRA_DRIVER, kinds.GPU_NODE)
_DROPPED_KEYS = ("managedFields", "images", "args", "command")
_KEPT_ANNOTATIONS = (names.GROUP, "nvidia.com/")
# Any other variable may be the user's, or a webhook's.
_KEPT_VARIABLES = re.compile(
    "NVFM_CONFIG_.*|DRIVER_CONFIG_DIGEST|FEATURE_GATES|IMAGE_NAME|KERNEL_MODULE_TYPE|KUBELET_.*_PATH|NVIDIA_DRIVER_ROOT"
)
_CREDENTIALS = re.compile(r"(?<=://)[^/\s\"']+@|(?<=\bBearer )[-\w.=]+")


def collect(api: Api, only: Collection[str] = ()) -> dict[str, str]:
    """The files by name. `only` are the nodes whose logs are wanted; without any, those that are not ready.

    What cannot be read is listed in errors.txt.
    """
    reader = Reader(api)
    cluster = reader.read()
    seen = overview(cluster, evaluate(cluster.snapshot))
    by_need = sorted(seen.nodes, key=lambda node: (node.state == "ready", not node.out_of_service, not node.warnings))
    with_logs = set(only) or {node.name for node in by_need[:MOST_NODES_WITH_LOGS]}
    members = {node.name for node in seen.nodes}

    readers: dict[str, Callable[[], str]] = {
        "about.json": lambda: _json(_about(api)),
        "status.json": lambda: _json(as_data(seen)),
        **dict(_object_readers(api, reader.namespace, members)),
    }
    for pod in cluster.snapshot.pods.values():
        if pod.component == "controller" or pod.node in with_logs:
            readers[f"logs/{pod.node}/{pod.name}.log"] = _log_reader(api, reader.namespace, pod.name)

    def attempt(name: str) -> str | ApiError:
        try:
            return readers[name]()
        except ApiError as error:
            return error

    with ThreadPoolExecutor(8) as threads:
        results = dict(zip(readers, threads.map(attempt, readers), strict=True))
    files = {name: text for name, text in results.items() if isinstance(text, str)}
    if errors := [f"{name}: {error}\n" for name, error in results.items() if isinstance(error, ApiError)]:
        files["errors.txt"] = "".join(errors)
    return {name: _CREDENTIALS.sub(_REMOVED, text) for name, text in files.items()}


def _about(api: Api) -> Object:
    versions = {"gpuFabric": __version__, "python": platform.python_version()}
    return {"formatVersion": FORMAT_VERSION, **versions, "kubernetes": json.loads(api.text("version"))}


def _object_readers(api: Api, namespace: str, nodes: Collection[str]) -> Iterator[tuple[str, Callable[[], str]]]:
    def reader(
        kind: kinds.Kind, within: str = "", pick: Callable[[Object], Object | None] = lambda obj: obj, **selectors: str
    ) -> Callable[[], str]:
        def read() -> str:
            try:
                return _json(_scrubbed(list(filter(None, map(pick, api.items(kind, within, **selectors))))))
            except ApiError as error:
                if error.code != 404:
                    raise
                return _json([])

        return read

    def if_member(name: str, obj: Object) -> Object | None:
        return obj if name in nodes else None

    def settings(kubevirt: Object) -> Object:
        own = kubevirt["spec"].get("configuration", {})
        wanted = {key: own.get(key) for key in ("developerConfiguration", "permittedHostDevices")}
        return wanted | {"version": kubevirt.get("status", {}).get("observedKubeVirtVersion")}

    for kind in _OUR_KINDS:
        yield f"objects/{kind.plural}.json", reader(kind)
        yield (
            f"events/{kind.plural}.json",
            reader(kinds.EVENT, "default", fieldSelector=f"involvedObject.kind={kind.name}"),
        )
    for kind in (kinds.POD, kinds.DAEMON_SET, _DEPLOYMENT):
        yield f"objects/{kind.plural}.json", reader(kind, namespace, labelSelector=OURS)
    yield "objects/nodes.json", reader(kinds.NODE, pick=lambda obj: if_member(obj["metadata"]["name"], obj))
    yield (
        "objects/resourceslices.json",
        reader(kinds.RESOURCE_SLICE, pick=lambda obj: if_member(obj["spec"].get("nodeName", ""), obj)),
    )
    yield "objects/kubevirt.json", reader(kinds.KUBEVIRT, pick=settings)
    yield "events/namespace.json", reader(kinds.EVENT, namespace)


def _log_reader(api: Api, namespace: str, pod: str) -> Callable[[], str]:
    def read() -> str:
        spec = (api.get(kinds.POD, pod, namespace) or {}).get("spec", {})
        path = kinds.POD.path(namespace, pod, "log")
        return "".join(
            api.text(f"{path}?container={each['name']}&tailLines={_LOG_LINES}&limitBytes={2**21}")
            for each in spec.get("containers", ())[:1]  # ours is the first
        )

    return read


def _scrubbed(data: Any, key: str = "") -> Any:
    """Without what an administrator or another program may have put a secret into."""
    if isinstance(data, list):
        return [_scrubbed(item, key) for item in data]
    if not isinstance(data, dict):
        return data
    if key == "annotations":
        return {
            name: text if any(word in name for word in _KEPT_ANNOTATIONS) else _REMOVED for name, text in data.items()
        }
    if key == "env" and "value" in data and not _KEPT_VARIABLES.fullmatch(data.get("name", "")):
        return data | {"value": _REMOVED}
    return {name: _scrubbed(value, name) for name, value in data.items() if name not in _DROPPED_KEYS}


def _json(data: object) -> str:
    return json.dumps(data, indent=1) + "\n"

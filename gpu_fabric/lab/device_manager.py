"""The simulated kubelet's device manager. It speaks the real gRPC APIs, and keeps the real one's awkward habits."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gpu_fabric.clock import Clock
from gpu_fabric.lab.claim_devices import claim_devices
from gpu_fabric.lab.dra_manager import ClaimError, DraManager
from gpu_fabric.publish.kubelet import rpc, sockets
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2 as plugin_api
from gpu_fabric.publish.kubelet.api import deviceplugin_pb2_methods as plugin_methods
from gpu_fabric.publish.kubelet.api import podresources_pb2 as lister_api
from gpu_fabric.publish.kubelet.api import podresources_pb2_methods as lister_methods
from gpu_fabric.publish.kubelet.plugin_server import API_VERSION, HEALTHY
from gpu_fabric.spec.names import KUBELET_DIR
from gpu_fabric.spec.resources import DRA_DRIVER

import grpc  # isort: skip  (gpu_fabric.publish configures it first)

Pod = Mapping[str, Any]

_PRE_START_SECONDS = 30.0
_DIAL_SECONDS = 10.0
_FORGETFUL_SECONDS = 0.5
_LIST_BURST = 10
_LISTS_PER_SECOND = 100


class AdmissionError(Exception):
    """The pod ends Failed, with reason UnexpectedAdmissionError and this message."""


class PreStartError(Exception):
    """The pod stays Pending, with reason CreateContainerConfigError and this message. Try again later."""


@dataclass(frozen=True)
class Admission:
    """What the pod's containers get. `addresses` are the PCI functions that a VM in it would be given."""

    env: dict[str, str] = field(default_factory=dict)
    device_paths: tuple[str, ...] = ()
    cdi_devices: tuple[str, ...] = ()
    addresses: tuple[str, ...] = ()
    files: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Plugin:
    channel: grpc.Channel
    options: plugin_api.DevicePluginOptions


@dataclass
class _Admitted:
    pod: Pod
    claims: Sequence[Mapping[str, Any]]
    ids: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    """By container and resource."""
    responses: list[plugin_api.ContainerAllocateResponse] = field(default_factory=list)


class DeviceManager:
    """The kubelet's side of the device plugin and pod resources APIs. Thread-safe.

    `on_change` is called, from any thread, when capacity or allocatable may have changed. `dra` is the same
    kubelet's DRA manager, which starts and stops with this one.
    """

    def __init__(
        self,
        host_root: Path,
        on_change: Callable[[], None] = lambda: None,
        clock: Clock | None = None,
        dra: DraManager | None = None,
        kubelet_dir: str = KUBELET_DIR,
    ) -> None:
        self.serves_get = True  # the feature gate KubeletPodResourcesGet
        self._root, self._paths = host_root, sockets.KubeletPaths(host_root, kubelet_dir)
        self._clock = clock or Clock()
        self.dra = dra or DraManager(self._paths, self._clock)
        self._on_change = on_change
        self._lock = threading.RLock()
        self._admitting = threading.Lock()
        self._random = random.Random(0)
        self._servers: list[grpc.Server] = []
        self._plugins: dict[str, _Plugin] = {}
        self._health: dict[str, dict[str, bool]] = {}
        self._pods: dict[str, _Admitted] = {}
        self._forgetful_until = 0.0
        self._tokens, self._tokens_at = float(_LIST_BURST), self._clock.monotonic()

    def start(self) -> None:
        """Like the kubelet, it first deletes every plugin's socket."""
        for socket in (self._paths.registration, self._paths.pod_resources):
            socket.parent.mkdir(parents=True, exist_ok=True)
        for path in self._paths.device_plugins.iterdir():
            if path.is_socket():
                path.unlink(missing_ok=True)
        self._forgetful_until = self._clock.monotonic() + _FORGETFUL_SECONDS if self._pods else 0.0
        lister = [
            lister_methods.LIST.served_by(self._list),
            lister_methods.GET.served_by(self._get),
            lister_methods.GET_ALLOCATABLE_RESOURCES.served_by(self._list_healthy),
        ]
        self._servers = [
            rpc.listen(self._paths.pod_resources, lister),
            rpc.listen(self._paths.registration, [plugin_methods.REGISTER.served_by(self._register)]),
        ]
        self.dra.start()

    def stop(self) -> None:
        """Admitted pods are remembered, as by the kubelet's checkpoint."""
        self.dra.stop()
        servers, self._servers = self._servers, []
        for server in servers:
            server.stop(None).wait()
        with self._lock:
            plugins, self._plugins = self._plugins, {}
            self._health = {resource: {} for resource in self._health}
        for plugin in plugins.values():
            plugin.channel.close()

    def restart(self) -> None:
        """For a moment afterwards, `List` succeeds and shows no pod."""
        self.stop()
        self.start()
        self._on_change()

    def capacity(self) -> dict[str, int]:
        with self._lock:
            return {resource: len(health) for resource, health in self._health.items()}

    def allocatable(self) -> dict[str, int]:
        with self._lock:
            return {resource: sum(health.values()) for resource, health in self._health.items()}

    def admit(self, pod: Pod, claims: Sequence[Mapping[str, Any]] = ()) -> Admission:
        """Call it for every pod, with its allocated ResourceClaims. A repeat changes nothing. Raises AdmissionError."""
        with self._admitting:
            with self._lock:
                known = _key(pod) in self._pods
                admitted = self._pods.setdefault(_key(pod), _Admitted(pod, claims))
            if not known:
                try:
                    for container, resource, count in self._requests(pod):
                        self._allocate(admitted, container, resource, count)
                except AdmissionError as error:
                    self.remove(pod)
                    raise AdmissionError(f"Allocate failed due to {error}, which is unexpected") from None
            return self._admission(admitted)

    def prepare(self, pod: Pod) -> Admission:
        """Have an admitted pod's claims prepared, and add what they give its first container. Raises ClaimError."""
        admitted = self._pods[_key(pod)]
        self.dra.prepare(_key(pod), admitted.claims)
        given, before = claim_devices(self._root, self.dra, pod, admitted.claims), self._admission(admitted)
        if closed := given.addresses and set(given.addresses) - self._functions_behind(given.nodes):
            raise ClaimError(f"the container has no device node for {', '.join(sorted(closed))}")
        return replace(
            before,
            device_paths=(*before.device_paths, *given.nodes),
            addresses=(*before.addresses, *given.addresses),
            files=given.files,
        )

    def unprepare(self, pod: Pod) -> None:
        """Call it once the pod's containers have stopped, and before `remove`. Raises ClaimError."""
        self.dra.unprepare(_key(pod))

    def pre_start(self, pod: Pod) -> None:
        """Call it before every start of the pod's containers. Raises PreStartError."""
        with self._lock:
            calls = [(r, self._plugins.get(r), ids) for (_, r), ids in self._pods[_key(pod)].ids.items()]
        for resource, plugin, ids in calls:
            if plugin is None:
                raise PreStartError(f"endpoint not found in cache for a registered resource: {resource}")
            if plugin.options.pre_start_required:
                try:
                    request = plugin_api.PreStartContainerRequest(devices_ids=ids)
                    plugin_methods.PRE_START_CONTAINER.call(plugin.channel, request, timeout=_PRE_START_SECONDS)
                except (grpc.RpcError, ValueError) as error:
                    raise PreStartError(f"device plugin PreStartContainer rpc failed with err: {_go(error)}") from None

    def remove(self, pod: Pod) -> None:
        """The pod has ended or been deleted."""
        with self._lock:
            self._pods.pop(_key(pod), None)

    def _requests(self, pod: Pod) -> Iterator[tuple[str, str, int]]:
        for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
            limits = list(container.get("resources", {}).get("limits", {}).items())
            for resource, count in self._random.sample(limits, len(limits)):
                if resource in self._health and int(count):
                    yield container["name"], resource, int(count)

    def _allocate(self, admitted: _Admitted, container: str, resource: str, count: int) -> None:
        with self._lock:
            plugin = self._plugins.get(resource)
            healthy = {device for device, ok in self._health[resource].items() if ok}
            used = {i for pod in self._pods.values() for (_, r), ids in pod.ids.items() if r == resource for i in ids}
        if plugin is None or not healthy:
            raise AdmissionError(f"no healthy devices present; cannot allocate unhealthy devices {resource}")
        chosen, free = _reusable(admitted, resource)[:count], sorted(healthy - used)
        if len(chosen) + len(free) < count:
            raise AdmissionError(
                f"requested number of devices unavailable for {resource}. Requested: {count}, Available: {len(free)}"
            )
        self._random.shuffle(free)
        try:
            if len(chosen) < count and plugin.options.get_preferred_allocation_available:
                preferred = _preferred(plugin, free + chosen, chosen, count)
                free.sort(key=lambda device: device not in preferred)
            chosen = self._random.sample((chosen + free)[:count], count)
            request = plugin_api.AllocateRequest()
            request.container_requests.add(devices_ids=chosen)
            answer = plugin_methods.ALLOCATE.call(plugin.channel, request, timeout=None)
        except (grpc.RpcError, ValueError) as error:
            raise AdmissionError(_go(error)) from None
        with self._lock:
            admitted.ids[container, resource] = chosen
            admitted.responses.append(answer.container_responses[0])

    def _admission(self, admitted: _Admitted) -> Admission:
        env = {key: value for response in admitted.responses for key, value in response.envs.items()}
        paths = sorted({node.host_path for response in admitted.responses for node in response.devices})
        cdi = sorted({device.name for response in admitted.responses for device in response.cdi_devices})
        # KubeVirt reads the variable of each resource that the VM asks for. Kata takes what is behind the nodes.
        asked = {f"PCI_RESOURCE_{r.upper().replace('/', '_').replace('.', '_')}" for _, r in admitted.ids}
        addresses = {a for key in asked & env.keys() for a in env[key].split(",")} or self._functions_behind(paths)
        return Admission(env, tuple(paths), tuple(cdi), tuple(sorted(addresses)))

    def _functions_behind(self, paths: Sequence[str]) -> set[str]:
        names = {path.rpartition("/")[2] for path in paths if path.startswith("/dev/vfio/")}
        return {
            function.name
            for function in (self._root / "sys/bus/pci/devices").glob("*")
            if "vfio" in (function / "driver").resolve().name
            and names & {(function / "iommu_group").resolve().name, *(c.name for c in function.glob("vfio-dev/*"))}
        }

    def _register(self, request: plugin_api.RegisterRequest, context: grpc.ServicerContext) -> plugin_api.Empty:
        if request.version != API_VERSION:
            context.abort(grpc.StatusCode.UNKNOWN, f'requested API version "{request.version}" is not supported')
        channel = rpc.connect(self._paths.device_plugins / request.endpoint)
        try:
            options = plugin_methods.GET_DEVICE_PLUGIN_OPTIONS.call(channel, plugin_api.Empty(), timeout=_DIAL_SECONDS)
        except grpc.RpcError as error:
            channel.close()
            context.abort(grpc.StatusCode.UNKNOWN, f"failed to dial device plugin: {_go(error)}")
        plugin = _Plugin(channel, options)
        with self._lock:
            self._plugins[request.resource_name] = plugin
        threading.Thread(target=self._watch, args=(request.resource_name, plugin), daemon=True).start()
        return plugin_api.Empty()

    def _watch(self, resource: str, plugin: _Plugin) -> None:
        kubelet = self._servers
        with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed
            for update in plugin_methods.LIST_AND_WATCH.call(plugin.channel, plugin_api.Empty()):
                with self._lock:
                    if kubelet is not self._servers:
                        break
                    self._health[resource] = {device.ID: device.health == HEALTHY for device in update.devices}
                self._on_change()
        plugin.channel.close()
        with self._lock:
            if kubelet is not self._servers:
                return
            # The kubelet disconnects by resource name, so an old plugin's exit takes its successor along.
            current = self._plugins.pop(resource, None)
            self._health[resource] = dict.fromkeys(self._health.get(resource, ()), False)
        if current is not None:
            current.channel.close()
        self._on_change()

    def _limit_rate(self, context: grpc.ServicerContext) -> None:
        now = self._clock.monotonic()
        self._tokens = min(_LIST_BURST, self._tokens + (now - self._tokens_at) * _LISTS_PER_SECOND)
        self._tokens_at = now
        if self._tokens < 1:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        self._tokens -= 1

    def _list(self, _request: object, context: grpc.ServicerContext) -> lister_api.ListPodResourcesResponse:
        with self._lock:
            self._limit_rate(context)
            forgetful = self._clock.monotonic() < self._forgetful_until
            return lister_api.ListPodResourcesResponse(pod_resources=() if forgetful else self._every_pod())

    def _get(
        self, request: lister_api.GetPodResourcesRequest, context: grpc.ServicerContext
    ) -> lister_api.GetPodResourcesResponse:
        name, namespace = request.pod_name, request.pod_namespace
        with self._lock:
            self._limit_rate(context)
            if not self.serves_get:
                context.abort(grpc.StatusCode.UNKNOWN, "PodResources API Get method disabled")
            found = [pod for pod in self._every_pod() if (pod.name, pod.namespace) == (name, namespace)]
            if not found:
                context.abort(grpc.StatusCode.UNKNOWN, f"pod {name} in namespace {namespace} not found")
            return lister_api.GetPodResourcesResponse(pod_resources=found[0])

    def _every_pod(self) -> list[lister_api.PodResources]:
        return [_listed(admitted, self.dra) for admitted in self._pods.values()]

    def _list_healthy(self, _request: object, context: grpc.ServicerContext) -> lister_api.AllocatableResourcesResponse:
        with self._lock:
            self._limit_rate(context)
            healthy = [(resource, i) for resource, health in self._health.items() for i, ok in health.items() if ok]
        return lister_api.AllocatableResourcesResponse(devices=[_device(resource, i) for resource, i in healthy])


def _key(pod: Pod) -> str:
    metadata = pod["metadata"]
    return str(metadata.get("uid") or f"{metadata['namespace']}/{metadata['name']}")


def _lasting_containers(pod: Pod) -> list[str]:
    sidecars = [c for c in pod["spec"].get("initContainers", ()) if c.get("restartPolicy") == "Always"]
    return [container["name"] for container in (*sidecars, *pod["spec"]["containers"])]


def _reusable(admitted: _Admitted, resource: str) -> list[str]:
    """An init container's devices pass to the containers after it."""
    lasting = _lasting_containers(admitted.pod)
    held = [(container in lasting, i) for (container, r), ids in admitted.ids.items() if r == resource for i in ids]
    return sorted({i for lasts, i in held if not lasts} - {i for lasts, i in held if lasts})


def _preferred(plugin: _Plugin, available: Sequence[str], required: Sequence[str], size: int) -> Sequence[str]:
    request = plugin_api.PreferredAllocationRequest()
    request.container_requests.add(available_deviceIDs=available, must_include_deviceIDs=required, allocation_size=size)
    answer = plugin_methods.GET_PREFERRED_ALLOCATION.call(plugin.channel, request, timeout=None)
    return answer.container_responses[0].deviceIDs


def _device(resource: str, identifier: str) -> lister_api.ContainerDevices:
    return lister_api.ContainerDevices(resource_name=resource, device_ids=[identifier])


def _claim(claim: Mapping[str, Any], dra: DraManager) -> lister_api.DynamicResource:
    prepared = dra.devices_of(claim["metadata"].get("uid", ""))
    cdi_names = {device.device_name: device.cdi_device_ids for devices in prepared.values() for device in devices}
    return lister_api.DynamicResource(
        claim_name=claim["metadata"]["name"],
        claim_namespace=claim["metadata"]["namespace"],
        claim_resources=[
            lister_api.ClaimResource(
                driver_name=each["driver"],
                pool_name=each["pool"],
                device_name=each["device"],
                cdi_devices=[lister_api.CDIDevice(name=name) for name in cdi_names.get(each["device"], ())],
            )
            for each in claim["status"]["allocation"]["devices"]["results"]
            if each["driver"] in (DRA_DRIVER, *prepared)
        ],
    )


def _listed(admitted: _Admitted, dra: DraManager) -> lister_api.PodResources:
    containers = [
        lister_api.ContainerResources(
            name=name,
            devices=[_device(resource, i) for (c, resource), ids in admitted.ids.items() if c == name for i in ids],
            dynamic_resources=[_claim(claim, dra) for claim in admitted.claims],
        )
        for name in _lasting_containers(admitted.pod)
    ]
    metadata = admitted.pod["metadata"]
    return lister_api.PodResources(name=metadata["name"], namespace=metadata["namespace"], containers=containers)


def _go(error: Exception) -> str:
    """An error as the kubelet words it."""
    if not isinstance(error, grpc.RpcError):
        return "rpc error: code = Canceled desc = grpc: the client connection is closing"
    return f"rpc error: code = {error.code().name.title().replace('_', '')} desc = {error.details()}"

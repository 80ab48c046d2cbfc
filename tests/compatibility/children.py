"""The surface that Pulumi's state sees: every child's name, parent and type, and the keys of the outputs."""

import pulumi
from pulumi.runtime import mocks

from pulumi_gpu_fabric import DraDriver, FabricManagerPolicy, GpuPassthroughCluster, GpuPool, GpuVirtualMachine
from tests.compatibility.surface import add_json

_DRIVER = {"version": "595.91.07", "os": "ubuntu24.04"}
_OFF = {"device_plugin": {"enabled": False}}
_POOLS = {
    "shared": {"fabric_manager": {"mode": "shared-nvswitch", "driver": _DRIVER}, "node_image": {"os": "ubuntu"}},
    "claims": _OFF | {"dra": {"enabled": True, "standard_device_classes": True}},
    "kata": {"workload": "kata"},
    "jobs": {"workload": "container"},
}


class _Provider(mocks.Mocks):
    def new_resource(self, args):
        if not args.resource_id:
            return args.inputs.get("metadata", {}).get("name", args.name), args.inputs
        spec = {"nodeSelector": {"pool": "own"}, "devicePlugin": {"enabled": False}}
        status = {"phase": "Ready", "progress": "Settled", "nodes": {"total": 1}, "gpus": 8}
        return args.resource_id, {"metadata": {"name": args.resource_id}, "spec": spec, "status": status}

    def call(self, args):
        raise AssertionError(args.token)


class _Monitor(mocks.MockMonitor):
    def __init__(self, surface):
        super().__init__(_Provider())
        self._surface = surface

    def RegisterResource(self, request):  # noqa: N802
        self._note(request)
        return super().RegisterResource(request)

    def ReadResource(self, request):  # noqa: N802
        self._note(request)
        return super().ReadResource(request)

    def _note(self, request):
        parent = request.parent.rpartition("::")[2]
        if parent:
            name = request.name.replace(f"{parent}-", "*-", 1)
            self._surface.setdefault(f"children {parent}", {})[name] = request.type.removeprefix("kubernetes:")


def collect():
    """Run it in a process of its own, since Pulumi's runtime is global."""
    children, outputs = {}, {}
    monitor = _Monitor(children)
    mocks.set_mocks(monitor.mocks, project="program", stack="stack", preview=False, monitor=monitor)

    @pulumi.runtime.test
    def program():
        pools = [{"name": name, "node_selector": {"pool": name}, **keys} for name, keys in _POOLS.items()]
        cluster = GpuPassthroughCluster(
            "gpus", image="image:1", pools=pools, monitoring={"alerts": True, "dashboard": True}
        )
        for name in ("shared", "claims"):
            GpuVirtualMachine(f"vm-{name}", pool=cluster.pools[name], image="disk:1")
        GpuPool("pool", name="own", node_selector={"pool": "own"}, **_OFF)
        FabricManagerPolicy("policy", pool="own", mode="shared-nvswitch", driver=_DRIVER)
        DraDriver("dra", pool="own", enabled=True)
        return pulumi.Output.all(pools=cluster.pools, status=cluster.status).apply(outputs.update)

    program()
    surface = {subject: dict(sorted(members.items())) for subject, members in sorted(children.items())}
    for name, by_pool in outputs.items():
        add_json(surface, f"output {name}", list(by_pool.values()), depth=2)
    return surface

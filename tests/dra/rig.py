"""The real agent as a DRA driver in this process, with the lab's kubelet. Claims and slices are kept in memory."""

import itertools

from gpu_fabric.api.views.dra import ClaimView
from gpu_fabric.lab.dra_manager import DraManager
from gpu_fabric.publish.errors import ClusterError
from gpu_fabric.publish.kubelet.sockets import KubeletPaths
from gpu_fabric.spec import own_dra
from tests.agent.rig import Rig, eventually, pool
from tests.spec.declarations import OWN_DRA

SHARED, PASSTHROUGH = pool(keys=OWN_DRA), pool(None, OWN_DRA)


class MemoryCluster:
    node = "n1"

    def __init__(self):
        self.claims, self.stored, self.up = {}, {}, True
        self._serial = itertools.count()

    def node_uid(self):
        return "node-uid"

    def claim(self, namespace, name):
        self._require_answer()
        return ClaimView.of(self.claims[name]) if name in self.claims else None

    def watch_slices(self, on_change):
        pass

    def stop_watching(self):
        pass

    def slices(self):
        self._require_answer()
        return list(self.stored.values())

    def write_slice(self, obj):
        name = obj["metadata"].get("name") or f"slice-{next(self._serial)}"
        self.stored[name] = obj | {"metadata": {"name": name}}

    def delete_slice(self, obj):
        self.stored.pop(obj["metadata"]["name"], None)

    def wipe(self, _driver):
        self.stored.clear()
        return True

    def _require_answer(self):
        if not self.up:
            raise ClusterError("cannot reach the API server")


class DraRig(Rig):
    def __init__(self, *machine, **options):
        self.cluster = MemoryCluster()
        super().__init__(*machine, **options)

    def run_pass(self, spec, intent="Serve"):
        self.kubelet.dra.sync()
        return super().run_pass(spec, intent)

    def listed(self):
        """The attributes of each device of the slice, by address and in its order."""
        devices = [device for each in self.cluster.slices() for device in each["spec"]["devices"]]
        return {
            own_dra.address_of(each["name"]): {k: next(iter(v.values())) for k, v in each["attributes"].items()}
            for each in devices
        }

    def allocate(self, name, requests, **more):
        """An admitted pod whose claim has these addresses, by request."""
        results = [
            {"request": request, "driver": own_dra.DRIVER, "pool": "n1", "device": own_dra.device_name(address), **more}
            for request, address in requests.items()
        ]
        metadata = {"name": f"{name}-c", "namespace": "tenant", "uid": f"uid-{name}"}
        self.cluster.claims[f"{name}-c"] = claim = {
            "metadata": metadata | {"annotations": {"resource.kubernetes.io/pod-claim-name": "gpus"}},
            "status": {"allocation": {"devices": {"results": results}}, "reservedFor": [{"name": name}]},
        }
        pod = {
            "metadata": {"name": name, "namespace": "tenant"},
            "spec": {"containers": [{"name": "main", "resources": {"claims": [{"name": "gpus"}]}}]},
            "status": {"resourceClaimStatuses": [{"name": "gpus", "resourceClaimName": f"{name}-c"}]},
        }
        self.kubelet.admit(pod, [claim])
        return pod

    def on_partition(self, name, number):
        return self.allocate(name, {f"gpu{n}": each for n, each in enumerate(self.nvidia.partitions()[number])})

    def end(self, pod):
        self.kubelet.unprepare(pod)
        self.kubelet.remove(pod)

    def await_active(self, *numbers):
        eventually(lambda: self.nvidia.active() == sorted(numbers))

    def _dra_manager(self):
        return DraManager(KubeletPaths.of(self.host), self.clock, self.cluster.wipe)

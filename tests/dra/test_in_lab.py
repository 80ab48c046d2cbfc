"""The contract of our DRA driver, under the lab's kubelet. The tests run in order."""

import signal

import pytest

from gpu_fabric.lab.cluster import running_lab
from gpu_fabric.lab.nvidia import SimulatedNvidia
from tests.dra.contract import KEYS, Board, Contract, board  # noqa: F401
from tests.e2e.stacks import apply_cluster, pool, settled

pytestmark = pytest.mark.lab


class LabBoard(Board):
    def __init__(self, lab):
        self._lab, self.api = lab, lab.api
        self._node = lab.add_node("n1", "hgx-h100", {"example.com/pool": "hgx"})
        self.host, self.nvidia = self._node.host, SimulatedNvidia(self._node.host)
        apply_cluster(lab, [pool("hgx", **KEYS)])
        settled(lab, "hgx", ready=1)
        self.add_templates()

    def create_pod(self, name, template):
        spec = {
            "containers": [{"name": "main", "image": "vm", "resources": {"claims": [{"name": "gpus"}]}}],
            "resourceClaims": [{"name": "gpus", "resourceClaimTemplateName": template}],
        }
        self.api.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "default"}, "spec": spec}
        )

    def seen(self, name):
        if self.pod(name)["status"]["phase"] != "Running":
            return None
        (admission,) = (pod.admission for pod in self._lab.pods() if pod.name == name)
        return admission.files, admission.device_paths

    def restart_kubelet(self):
        self._node.devices.restart()

    def kill_agent(self):
        for pod in self._lab.pods("agent"):
            pod.signal(signal.SIGKILL)

    def start_agent(self):
        """The kubelet does."""


@pytest.fixture(scope="module")
def cluster():
    with running_lab() as lab:
        yield LabBoard(lab)


class TestInLab(Contract):
    pass

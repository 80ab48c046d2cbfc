import uuid

import pytest

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.processes import wait_for


class Scope:
    """A namespace of its own on the shared control plane, and the objects to delete afterwards."""

    def __init__(self, control_plane):
        self.plane, self.api = control_plane, control_plane.api
        self.name = f"t{uuid.uuid4().hex[:8]}"
        self._made = []
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}})
        wait_for(lambda: self.api.get(kinds.SERVICE_ACCOUNT, "default", self.name), "the default account")

    def create(self, obj):
        self._made.append(self.api.create(obj))
        return self._made[-1]

    def inside(self, obj):
        return obj | {"metadata": obj["metadata"] | {"namespace": self.name}}

    def define(self, crd):
        """Definitions are left in place: another test may be using the same one."""
        self.api.apply(crd)
        spec = crd["spec"]
        path = f"apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"

        def served():
            try:
                return self.api.text(path)
            except ApiError:
                return None

        wait_for(served, path)

    def refusal(self, obj):
        try:
            self.api.create(self.inside(obj), dry_run=True)
        except ApiError as error:
            return str(error)
        return None

    def close(self):
        for obj in reversed(self._made):
            metadata = obj["metadata"]
            self.api.delete(kinds.kind_of(obj), metadata["name"], metadata.get("namespace", ""), gracePeriodSeconds=0)


@pytest.fixture
def scope(control_plane):
    made = Scope(control_plane)
    yield made
    made.close()


@pytest.fixture(scope="module")
def module_scope(control_plane):
    made = Scope(control_plane)
    yield made
    made.close()

"""The controller's own loop, with its informers and its election, against an API server in memory."""

import copy
import threading

import pytest

from gpu_fabric.controller.loop import Controller
from gpu_fabric.controller.planning import transition
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.spec import names
from tests.clock import SkippingClock
from tests.controller.world import World, merged

TOO_DEEP = "[" * 100_000  # the JSON parser gives up on it with a RecursionError


class WorldApi:
    """It serves a world's objects, and its watches stay silent. `patch_error` is raised by every patch."""

    def __init__(self, world):
        self.world, self.patch_error = world, None
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._lease = None

    def pages(self, kind, *_, **__):
        if kind.name in self.world.missing_kinds:
            raise ApiError(404, "the server could not find the requested resource")
        items = copy.deepcopy(list(self.world.objects[kind.name].values()))
        yield {"metadata": {"resourceVersion": "1"}, "items": items}

    def watch(self, *_, **__):
        self.closed.wait()
        return []

    def get(self, kind, *_):
        assert kind == kinds.LEASE
        return self._lease

    def create(self, obj):
        return obj if obj["kind"] == "Event" else self.replace(obj)

    def replace(self, obj, subresource=""):
        if obj["kind"] == "Lease":
            self._lease = obj
            return obj
        with self._lock:
            self.world.put(copy.deepcopy(obj))
            return copy.deepcopy(self.world.objects[obj["kind"]][obj["metadata"]["name"]])

    def patch(self, kind, name, changes, _namespace):
        if self.patch_error:
            raise self.patch_error
        return self.replace(merged(self.world.objects[kind.name][name], changes))


class SteppedClock(SkippingClock):
    """It stops the loop at each short pause between passes, and skips that pause once the test allows another pass."""

    def __init__(self):
        super().__init__()
        self.paused, self.allowed = threading.Semaphore(0), threading.Semaphore(0)

    def wait(self, event, seconds):
        if threading.current_thread().name != "loop" or seconds > 10:
            return super().wait(event, seconds)
        self.paused.release()
        self.allowed.acquire()
        self.skip(seconds)
        return event.is_set()


class Running:
    """Two settled nodes that have each lost a label, which the controller will patch back."""

    def __init__(self):
        self.world = World("n1", "n2").declare({}).settle()
        for node in ("n1", "n2"):
            del self.world.labels(node)[names.POOL_LABEL]
        self.api, self.clock = WorldApi(self.world), SteppedClock()
        self.controller = Controller(
            self.api, "gpu-fabric", "me", pod_deadline_seconds=60, manage_kubevirt=True, clock=self.clock
        )
        self.thread = threading.Thread(name="loop", target=self.controller.run, args=[lambda: None], daemon=True)

    def start(self):
        """Runs the first pass."""
        self.thread.start()
        assert self.clock.paused.acquire(timeout=30)

    def passes(self, count):
        for _ in range(count):
            self.clock.allowed.release()
            assert self.clock.paused.acquire(timeout=30)

    def labelled(self):
        return [node for node in ("n1", "n2") if names.POOL_LABEL in self.world.labels(node)]


@pytest.fixture
def running():
    started = Running()
    yield started
    started.controller.stop()
    started.clock.allowed.release()
    started.thread.join()
    started.api.closed.set()


@pytest.mark.parametrize(
    ("code", "at_once", "in_the_end"), [(409, 0, 0), (0, 0, 0), (503, 0, 2), (401, 0, 2), (403, 2, 2)]
)
def test_only_a_refusal_that_will_not_pass_fails_a_node(running, code, at_once, in_the_end):
    running.api.patch_error = ApiError(code, "no")
    running.start()
    running.passes(2)
    assert running.world.status()["nodes"]["failed"] == at_once
    running.clock.skip(61)
    running.passes(3)
    assert running.world.status()["nodes"]["failed"] == in_the_end


def test_a_node_whose_status_cannot_be_worked_out_stops_no_other(running, monkeypatch):
    real = transition.node_status
    monkeypatch.setattr(transition, "node_status", lambda s, *more: real(s, *more) if s.name == "n2" else 1 / 0)
    running.start()
    running.passes(2)
    assert "n2" in running.labelled()
    assert running.world.status()["errors"][0].startswith("node n1: InternalError: ZeroDivisionError")


def test_a_node_that_cannot_be_reconciled_stops_no_other(running, caplog):
    running.world.objects["Node"]["n1"]["metadata"]["annotations"] = {names.OPERATOR_LABELS_ANNOTATION: TOO_DEEP}
    running.start()
    running.passes(2)
    assert running.labelled() == ["n2"]
    assert running.world.status()["errors"][0].startswith("node n1: InternalError: RecursionError")
    assert caplog.text.count("could not reconcile node n1") == 1


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("KubeVirt", {"spec": {"configuration": {"permittedHostDevices": {"pciHostDevices": ["10de:2330"]}}}}),
        ("KubeVirt", {"metadata": {"annotations": {f"{names.GROUP}/added": TOO_DEEP}}}),
        ("ClusterPolicy", {"spec": {"driver": {"env": [{"value": "no name"}]}}}),
        ("ClusterPolicy", {"metadata": {"annotations": {f"{names.GROUP}/driver-environment": TOO_DEEP}}}),
    ],
    ids=["device entry", "KubeVirt annotation", "variable", "operator annotation"],
)
def test_an_unexpected_object_of_another_project_stops_no_pool(running, caplog, kind, changes):
    running.world.put(merged({"kind": kind, "metadata": {"name": "theirs"}, "spec": {}}, changes))
    running.start()
    assert running.labelled() == ["n1", "n2"]
    assert any(word in caplog.text for word in (f"ignoring {kind} theirs", "could not reconcile"))


def test_an_unexpected_error_in_a_pass_is_tried_again(running):
    running.api.patch_error = ValueError("unexpected")
    running.start()
    assert running.labelled() == []
    running.api.patch_error = None
    running.passes(1)
    assert running.labelled() == ["n1", "n2"]


def test_a_missing_crd_does_not_keep_the_controller_from_saying_so(running):
    running.world.missing_kinds = ("DraDriver",)
    running.start()
    assert running.world.status()["errors"][0].startswith("CrdMissing: the CRD of DraDriver")

import queue
import threading
from collections import Counter

import pytest

from gpu_fabric.api.views.node import NodeView
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.kube.informer import Informer
from gpu_fabric.lab.processes import wait_for
from tests.clock import SkippingClock


def node(name, version, **fields):
    return {"metadata": {"name": name, "uid": name, "resourceVersion": str(version)}, **fields}


class ScriptedApi:
    def __init__(self):
        self.listed, self.version, self.lists = [], 1, 0
        self.stream = queue.Queue()
        self.watched_from = []
        self.clock, self.lateness = SkippingClock(), lambda seconds: 0

    def pages(self, *_, **__):
        self.lists += 1
        if isinstance(self.listed, ApiError):
            raise self.listed
        yield {"metadata": {"resourceVersion": str(self.version)}, "items": self.listed}

    def watch(self, _kind, version, *_, seconds, **__):
        self.watched_from.append(version)
        while (event := self.stream.get()) is not None:
            if isinstance(event, ApiError):
                raise event
            yield event
        self.clock.skip(seconds + self.lateness(seconds))


@pytest.fixture
def api():
    return ScriptedApi()


@pytest.fixture
def changes():
    return threading.Semaphore(0)


@pytest.fixture
def informer(api, changes):
    api.listed = [node("a", 1)]
    trim = lambda obj: obj | {"heartbeat": None}  # noqa: E731
    started = Informer(api, kinds.NODE, changes.release, trim=trim, clock=api.clock).start()
    assert changes.acquire(timeout=30)
    yield started
    started.stop()
    api.stream.put(None)


@pytest.mark.parametrize("code", [410, 0])
def test_after_an_expired_or_broken_watch_it_sees_what_it_missed(api, informer, code):
    api.listed, api.version = [node("b", 8)], 9
    api.stream.put(ApiError(code, "gone"))
    wait_for(lambda: api.watched_from == ["1", "9"], "a new watch")
    assert (list(informer.objects()), informer.current) == (["b"], True)


def test_a_watch_that_ends_resumes_from_its_bookmark_and_a_heartbeat_wakes_nobody(api, informer, changes):
    for event in (("MODIFIED", node("a", 2, heartbeat=1)), ("BOOKMARK", {"metadata": {"resourceVersion": "7"}}), None):
        api.stream.put(event)
    wait_for(lambda: api.watched_from == ["1", "7"], "a new watch")
    assert (api.lists, changes.acquire(blocking=False)) == (1, False)
    assert informer.objects()["a"]["metadata"]["resourceVersion"] == "2"


@pytest.mark.parametrize("end", ["broken", "early", "late"])
def test_after_a_restore_of_etcd_it_forgets_the_lost_history(api, informer, changes, end):
    api.stream.put(("MODIFIED", node("a", 900, spec="lost")))
    assert changes.acquire(timeout=30)
    informer.remember(node("b", 901))
    api.listed, api.version = [node("a", 1, spec="restored")], 5
    api.lateness = lambda seconds: -seconds if end == "early" else 3600
    api.stream.put(ApiError(0, "silent") if end == "broken" else None)
    wait_for(lambda: api.watched_from == ["1", "5"], "a new watch", 10)
    assert {name: each["spec"] for name, each in informer.objects().items()} == {"a": "restored"}
    api.stream.put(("DELETED", node("a", 6)))
    wait_for(lambda: not informer.objects(), "the deletion to be seen", 10)


def test_a_list_does_not_undo_a_write_that_we_made_while_it_was_taken(api, informer):
    def listed():
        yield node("a", 1)
        informer.remember(node("a", 5, spec="ours"))
        informer.remember(node("b", 6))

    api.listed, api.version = listed(), 2
    api.stream.put(ApiError(410, "gone"))
    wait_for(lambda: api.watched_from == ["1", "2"], "a new watch")
    assert (informer.get("a")["spec"], list(informer.objects())) == ("ours", ["a", "b"])


def test_a_late_event_does_not_undo_our_own_write(api, informer, changes):
    informer.remember(node("a", 5, spec="ours"))
    for event in (("MODIFIED", node("a", 3, spec="older")), ("DELETED", node("a", 4)), ("ADDED", node("b", 6))):
        api.stream.put(event)
    assert changes.acquire(timeout=30)
    assert informer.objects()["a"]["spec"] == "ours"


def test_a_kind_that_is_not_installed_is_empty_only_if_it_is_optional(api):
    api.listed = ApiError(404, "no such kind")
    optional, required = (Informer(api, kinds.KUBEVIRT, lambda: None, optional=each).start() for each in (True, False))
    wait_for(lambda: optional.current and required.absent, "both to have asked")
    optional.stop(), required.stop()
    assert (required.current, required.absent) == (False, True)


def test_an_object_that_cannot_be_read_is_left_out_only_of_an_optional_kind(api):
    api.listed = [node("a", 1, spec="fine"), node("b", 1)]
    optional, required = (
        Informer(api, kinds.KUBEVIRT, lambda: None, optional=each, trim=lambda obj: obj["spec"]).start()
        for each in (True, False)
    )
    wait_for(lambda: optional.current and api.lists > 2, "the required one to try again")
    optional.stop(), required.stop()
    api.stream.put(None)
    assert (optional.objects(), required.current) == ({"a": "fine"}, False)


def test_a_view_that_differs_only_in_its_version_wakes_nobody(api, changes):
    api.listed = [node("a", 1)]
    informer = Informer(api, kinds.NODE, changes.release, trim=NodeView.brief, clock=api.clock).start()
    assert changes.acquire(timeout=30)
    api.stream.put(("MODIFIED", node("a", 2, status={"allocatable": {"cpu": "1"}})))
    api.stream.put(None)
    wait_for(lambda: api.watched_from == ["1", "2"], "a new watch")
    informer.stop()
    api.stream.put(None)
    assert (informer.get("a").resource_version, changes.acquire(blocking=False)) == ("2", False)


def test_a_view_may_be_any_mapping(api, changes):
    api.listed = [node("a", 1, status={"gpus": 1})]
    informer = Informer(api, kinds.NODE, changes.release, trim=lambda obj: Counter(obj["status"]), clock=api.clock)
    informer.start()
    assert changes.acquire(timeout=30)
    api.stream.put(("MODIFIED", node("a", 2, status={"gpus": 2})))
    api.stream.put(None)
    wait_for(lambda: api.watched_from == ["1", "2"], "a new watch", 10)
    informer.stop()
    api.stream.put(None)
    assert informer.get("a") == {"gpus": 2}

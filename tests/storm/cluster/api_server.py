"""An API server in memory. test_api_server.py holds it to a real one."""

import collections
import json
from typing import NamedTuple

from gpu_fabric.kube import kinds, timestamps
from gpu_fabric.kube.api import ApiError
from tests.controller.world import merged
from tests.storm.cluster import admission

DEFINITION = kinds.Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")

_KEPT_EVENTS = 200
_SERVERS_OWN = ("uid", "creationTimestamp", "deletionTimestamp", "generation", "resourceVersion")


class Change(NamedTuple):
    version: int
    before: dict | None
    after: dict | None


def copy(data):
    return json.loads(json.dumps(data))


def matches(obj, namespace="", labelSelector="", fieldSelector="", **_):  # noqa: N803
    if obj is None or namespace not in ("", obj["metadata"].get("namespace")):
        return False
    labels = obj["metadata"].get("labels", {})
    fields = (term.split("=") for term in fieldSelector.split(",") if term)
    wanted = (term.split("=") for term in labelSelector.split(",") if term)
    return all(labels.get(key) == value for key, value in wanted) and all(
        obj.get(path.split(".")[0], {}).get(path.split(".")[1]) == value for path, value in fields
    )


class ApiServer:
    """Stored objects are never changed in place, so the simulators may read them without a copy.

    A write's `user` is None for an administrator. `watchers` are woken by every change.
    """

    def __init__(self, scheduler):
        self._scheduler = scheduler
        self.up, self.version = True, 1
        self.stored = collections.defaultdict(dict)  # by kind's name, and then by namespace and name
        self.changes = collections.defaultdict(lambda: collections.deque(maxlen=_KEPT_EVENTS))
        self.compacted = collections.defaultdict(int)  # the newest version whose change has been dropped
        self.watchers = collections.defaultdict(list)
        self.breaks = collections.Counter()  # how often each kind's watches were cut
        self.listeners = []

    def find(self, kind, name, namespace=""):
        return self.stored[kind.name].get((namespace, name))

    def all(self, kind):
        return list(self.stored[kind.name].values())

    def definition_of(self, kind):
        return self.find(DEFINITION, f"{kind.plural}.{kind.api_version.partition('/')[0]}")

    def serves(self, kind):
        group = kind.api_version.rpartition("/")[0]
        return group in ("", "apps") or group.endswith(".k8s.io") or self.definition_of(kind) is not None

    def create(self, obj, user=None):
        kind, metadata, chance = kinds.kind_of(obj), obj["metadata"], self._scheduler.random
        self._require(kind)
        if "deletionTimestamp" in (self.definition_of(kind) or {}).get("metadata", ()):
            raise ApiError(403, "create not allowed while custom resource definition is terminating")
        name = metadata.get("name") or f"{metadata['generateName']}{chance.getrandbits(20):05x}"
        if self.find(kind, name, metadata.get("namespace", "")):
            raise ApiError(409, f'{kind.plural} "{name}" already exists')
        own = {"name": name, "uid": f"{chance.getrandbits(64):016x}", "creationTimestamp": self._now(), "generation": 1}
        obj = obj | {"metadata": {k: v for k, v in metadata.items() if k not in _SERVERS_OWN} | own}
        obj = {key: value for key, value in obj.items() if key != "status" or kind == kinds.NODE}
        admission.admit(self, user, kind, None, obj)
        return obj if kind == kinds.EVENT else self._commit(kind, None, obj)

    def replace(self, obj, subresource="", user=None):
        kind, metadata = kinds.kind_of(obj), obj["metadata"]
        before = self._existing(kind, metadata["name"], metadata.get("namespace", ""))
        if self.definition_of(kind) and not metadata.get("resourceVersion"):
            raise ApiError(422, "metadata.resourceVersion: must be specified for an update")
        self._check(before, metadata)
        old = before["metadata"]
        if subresource:
            after = before | {"status": obj.get("status")}
            if kind == kinds.NODE:  # a Node's status also takes labels and annotations
                after["metadata"] = old | {key: metadata.get(key) for key in ("labels", "annotations")}
        else:
            after = obj | {"status": before.get("status")}
            given = {key: value for key, value in metadata.items() if key not in _SERVERS_OWN}
            after["metadata"] = given | {key: old[key] for key in _SERVERS_OWN if key in old}
            after["metadata"]["generation"] += after.get("spec") != before.get("spec")
        after = {key: value for key, value in after.items() if value is not None}
        after["metadata"] = {key: value for key, value in after["metadata"].items() if value}
        finalizers = after["metadata"].get("finalizers", ())
        if "deletionTimestamp" in old and not set(finalizers) <= set(old.get("finalizers", ())):
            raise ApiError(422, "no new finalizers can be added if the object is being deleted")
        admission.admit(self, user, kind, before, after)
        if after == before:
            return before
        if "deletionTimestamp" in old and not finalizers and kind != kinds.POD:
            self._commit(kind, before, None)
            return after
        return self._commit(kind, before, after)

    def patch(self, kind, name, patch, namespace="", subresource="", user=None):
        return self.replace(merged(self._existing(kind, name, namespace), patch), subresource, user)

    def delete(self, kind, name, namespace="", user=None, **options):
        """`options` are fields of DeleteOptions."""
        before = self.find(kind, name, namespace)
        if before is None:
            return
        self._check(before, options.get("preconditions", {}))
        admission.admit(self, user, kind, before, None)
        marks = {}
        if options.get("propagationPolicy") == "Orphan":
            marks["finalizers"] = list(dict.fromkeys([*before["metadata"].get("finalizers", ()), "orphan"]))
        if kind == DEFINITION:
            instances = kinds.Kind("", before["spec"]["names"]["kind"], "")
            for each in self.all(instances):
                self.delete(kinds.kind_of(each), each["metadata"]["name"])
            lingers = self.all(instances)
        else:
            graceful = kind == kinds.POD and options.get("gracePeriodSeconds") != 0
            lingers = graceful or marks or before["metadata"].get("finalizers")
        if "deletionTimestamp" not in before["metadata"]:
            marks |= {"deletionTimestamp": self._now(), "generation": before["metadata"]["generation"] + 1}
        if not lingers:
            self._commit(kind, before, None)
        elif marks:
            self._commit(kind, before, before | {"metadata": before["metadata"] | marks})

    def back_up(self):
        return self.version, {kind: dict(objects) for kind, objects in self.stored.items()}

    def restore(self, backup):
        """As `etcdutl snapshot restore` without `--bump-revision`: versions go back."""
        self.version, stored = backup
        self.stored = collections.defaultdict(dict, {kind: dict(objects) for kind, objects in stored.items()})
        self.changes.clear()
        self.compacted = collections.defaultdict(lambda version=self.version: version)
        self.cut_watches(*self.watchers)

    def cut_watches(self, *names):
        for name in names:
            self.breaks[name] += 1
            self._scheduler.wake(self.watchers[name])

    def _require(self, kind):
        if not self.serves(kind):
            raise ApiError(404, "the server could not find the requested resource")

    def _existing(self, kind, name, namespace):
        self._require(kind)
        if found := self.find(kind, name, namespace):
            return found
        raise ApiError(404, f'{kind.plural} "{name}" not found')

    def _check(self, obj, expected):
        if any(expected.get(key) not in (None, "", obj["metadata"][key]) for key in ("uid", "resourceVersion")):
            raise ApiError(409, "the object has been modified; please apply your changes to the latest version")

    def _now(self):
        return timestamps.stamp(self._scheduler.clock.time() - self._scheduler.process.skew())

    def _commit(self, kind, before, after):
        self.version += 1
        metadata = (after or before)["metadata"]
        key = metadata.get("namespace", ""), metadata["name"]
        if after is None:
            del self.stored[kind.name][key]
        else:
            after = self.stored[kind.name][key] = after | {
                "metadata": metadata | {"resourceVersion": str(self.version)}
            }
        changes = self.changes[kind.name]
        if len(changes) == changes.maxlen:
            self.compacted[kind.name] = changes[0].version
        changes.append(Change(self.version, before, after))
        self._scheduler.wake(self.watchers[kind.name])
        for listener in self.listeners:
            listener(kind, before, after)
        if after is None:
            self._finish_definition(kind, before)
        return after

    def _finish_definition(self, kind, gone):
        if kind == DEFINITION:
            self.cut_watches(gone["spec"]["names"]["kind"])
        elif (definition := self.definition_of(kind)) and "deletionTimestamp" in definition["metadata"]:
            self.delete(DEFINITION, definition["metadata"]["name"])

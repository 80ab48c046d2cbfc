"""Kubernetes' own controllers: DaemonSets, garbage collection and the life of a Node."""

import contextlib

from gpu_fabric.kube import kinds, timestamps
from gpu_fabric.kube.api import ApiError
from gpu_fabric.manifests.common import revision_of
from tests.storm.cluster.admission import KUBERNETES

_HEARTBEAT_GRACE_SECONDS = 40
_ORPHAN_SECONDS = 40
_RESYNC_SECONDS = 5
_LAG_SECONDS = 0.1


def is_ready(obj):
    return any(c["type"] == "Ready" and c["status"] == "True" for c in obj.get("status", {}).get("conditions", ()))


class Controllers:
    def __init__(self, scheduler, server):
        self._scheduler, self._server = scheduler, server
        self.heartbeats = {}  # when each kubelet last renewed its lease
        self._orphaned_since = {}
        self._changed = scheduler.threading.Event()
        server.listeners.append(self._notice)
        scheduler.spawn(self._run)

    def _notice(self, kind, before, after):
        relabelled = kind == kinds.NODE and _labels(before) != _labels(after)
        if relabelled or kind in (kinds.POD, kinds.DAEMON_SET):
            self._changed.set()

    def _run(self):
        while True:
            self._changed.wait(_RESYNC_SECONDS)
            self._scheduler.lag(_LAG_SECONDS)
            self._changed.clear()
            if not self._server.up:
                self.heartbeats = dict.fromkeys(self.heartbeats, self._scheduler.now)
                continue
            self._mark_silent_nodes()
            self._collect_garbage()
            for daemon_set in self._server.all(kinds.DAEMON_SET):
                if "deletionTimestamp" not in daemon_set["metadata"]:
                    for node in self._server.all(kinds.NODE):
                        self._place(daemon_set, node)

    def _mark_silent_nodes(self):
        server, now = self._server, self._scheduler.now
        for node in filter(is_ready, server.all(kinds.NODE)):
            name = node["metadata"]["name"]
            if now - self.heartbeats.get(name, now) > _HEARTBEAT_GRACE_SECONDS:
                since = timestamps.stamp(self._scheduler.clock.time())
                unknown = [{"type": "Ready", "status": "Unknown", "lastTransitionTime": since}]
                server.patch(kinds.NODE, name, {"status": {"conditions": unknown}}, "", "status")
                for pod in filter(is_ready, server.all(kinds.POD)):
                    if pod["spec"]["nodeName"] == name:
                        patch = {"status": {"conditions": [unknown[0] | {"status": "False"}]}}
                        server.patch(kinds.POD, pod["metadata"]["name"], patch, pod["metadata"]["namespace"], "status")

    def _collect_garbage(self):
        server, now = self._server, self._scheduler.now
        for daemon_set in server.all(kinds.DAEMON_SET):
            if "orphan" in (finalizers := daemon_set["metadata"].get("finalizers", ())):
                for pod in server.all(kinds.POD):
                    if _owner(pod) == daemon_set["metadata"]["uid"]:
                        self._amend(pod, ownerReferences=None)
                self._amend(daemon_set, finalizers=[each for each in finalizers if each != "orphan"])
        owners = {None, *(each["metadata"]["uid"] for each in server.all(kinds.DAEMON_SET))}
        orphaned = {}
        for pod in server.all(kinds.POD):
            if not server.find(kinds.NODE, node := pod["spec"]["nodeName"]):
                orphaned[node] = self._orphaned_since.get(node, now)
                if now - orphaned[node] > _ORPHAN_SECONDS:
                    self._delete(pod, None, gracePeriodSeconds=0)
            elif _owner(pod) not in owners:
                self._delete(pod)
        self._orphaned_since = orphaned

    def _place(self, daemon_set, node):
        metadata, template, name = daemon_set["metadata"], daemon_set["spec"]["template"], node["metadata"]["name"]
        owner = {"kind": "DaemonSet", "name": metadata["name"], "uid": metadata["uid"], "controller": True}
        for pod in self._server.all(kinds.POD):
            if _owner(pod) is None and daemon_set["spec"]["selector"]["matchLabels"].items() <= _labels(pod).items():
                self._amend(pod, ownerReferences=[owner])
        pods = [p for p in self._server.all(kinds.POD) if (_owner(p), p["spec"]["nodeName"]) == (metadata["uid"], name)]
        belongs = template["spec"]["nodeSelector"].items() <= _labels(node).items()
        rolls = daemon_set["spec"]["updateStrategy"]["type"] == "RollingUpdate"
        for pod in pods:
            if not belongs or (rolls and revision_of(pod) != revision_of(daemon_set)):
                self._delete(pod)
        if belongs and not pods:
            own = {"generateName": f"{metadata['name']}-", "namespace": metadata["namespace"]}
            own["ownerReferences"] = [owner]
            spec = template["spec"] | {"nodeName": name}
            self._server.create(
                {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | own, "spec": spec}
            )

    def _amend(self, obj, **changes):
        metadata = obj["metadata"]
        self._server.patch(kinds.kind_of(obj), metadata["name"], {"metadata": changes}, metadata["namespace"])

    def _delete(self, pod, user=KUBERNETES, **options):
        with contextlib.suppress(ApiError):
            self._server.delete(kinds.POD, pod["metadata"]["name"], pod["metadata"]["namespace"], user, **options)


def _labels(obj):
    return obj and obj["metadata"].get("labels", {})


def _owner(pod):
    return next((each["uid"] for each in pod["metadata"].get("ownerReferences", ())), None)

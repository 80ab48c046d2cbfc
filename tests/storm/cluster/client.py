"""What stands in for `kube.api.Api`: one service account's requests to the API server in memory."""

from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from tests.storm.cluster import admission
from tests.storm.cluster.api_server import copy, matches

_LAG_SECONDS = 0.03


class Client:
    """`reachable` says whether the network carries requests now."""

    def __init__(self, scheduler, server, user, reachable=lambda: True):
        self._scheduler, self._server, self._user, self._reachable = scheduler, server, user, reachable

    def get(self, kind, name, namespace=""):
        self._begin("get", kind, namespace, name)
        return self._answer(self._server.find(kind, name, namespace))

    def items(self, kind, namespace="", **selectors):
        return [item for page in self.pages(kind, namespace, **selectors) for item in page["items"]]

    def pages(self, kind, namespace="", **selectors):
        self._begin_reading("list", kind, namespace, selectors)
        items = [
            obj for _, obj in sorted(self._server.stored[kind.name].items()) if matches(obj, namespace, **selectors)
        ]
        yield self._answer({"metadata": {"resourceVersion": str(self._server.version)}, "items": items})

    def watch(self, kind, version, namespace="", *, seconds, **selectors):
        """As on a real server, a watch from a version that is yet to come is silent until then."""
        self._begin_reading("watch", kind, namespace, selectors)
        scheduler, server, seen = self._scheduler, self._server, int(version)
        breaks, end = server.breaks[kind.name], scheduler.now + seconds
        while scheduler.now < end:
            self._require_answer()
            if breaks != server.breaks[kind.name]:
                return
            if seen < server.compacted[kind.name]:
                raise ApiError(410, "too old resource version")
            changes = server.changes[kind.name]
            if not changes or changes[-1].version <= seen:
                scheduler.block(server.watchers[kind.name], end - scheduler.now)
                scheduler.lag(_LAG_SECONDS)
                continue
            for change in [change for change in changes if change.version > seen]:
                seen = change.version
                if matches(change.after, namespace, **selectors):
                    yield "MODIFIED" if change.before else "ADDED", copy(change.after)
                elif matches(last := change.before, namespace, **selectors):
                    yield "DELETED", copy(last | {"metadata": last["metadata"] | {"resourceVersion": str(seen)}})

    def create(self, obj):
        self._begin("create", kinds.kind_of(obj), obj["metadata"].get("namespace", ""))
        return self._answer(self._server.create(copy(obj), self._user))

    def replace(self, obj, subresource=""):
        metadata = obj["metadata"]
        self._begin("update", kinds.kind_of(obj), metadata.get("namespace", ""), metadata["name"], subresource)
        return self._answer(self._server.replace(copy(obj), subresource, self._user))

    def patch(self, kind, name, patch, namespace="", subresource=""):
        self._begin("patch", kind, namespace, name, subresource)
        return self._answer(self._server.patch(kind, name, copy(patch), namespace, subresource, self._user))

    def delete(self, kind, name, namespace="", **options):
        self._begin("delete", kind, namespace, name)
        self._answer(self._server.delete(kind, name, namespace, self._user, **options))

    def _begin_reading(self, verb, kind, namespace, selectors):
        field, _, value = selectors.get("fieldSelector", "").partition("=")
        self._begin(verb, kind, namespace, value if field == "metadata.name" else "")
        if not self._server.serves(kind):
            raise ApiError(404, "the server could not find the requested resource")

    def _begin(self, verb, kind, namespace, name="", subresource=""):
        self._scheduler.lag(_LAG_SECONDS)
        self._require_answer()
        if not admission.may(self._server, self._user, verb, kind, namespace, name, subresource):
            raise ApiError(403, f'User "{self._user.account}" cannot {verb} {kind.plural} {subresource}')

    def _require_answer(self):
        if not (self._server.up and self._reachable()):
            raise ApiError(0, "no answer from the API server")

    def _answer(self, obj):
        self._scheduler.lag(_LAG_SECONDS)
        return copy(obj)

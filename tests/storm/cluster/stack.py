"""What Pulumi does with a declaration, and the Deployment that runs the real controller."""

import contextlib
import functools
import json

from gpu_fabric.controller.loop import Controller
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import ApiError
from gpu_fabric.manifests.cluster import render, stage
from gpu_fabric.manifests.common import revision_of
from gpu_fabric.spec import ClusterSpec, names
from tests.storm.cluster.admission import User
from tests.storm.cluster.api_server import copy
from tests.storm.cluster.client import Client
from tests.storm.runtime.scheduler import Process

_DEPLOYMENT = kinds.Kind("apps/v1", "Deployment", "deployments")
_INSTALLATION = (kinds.CONFIG_MAP, names.INSTALLATION, names.DEFAULT_NAMESPACE)


def key_of(obj):
    return kinds.kind_of(obj), obj["metadata"]["name"], obj["metadata"].get("namespace", "")


@functools.lru_cache(maxsize=64)
def _rendered(declaration):
    return {key_of(obj): copy(obj) for obj in render(ClusterSpec.parse(json.loads(declaration)))}


class Stack:
    """An administrator who runs `pulumi up --refresh` or `pulumi destroy`, again and again until it has passed.

    Objects that are `withheld` were deleted by a fault, and are not put back yet.
    """

    def __init__(self, scheduler, server, declaration):
        self._scheduler, self._server = scheduler, server
        self.declaration, self.destroying, self.withheld = declaration, False, set()
        self.done, self.awaited, self._known = False, [], {}
        scheduler.spawn(self._run)

    def again(self):
        self.done = False

    def _run(self):
        while True:
            if self._server.up and not self.done:
                declared, is_last = self._next_goal()
                self._known |= {key: stage(obj) for key, obj in declared.items()}
                refused = [key for key, obj in declared.items() if not self._apply(key, obj)]
                left = self._delete(self._known.keys() - declared.keys())
                self.awaited = [f"{kind.name} {name}" for kind, name, _ in (*refused, *left)]
                self.done = is_last and not self.awaited
            self._scheduler.sleep(2)

    def _next_goal(self):
        """The objects to have, and whether that is the end.

        As the manual says, a destroy that has begun is finished first, and what it needs is put back meanwhile.
        """
        declared = _rendered(json.dumps(self.declaration))
        installation = self._server.find(*_INSTALLATION)
        if not (self.destroying or (installation and "deletionTimestamp" in installation["metadata"])):
            return declared, True
        last_stage = self._known[_INSTALLATION]
        if any(self._server.find(*key) for key, number in self._known.items() if number == last_stage):
            return {key: obj for key, obj in declared.items() if stage(obj) < last_stage}, False
        return {}, True

    def _apply(self, key, obj):
        live = self._server.find(*key)
        if key in self.withheld or (live and "deletionTimestamp" in live["metadata"]):
            return False
        try:
            if live is None:
                self._server.create(obj)
            else:
                self._server.replace(obj | {"metadata": live["metadata"] | obj["metadata"]})
        except ApiError:
            return False
        return True

    def _delete(self, keys):
        """Each stage waits for the one above it. Returns what it waits for."""
        for number in sorted(set(self._known.values()), reverse=True):
            batch = sorted(key for key in keys if self._known[key] == number)
            for key in batch:
                with contextlib.suppress(ApiError):
                    self._server.delete(*key)
            if left := [key for key in batch if self._server.find(*key)]:
                return left
        return []


class ControllerDeployment:
    """One replica, replaced when its template changes. `skew` is how far its machine's clock is ahead."""

    def __init__(self, scheduler, server):
        self._scheduler, self._server = scheduler, server
        self.process, self.controller, self.skew = None, None, 0.0
        scheduler.spawn(self._run)

    @property
    def leading(self):
        lease = self._server.find(kinds.LEASE, names.CONTROLLER, names.DEFAULT_NAMESPACE)
        return bool(
            self.process and self.process.alive and lease and lease["spec"]["holderIdentity"] == self.process.name
        )

    def terminate(self):
        self._scheduler.spawn(self.controller.stop, self.process)

    def _run(self):
        revision = None
        while True:
            deployment = self._server.find(_DEPLOYMENT, names.CONTROLLER, names.DEFAULT_NAMESPACE)
            if self.process and self.process.alive:
                if deployment is None or revision_of(deployment) != revision:
                    self.terminate()
            elif deployment:
                revision = revision_of(deployment)
                self._start(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
            self._scheduler.sleep(3)

    def _start(self, arguments):
        process = self.process = Process(f"controller-{self._scheduler.now:.0f}", lambda: self.skew)
        deadline = next(int(each.partition("=")[2]) for each in arguments if each.startswith("--pod-deadline-seconds"))
        controller = self.controller = Controller(
            Client(self._scheduler, self._server, User(names.CONTROLLER)),
            names.DEFAULT_NAMESPACE,
            process.name,
            pod_deadline_seconds=deadline,
            manage_kubevirt=True,
            clock=self._scheduler.clock,
        )
        self._scheduler.spawn(lambda: (controller.run(lambda: None), process.kill()), process)

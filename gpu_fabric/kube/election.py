"""Leader election over a Lease."""

import logging
import threading
from collections.abc import Callable

from gpu_fabric.clock import Clock
from gpu_fabric.kube import timestamps
from gpu_fabric.kube.api import Api, ApiError, Object
from gpu_fabric.kube.kinds import LEASE

_log = logging.getLogger(__name__)


class Election:
    """One candidate's campaign for a Lease.

    A Lease expires once it has been seen unchanged for its duration, so the candidates' clocks need not agree.
    A leader steps down well before anyone else may take over.
    """

    def __init__(
        self,
        api: Api,
        namespace: str,
        name: str,
        identity: str,
        on_elected: Callable[[], None],
        seconds: int = 15,
        clock: Clock | None = None,
    ) -> None:
        self._api = api
        self._clock = clock or Clock()
        self._metadata = {"namespace": namespace, "name": name}
        self._identity = identity
        self._on_elected = on_elected
        self._seconds = seconds
        self._leading_until = 0.0
        self._seen = ("", 0.0)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="election", daemon=True)

    @property
    def leading(self) -> bool:
        return self._clock.monotonic() < self._leading_until

    def start(self) -> None:
        self._thread.start()

    def resign(self) -> None:
        """Let the next candidate in at once."""
        self._stopped.set()
        self._thread.join(timeout=2)
        self._leading_until = 0.0
        try:
            lease = self._read()
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._api.replace(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
        except ApiError as error:
            _log.warning("could not give up the lease: %s", error)

    def _run(self) -> None:
        while not self._stopped.is_set():
            try:
                self._campaign()
            except ApiError as error:
                if error.code != 409:
                    _log.warning("leader election: %s", error)
            self._clock.wait(self._stopped, self._seconds / (5 if self.leading else 15))

    def _campaign(self) -> None:
        began = self._clock.monotonic()
        lease = self._read()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._seconds,
            "renewTime": timestamps.stamp(self._clock.time(), micro=True),
        }
        if lease is None:
            self._api.create(
                {"apiVersion": LEASE.api_version, "kind": "Lease", "metadata": self._metadata, "spec": spec}
            )
        elif lease["spec"].get("holderIdentity") in (None, "", self._identity) or self._expired(lease):
            self._api.replace(lease | {"spec": spec})
        else:
            self._leading_until = 0.0
            return
        was_leading = self.leading
        self._leading_until = began + self._seconds * 2 / 3
        if not was_leading:
            _log.info("leading as %s", self._identity)
            self._on_elected()

    def _read(self) -> Object | None:
        return self._api.get(LEASE, self._metadata["name"], self._metadata["namespace"])

    def _expired(self, lease: Object) -> bool:
        if lease["metadata"]["resourceVersion"] != self._seen[0]:
            self._seen = (lease["metadata"]["resourceVersion"], self._clock.monotonic())
        return self._clock.monotonic() - self._seen[1] > int(lease["spec"].get("leaseDurationSeconds", self._seconds))

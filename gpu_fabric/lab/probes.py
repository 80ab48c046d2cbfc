"""A container's HTTP probes, with the periods, timeouts and thresholds that its manifest gives."""

import contextlib
import http.client

from gpu_fabric.clock import Clock
from gpu_fabric.kube.api import Object


class _Probe:
    """One probe. The defaults are the API server's."""

    def __init__(self, container: Object, kind: str, address: str, clock: Clock) -> None:
        ours = container.get("command", [""])[0] == "gpu-fabric"  # a simulated program serves no HTTP
        self._spec: Object = container.get(kind, {}) if ours else {}
        self._ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        self._address = address
        self._clock = clock
        self._due = 0.0
        self._failures = 0

    @property
    def declared(self) -> bool:
        return bool(self._spec)

    @property
    def failed(self) -> bool:
        return self._failures >= int(self._spec.get("failureThreshold", 3))

    def run(self, *, early: bool = False) -> bool:
        """Whether it ran and passed. It runs once a period; a run that is `early` counts only if it passes."""
        now = self._clock.monotonic()
        due = now >= self._due
        if not due and not early:
            return False
        passed = self._answers()
        if due:
            self._due = now + self._spec.get("periodSeconds", 10)
        self._failures = 0 if passed else self._failures + due
        return passed

    def _answers(self) -> bool:
        get = self._spec.get("httpGet")
        if get is None:
            return True
        port, timeout = self._ports.get(get["port"], get["port"]), self._spec.get("timeoutSeconds", 1)
        try:
            with contextlib.closing(http.client.HTTPConnection(self._address, port, timeout)) as connection:
                connection.request("GET", get["path"])
                return 200 <= connection.getresponse().status < 400
        except (OSError, http.client.HTTPException):
            return False


class Prober:
    """One run of a container, as a kubelet judges it. Only its start is noticed sooner, to keep the lab quick."""

    def __init__(self, container: Object, address: str, clock: Clock | None = None) -> None:
        self._startup, self._readiness, self._liveness = (
            _Probe(container, kind, address, clock or Clock())
            for kind in ("startupProbe", "readinessProbe", "livenessProbe")
        )
        self.started, self.ready = not self._startup.declared, False

    @property
    def alive(self) -> bool:
        return not self._startup.failed and not self._liveness.failed

    def probe(self) -> None:
        """Runs the probes that are due."""
        self.started = self.started or self._startup.run(early=True)
        if self.started:
            self.ready = self._readiness.run() or (self.ready and not self._readiness.failed)
            self._liveness.run()

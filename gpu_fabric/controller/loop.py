"""The controller's process: watches in, writes out."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from gpu_fabric.clock import Clock
from gpu_fabric.controller import demand
from gpu_fabric.controller.metrics import ControllerMetrics
from gpu_fabric.controller.planning.deadlines import Deadlines
from gpu_fabric.controller.planning.reconciler import Reconciler, Reconciliation
from gpu_fabric.controller.sources import snapshot_of, snapshot_sources
from gpu_fabric.controller.writes import Write
from gpu_fabric.kube import kinds
from gpu_fabric.kube.api import Api, ApiError
from gpu_fabric.kube.election import Election
from gpu_fabric.spec import names

_log = logging.getLogger(__name__)

_WRITERS = 8
_HEARTBEAT_SECONDS = 60.0
_UNSETTLED_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_PROGRESS_SECONDS = 1.0
_OUTAGE_SECONDS = 60.0
_SHORTEST_PAUSE_SECONDS = 0.02
_TRANSIENT_CODES = (0, 404, 409, 429)  # the next pass sees the object as it really is


class Controller:
    def __init__(
        self,
        api: Api,
        namespace: str,
        identity: str,
        *,
        pod_deadline_seconds: float,
        manage_kubevirt: bool,
        clock: Clock | None = None,
    ) -> None:
        self._api = api
        self._clock = clock or Clock()
        self._wake = threading.Event()
        self._stopping = False
        self._reconciler = Reconciler(Deadlines(pod_deadline_seconds))
        self._election = Election(api, namespace, names.CONTROLLER, identity, self._wake.set, clock=self._clock)
        self._refused: dict[tuple[str, str], str] = {}
        self._failing_since: dict[tuple[str, str], float] = {}
        self._progress_written = 0.0
        self._latest = Reconciliation()
        self._demand = [each.informer(api, lambda: None, self._clock) for each in demand.demand_sources(namespace)]
        self.metrics = ControllerMetrics(lambda: self._latest if self._election.leading else None, self._pending)
        self._informers = {
            field: source.informer(api, self._wake.set, self._clock)
            for field, source in snapshot_sources(namespace, brief=True).items()
            if manage_kubevirt or source.kind != kinds.KUBEVIRT
        }
        self._informer_by_kind = {informer.kind: informer for informer in self._informers.values()}

    @property
    def ready(self) -> bool:
        missing = self._missing_kinds()
        return all(informer.current or informer.kind.name in missing for informer in self._informers.values())

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def run(self, heartbeat: Callable[[], None]) -> None:
        for informer in (*self._informers.values(), *self._demand):
            informer.start()
        self._election.start()
        pause: float | None = None
        with ThreadPoolExecutor(_WRITERS, "write") as writers:
            while not self._stopping:
                heartbeat()
                if not self._clock.wait(self._wake, _HEARTBEAT_SECONDS if pause is None else pause) and pause is None:
                    continue
                self._wake.clear()
                acts = self.ready and self._election.leading and not self._stopping
                pause = self._try_pass(writers) if acts else None
        for informer in (*self._informers.values(), *self._demand):
            informer.stop()
        self._election.resign()

    def _pending(self, result: Reconciliation) -> Iterable[demand.Request]:
        pods, claims = (each.objects() for each in self._demand)
        return demand.requests(
            pods.values(), claims, (each.resolved for each in result.pools.values() if each.resolved)
        )

    def _missing_kinds(self) -> tuple[str, ...]:
        ours = (each for each in self._informers.values() if each.kind.api_version == names.API_VERSION)
        return tuple(each.kind.name for each in ours if each.absent)

    def _try_pass(self, writers: ThreadPoolExecutor) -> float | None:
        try:
            return self._pass(writers)
        except ApiError as error:
            _log.warning("pass put off: %s", error)
        except Exception:  # a restart would meet the same objects, and forget the deadlines
            _log.exception("pass failed")
        return _RETRY_SECONDS

    def _pass(self, writers: ThreadPoolExecutor) -> float | None:
        """Reconcile once. Returns how soon to look again even if no event comes."""
        began = self._clock.monotonic()
        missing = self._missing_kinds()
        views = {field: informer.objects() for field, informer in self._informers.items()}
        snapshot = replace(snapshot_of(self._api, self._clock.time(), views), monotonic=began, missing_kinds=missing)
        result = self._reconciler.reconcile(snapshot, self._refused)
        planning = self._clock.monotonic() - began
        self.metrics.passes.observe(planning)
        self._log_new(result.faults)
        self._latest, self._refused = result, {}
        answered = [
            answer
            for round_ in (result.shared, result.nodes, self._due_reports(result))
            for answer in writers.map(self._write_in_order, filter(None, round_))
        ]
        # Events pile up meanwhile and share the next pass, so planning takes at most a third of the time.
        self._clock.sleep(max(_SHORTEST_PAUSE_SECONDS, 2 * planning))
        if not all(answered):
            return _RETRY_SECONDS
        if answered:
            return 0
        return _PROGRESS_SECONDS if result.progress_reports else None if result.at_rest else _UNSETTLED_SECONDS

    def _log_new(self, faults: Mapping[str, Exception]) -> None:
        for subject in faults.keys() - self._latest.faults.keys():
            _log.error("could not reconcile %s", subject, exc_info=faults[subject])

    def _due_reports(self, result: Reconciliation) -> list[list[Write]]:
        """The status writes to send now. Mere progress is written once a second at most."""
        if self._clock.monotonic() - self._progress_written < _PROGRESS_SECONDS:
            return result.reports
        if result.reports or result.progress_reports:
            self._progress_written = self._clock.monotonic()
        return [*result.reports, *result.progress_reports]

    def _write_in_order(self, writes: list[Write]) -> bool:
        for write in writes:
            if self._stopping or not self._election.leading:
                return False
            try:
                self._write(write)
            except ApiError as error:
                transient = error.code in _TRANSIENT_CODES
                _log.log(logging.DEBUG if transient else logging.ERROR, "%s %s %s: %s", *_subject(write), error)
                if not transient and self._is_lasting(write, error):
                    self._refused[write.kind.name, write.name] = str(error)
                self.metrics.writes.labels(write.kind.name, "failed").inc()
                return False
            self._failing_since.pop((write.kind.name, write.name), None)
            self.metrics.writes.labels(write.kind.name, "ok").inc()
            if write.kind != kinds.EVENT and write.verb != "status":
                _log.info("%s %s %s", *_subject(write))
        return True

    def _is_lasting(self, write: Write, error: ApiError) -> bool:
        """Whether to report a refusal. A short outage must not fail an update, but a dead webhook must be named."""
        now = self._clock.monotonic()
        since = self._failing_since.setdefault((write.kind.name, write.name), now)
        return (error.code < 500 and error.code != 401) or now - since > _OUTAGE_SECONDS

    def _write(self, write: Write) -> None:
        informer = self._informer_by_kind.get(write.kind)
        if write.verb == "delete":
            self._api.delete(write.kind, write.name, write.namespace, **write.body)
            if informer:
                informer.await_change(write.name, write.uid)
            return
        if write.verb == "create":
            answer = self._api.create(write.body)
        elif write.verb == "patch":
            answer = self._api.patch(write.kind, write.name, write.body, write.namespace)
        else:
            answer = self._api.replace(write.body, "status" if write.verb == "status" else "")
        if informer:
            informer.remember(answer)


def _subject(write: Write) -> tuple[str, str, str]:
    return write.verb, write.kind.name, write.name

"""Runs steps forwards and backwards. It alone keeps their deadlines, their back-off and their slow work."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gpu_fabric.agent.step import NodeFacts, Step, StepResult
from gpu_fabric.api.reasons import Reason
from gpu_fabric.clock import Clock
from gpu_fabric.host import HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.node_plan import NodePlan

_PROMPT_SECONDS = 10  # how long a pass waits for slow work


class _Call(NamedTuple):
    step: Step
    method: Literal["apply", "undo"]
    plan: NodePlan


class _Standing(NamedTuple):
    """A result that stands while its step backs off."""

    call: _Call
    result: StepResult
    delay: float
    until: float
    depends_on: object


class _Job:
    """A call on a thread of its own."""

    def __init__(self, call: _Call, facts: NodeFacts) -> None:
        self.call, self.future, self.ended = call, Future[StepResult](), threading.Event()
        # A daemon, so that the agent can stop at once.
        threading.Thread(target=self._run, args=[facts], name="slow step", daemon=True).start()

    def _run(self, facts: NodeFacts) -> None:
        try:
            self.future.set_result(_make(self.call, facts))
        except BaseException as error:
            self.future.set_exception(error)
        self.ended.set()


@dataclass
class Pass:
    """One run over a node: its latest facts, each reported condition in order, and who uses the GPUs."""

    plan: NodePlan
    read: Callable[[], NodeFacts]
    facts: NodeFacts
    outcomes: dict[str, Outcome]
    workloads: list[str]


class Runner:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._waiting_since: dict[str, float] = {}
        self._waited_before: dict[str, float] = {}
        self._standing: dict[Step, _Standing] = {}
        self._job: _Job | None = None
        self._unclaimed: list[_Job] = []
        self._last_slow: StepResult | None = None

    def begin(self, plan: NodePlan, read: Callable[[], NodeFacts]) -> Pass:
        """`read` takes a fresh look at the host."""
        # A wait that the last pass did not repeat is over.
        self._waited_before, self._waiting_since = self._waiting_since, {}
        if self._job is None:  # that pass ran to its end, so what it left unclaimed is stale
            self._unclaimed = []
        return Pass(plan, read, read(), {}, [])

    def apply(self, run: Pass, steps: Sequence[Step], *, report: bool = True) -> bool:
        """Apply `steps` in order until one stops the pass, and pause the rest. Whether none did."""
        for index, step in enumerate(steps):
            result = self._run(run, _Call(step, "apply", run.plan), step.condition if report else None)
            if not result.outcome.done and not result.goes_on:
                self.pause(run, steps[index + 1 :])
                return False
        return True

    def undo(self, run: Pass, steps: Sequence[Step]) -> None:
        """Undo `steps` from the last to the first, for as long as each is done."""
        for step in reversed(steps):
            if (
                step.undo_condition
                and not self._run(run, _Call(step, "undo", run.plan), step.undo_condition).outcome.done
            ):
                return

    def pause(self, run: Pass, steps: Sequence[Step]) -> None:
        for step in steps:
            step.pause(run.plan, run.facts)

    def _run(self, run: Pass, call: _Call, condition: str | None) -> StepResult:
        before = run.facts.ruled_out
        result = self._with_back_off(call, run)
        ruled_out = {**result.ruled_out, **before}
        if ruled_out != run.facts.ruled_out:
            run.facts = replace(run.facts, ruled_out=ruled_out)
        if result.leaving:
            run.facts = replace(run.facts, leaving=result.leaving)
        run.workloads += result.workloads
        if condition:
            run.outcomes[condition] = self._by_deadline(result)
        return result

    def _by_deadline(self, result: StepResult) -> Outcome:
        outcome, deadline, now = result.outcome, result.deadline, self._clock.monotonic()
        if deadline is None or outcome.state != "working":
            return outcome
        since = self._waiting_since[deadline.name] = self._waited_before.get(deadline.name, now)
        if now - since < deadline.seconds:
            return outcome
        message = f"{outcome.message} {deadline.advice}"
        return replace(outcome, state="failed", reason=deadline.reason or outcome.reason, message=message)

    def _with_back_off(self, call: _Call, run: Pass) -> StepResult:
        standing = self._standing.get(call.step)
        if standing and standing.call != call:
            standing = None
        unchanged = standing and standing.depends_on == call.step.depends_on(run.facts)
        if standing and unchanged and self._clock.monotonic() < standing.until:
            return standing.result
        busy = call.step.while_busy(call.plan)
        result = _make(call, run.facts) if busy is None else self._slowly(call, run.facts, busy)
        if result.moved:
            run.facts = replace(run.read(), ruled_out=run.facts.ruled_out)
        self._standing.pop(call.step, None)
        if result.back_off:
            delay = min(standing.delay * 2, result.back_off.longest) if standing else result.back_off.first
            until = self._clock.monotonic() + delay
            self._standing[call.step] = _Standing(call, result, delay, until, call.step.depends_on(run.facts))
        return result

    def _slowly(self, call: _Call, facts: NodeFacts, busy: StepResult) -> StepResult:
        """The result of a call in the background. While it tries again, what it last waited for is still the cause."""
        result = self._in_background(call, facts)
        if result is None:
            last = self._last_slow
            return StepResult(last.outcome, deadline=last.deadline) if last and _same_wait(last, busy) else busy
        self._last_slow = result
        return result

    def _in_background(self, call: _Call, facts: NodeFacts) -> StepResult | None:
        """The call's result, or None while it or an earlier one still runs. Only one runs at a time."""
        while True:
            # A result holds only until the node is taken the other way, or to another plan.
            self._unclaimed = [j for j in self._unclaimed if (j.call.method, j.call.plan) == (call.method, call.plan)]
            if job := next((job for job in self._unclaimed if job.call == call), None):
                self._unclaimed.remove(job)
                return job.future.result()
            job = self._job = self._job or _Job(call, facts)
            if not self._clock.wait(job.ended, _PROMPT_SECONDS):
                return None
            self._job = None
            job.future.result()  # a crash is raised at once, whichever step it was
            self._unclaimed.append(job)


def _make(call: _Call, facts: NodeFacts) -> StepResult:
    try:
        return (call.step.apply if call.method == "apply" else call.step.undo)(call.plan, facts)
    except HostError as error:
        return StepResult(Reason.HOST_UNUSABLE.outcome(str(error)))


def _same_wait(one: StepResult, other: StepResult) -> bool:
    return bool(one.deadline and other.deadline and one.deadline.reason == other.deadline.reason)

"""The runner, with steps that do as they are told."""

import threading

import pytest

from gpu_fabric import pci
from gpu_fabric.agent.runner import Runner
from gpu_fabric.agent.step import BackOff, Deadline, NodeFacts, Step, StepResult
from gpu_fabric.host import Host, HostError
from gpu_fabric.outcome import Outcome
from gpu_fabric.plan.resolve import resolve
from tests.agent.rig import eventually, pool
from tests.clock import SkippingClock

PLAN, OTHER_PLAN = resolve(pool()), resolve(pool(None))
DONE = StepResult(Outcome("done", "Fine"))
FAILED = Outcome("failed", "Broken")
BUSY = StepResult(Outcome("working", "Busy"), deadline=Deadline("slow", 100, "Too slow."))


class Scripted(Step):
    def __init__(self, name, log, answer=lambda: DONE, *, slow=False):
        self.condition, self.undo_condition = name, f"Un{name}"
        self._log, self.answer, self._slow = log, answer, slow

    def apply(self, plan, node):
        self.ruled_out = node.ruled_out
        self._log.append(self.condition)
        return self.answer()

    def undo(self, plan, node):
        self._log.append(self.undo_condition)
        return self.answer()

    def pause(self, plan, node):
        self._log.append(f"pause {self.condition}")

    def while_busy(self, plan):
        return BUSY if self._slow else None


class Bench:
    def __init__(self, root):
        self.clock, self.log = SkippingClock(), []
        empty = pci.Inventory([])
        self.runner, self.facts = Runner(self.clock), NodeFacts(Host(root), empty, pci.select(empty, pci.Selection()))

    def begin(self, plan=PLAN):
        return self.runner.begin(plan, lambda: self.facts)

    def step(self, name, *answer, **options):
        return Scripted(name, self.log, *answer, **options)

    def apply(self, *steps, plan=PLAN):
        run = self.begin(plan)
        self.runner.apply(run, steps)
        return {condition: (outcome.state, outcome.reason) for condition, outcome in run.outcomes.items()}

    def slowly(self, then):
        """An answer that takes longer than a pass waits, and ends when the event is set."""
        may_end = threading.Event()

        def answer():
            while not may_end.wait(0.01):
                self.clock.skip(5)
            may_end.clear()
            return then()

        return answer, may_end


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def test_a_step_that_is_not_done_stops_the_pass_and_pauses_the_rest(bench):
    bench.apply(bench.step("A"), bench.step("B", lambda: StepResult(FAILED)), bench.step("C"))
    assert bench.log == ["A", "B", "pause C"]


def test_a_step_that_rules_out_gpus_lets_the_rest_go_on(bench):
    first = bench.step("A", lambda: StepResult(FAILED, {"one": "why"}, goes_on=True))
    second = bench.step("B", lambda: StepResult(FAILED, {"one": "later", "two": "because"}, goes_on=True, moved=True))
    last = bench.step("C")
    assert bench.apply(first, second, last)["C"] == ("done", "Fine")
    assert last.ruled_out == {"one": "why", "two": "because"}
    bench.apply(last)
    assert last.ruled_out == {}


def test_steps_are_undone_backwards_until_one_is_not_done(bench):
    steps = [bench.step("A"), bench.step("B", lambda: StepResult(FAILED)), bench.step("C"), bench.step("D")]
    steps[2].undo_condition = None
    bench.runner.undo(bench.begin(), steps)
    assert bench.log == ["UnD", "UnB"]


def test_a_wait_fails_at_its_deadline_and_the_next_has_its_own_time(bench):
    waiting = StepResult(Outcome("working", "Waiting"), deadline=Deadline("it", 60, "Look.", "Timeout"))
    step = bench.step("A", lambda: waiting)
    for seconds, expected in ((0, "Waiting"), (50, "Waiting"), (11, "Timeout"), (0, "Timeout")):
        bench.clock.skip(seconds)
        assert bench.apply(step)["A"][1] == expected
    bench.apply(bench.step("A"))
    assert bench.apply(step) == {"A": ("working", "Waiting")}


def test_back_off_doubles_up_to_its_limit_and_a_new_plan_is_tried_at_once(bench):
    step = bench.step("A", lambda: StepResult(FAILED, back_off=BackOff(100, 300)))
    tried = []
    for now in range(0, 1000, 50):
        before = len(bench.log)
        assert bench.apply(step) == {"A": ("failed", "Broken")}
        tried += [now] * (len(bench.log) - before)
        bench.clock.skip(50)
    assert tried == [0, 100, 300, 600, 900]
    bench.apply(step, plan=OTHER_PLAN)
    assert len(bench.log) == 6


def test_a_slow_steps_result_is_kept_while_an_earlier_step_has_its_turn(bench):
    answer, may_end = bench.slowly(lambda: DONE)
    steps = bench.step("A", slow=True), bench.step("B", answer, slow=True)
    assert bench.apply(*steps) == {"A": ("done", "Fine"), "B": ("working", "Busy")}
    assert bench.apply(*steps) == {"A": ("working", "Busy")}
    may_end.set()
    eventually(lambda: not may_end.is_set())
    assert bench.apply(*steps) == {"A": ("done", "Fine"), "B": ("done", "Fine")}
    assert bench.log.count("B") == 1


def test_slow_work_has_a_deadline_and_its_crash_is_never_dropped(bench):
    answer, may_end = bench.slowly(lambda: 1 / 0)
    step = bench.step("A", answer, slow=True)
    assert bench.apply(step) == {"A": ("working", "Busy")}
    bench.clock.skip(100)
    assert bench.apply(step) == {"A": ("failed", "Busy")}
    may_end.set()
    eventually(lambda: not may_end.is_set())
    with pytest.raises(ZeroDivisionError):
        bench.apply(step, plan=OTHER_PLAN)


def test_an_unusable_host_fails_the_step_that_met_it(bench):
    def refuse():
        raise HostError("no /proc")

    assert bench.apply(bench.step("A", refuse, slow=True)) == {"A": ("failed", "HostUnusable")}


@pytest.mark.parametrize(("first", "second"), [("apply", "undo"), ("undo", "apply")])
def test_a_slow_result_is_void_once_its_step_has_run_the_other_way(bench, first, second):
    def run(method):
        this = bench.begin()
        getattr(bench.runner, method)(this, [step])
        return [outcome.reason for outcome in this.outcomes.values()]

    answer, may_end = bench.slowly(lambda: DONE)
    step = bench.step("A", answer, slow=True)
    assert run(first) == ["Busy"]
    may_end.set()
    eventually(lambda: not may_end.is_set())
    assert run(second) == ["Busy"]
    assert run(first) == ["Busy"]
    may_end.set()

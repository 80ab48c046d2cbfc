"""When readings amount to a fault, on a timeline with no host."""

import pytest

from gpu_fabric.agent.gpus import symptoms
from gpu_fabric.pci.gpu_record import Symptoms
from gpu_fabric.pci.health import Health, Link

GPU, PORT = "0000:1b:00.0", "0000:1a:00.0"
SOUND = Health(GPU, present=True, reachable=True, asleep=False, fatal_errors={GPU: 0, PORT: 0}, link=Link(16, 16))
SILENT = SOUND._replace(reachable=False, link=None)
GONE = SILENT._replace(present=False, reachable=None, fatal_errors={})
NARROW = SOUND._replace(link=Link(4, 16))
IDLE = "idle"


def errors(own=0, port=0):
    return SOUND._replace(fatal_errors={GPU: own, PORT: port})


def changes(*spells):
    """Each spell is seconds, a reading and perhaps IDLE. Returns when the fault changed, with readings 5 s apart."""
    seen, now, found = Symptoms(), 0, []
    for seconds, reading, *idle in spells:
        for _ in range(seconds // 5):
            before, seen = seen, symptoms.after_reading(seen, GPU, reading, now, in_use=not idle)
            found += [(now, seen.reason)] * (seen.reason != before.reason)
            now += 5
    return found


@pytest.mark.parametrize(
    "spells",
    [
        pytest.param([(10, SOUND), (60, SILENT), (5, SOUND), (60, SILENT), (10, SOUND)], id="two slow resets"),
        pytest.param([(900, errors(3, 1))], id="errors from before"),
        pytest.param([(10, errors(3)), (900, errors(0))], id="counters that start again"),
        pytest.param([(900, SOUND._replace(link=Link(8, 8)))], id="an x8 slot"),
        pytest.param([(900, SOUND._replace(link=Link(8, 16)))], id="a slot that is wired x8"),
        pytest.param([(10, SOUND), (900, NARROW, IDLE), (10, SOUND)], id="an idle link"),
        pytest.param([(10, SOUND), (55, NARROW), (900, SOUND)], id="a link that retrains"),
        pytest.param([(900, SOUND._replace(reachable=None, asleep=True, link=None), IDLE)], id="asleep"),
    ],
)
def test_what_is_no_fault(spells):
    assert changes(*spells) == []


@pytest.mark.parametrize(
    ("spells", "expected"),
    [
        ([(100, SILENT), (100, SOUND)], [(70, "GpuUnreachable"), (170, None)]),
        ([(100, GONE), (100, SOUND)], [(10, "GpuMissing"), (170, None)]),
        ([(400, errors(own=1))], [(10, "FatalPcieError"), (310, None)]),
        ([(200, errors(port=1)), (400, errors(port=2))], [(10, "FatalPcieError"), (510, None)]),
        ([(100, NARROW), (500, NARROW, IDLE), (100, SOUND, IDLE)], [(70, "LinkNarrowed"), (670, None)]),
        ([(10, GONE), (100, SILENT)], [(10, "GpuMissing"), (80, "GpuUnreachable")]),
    ],
)
def test_a_fault_begins_and_ends(spells, expected):
    assert changes((10, SOUND), *spells) == expected


def test_a_gpu_that_answers_now_and_then_stays_faulty():
    assert changes((100, SILENT), *[(55, SOUND), (5, SILENT)] * 30) == [(60, "GpuUnreachable")]


def test_each_relapse_doubles_the_wait_up_to_a_limit_and_a_sound_hour_is_forgiven():
    relapses = [(5, GONE), (1000, SOUND)] * 6
    times = [time for time, _ in changes(*relapses, (3600, SOUND), (5, GONE), (100, SOUND))]
    waits = [back - gone - 5 for gone, back in zip(times[::2], times[1::2], strict=True)]
    assert waits == [60, 120, 240, 480, 960, 960, 60]

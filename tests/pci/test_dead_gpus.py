"""The binder beside a GPU that does not answer, or has left the bus."""

import pytest

from gpu_fabric.pci import Selection
from tests.clock import SkippingClock
from tests.pci.contract import only, reasons, succeeds
from tests.pci.rigs import DRIVERS, Killed, intercept
from tests.pci.test_binder import CARD

DEAD, SOUND = CARD[0], "0000:3f:00.0"


@pytest.fixture
def desk(machine):
    host, binder = machine("workstation")
    host.clock = SkippingClock()
    return host, binder


def writes_to_the_dead(host):
    return [write for write in host.writes() if DEAD[:-1] in write.path + write.text]


@pytest.mark.parametrize("verb", ["bind", "converge", "unbind"])
def test_a_dead_card_is_refused_untouched_while_the_other_moves(desk, verb):
    host, binder = desk
    host.make_unreachable(DEAD)
    report = getattr(binder, verb)(Selection())
    assert reasons(report.refusals) == [(DEAD, "GpuUnreachable")]
    assert (report.moves[0].address, writes_to_the_dead(host)) == (SOUND, [])


@pytest.mark.parametrize(
    ("fault", "reason"), [("make_unreachable", "GpuUnreachable"), ("remove_from_bus", "GpuMissing")]
)
@pytest.mark.parametrize(
    ("verb", "selection"), [("restore", Selection()), ("restore", only(DEAD, SOUND)), ("release", Selection())]
)
def test_the_other_card_goes_back_with_one_warning(desk, fault, reason, verb, selection):
    host, binder = desk
    succeeds(binder.bind(Selection()))
    getattr(host, fault)(DEAD)
    before = writes_to_the_dead(host)
    report = succeeds(getattr(binder, verb)(selection))
    assert reasons(report.warnings) == [(DEAD, reason)]
    assert DEAD in report.warnings[0].message
    assert (host.drivers()[SOUND], writes_to_the_dead(host)) == ("nvidia", before)


def test_a_restore_with_no_gpu_left_succeeds_but_a_wrong_address_does_not(machine):
    host, binder = machine("gh200")
    succeeds(binder.bind(Selection()))
    host.remove_from_bus("0009:01:00.0")
    assert reasons(succeeds(binder.restore(Selection())).warnings) == [("0009:01:00.0", "GpuMissing")]
    assert reasons(binder.restore(only("77:00.0")).refusals) == [("0000:77:00.0", "NoSuchDevice")]


def test_a_dead_gpu_does_not_keep_the_other_of_its_group(machine):
    host, binder = machine("hgx-h100-shared-groups")
    host.clock = SkippingClock()
    pair = only("11:00.0", "12:00.0")
    succeeds(binder.bind(pair))
    host.make_unreachable(pair.addresses[0])
    succeeds(binder.release(pair))
    assert [host.drivers()[address] for address in pair.addresses] == ["vfio-pci", "nvidia"]


def test_a_move_that_was_cut_short_waits_until_the_card_answers(desk):
    def die_after_unbinding(path, text, write):
        write()
        if path == f"{DRIVERS}/nvidia/unbind":
            raise Killed

    host, binder = desk
    before = host.drivers()
    with pytest.raises(Killed):
        type(binder)(intercept(host, die_after_unbinding), host.path("var/lib/gpu-fabric")).bind(only(DEAD))
    host.make_unreachable(DEAD)
    writes = host.writes()
    assert reasons(succeeds(binder.release(Selection())).warnings) == [(DEAD, "GpuUnreachable")]
    assert host.writes() == writes
    host.mend(DEAD)
    succeeds(binder.release(Selection()))
    assert host.drivers() == before

"""The choice of partitions, checked over every state of a board."""

import itertools

import pytest

from gpu_fabric.pci import Kind
from gpu_fabric.publish.claims import packing
from gpu_fabric.publish.claims.devices import Device
from gpu_fabric.publish.claims.record import Grant, Owner
from gpu_fabric.publish.device_plugin.offer import Offer, Pause, ResourceNames, Usage
from gpu_fabric.publish.errors import RefusedError

H100_MODULES = [range(1, 9), range(1, 5), range(5, 9), (1, 3), (2, 4), (5, 7), (6, 8), *((n,) for n in range(1, 9))]
SIZES = (1, 2, 4, 8)
GPUS = "12345678"
TABLE = {number: frozenset(map(str, modules)) for number, modules in enumerate(H100_MODULES)}
OFFER = Offer(
    ResourceNames(partitions={size: f"x{size}" for size in SIZES}, counter="slots"),
    {gpu: Device(gpu, Kind.GPU, frozenset(gpu), (), ()) for gpu in GPUS},
    TABLE,
)


def singles(gpus):
    return Usage([Grant(Owner("x1", gpu), (gpu,)) for gpu in gpus])


def available(usage, size):
    return [gpu for gpu, ok in OFFER.health(f"x{size}", usage).items() if ok and gpu not in usage.taken]


def grant(usage, size):
    chosen = OFFER.choose(f"x{size}", available(usage, size), (), size, usage)
    OFFER.check(f"x{size}", chosen, usage)
    return Usage([*usage.grants, Grant(Owner(f"x{size}", chosen[0]), tuple(chosen))])


def every_state():
    return [singles(taken) for count in range(9) for taken in itertools.combinations(GPUS, count)]


def test_every_burst_that_the_scheduler_can_send_fits_in_any_order():
    seen = set()

    def send(usage, slots, limits):
        if (key := (usage.taken, slots, tuple(limits.values()))) in seen:
            return
        seen.add(key)
        assert OFFER.slots(usage) - len(usage.taken) >= min(slots, sum(limits.values()))
        for size in SIZES:
            if size <= min(slots, limits[size]):
                send(grant(usage, size), slots - size, limits | {size: limits[size] - size})

    for state in every_state():
        send(state, OFFER.slots(state) - len(state.taken), {size: len(available(state, size)) for size in SIZES})
    assert len(seen) > 256


def test_the_counter_holds_back_a_slot_only_where_a_4_and_a_2_would_not_both_fit():
    lowered = {"".join(sorted(state.taken)): OFFER.slots(state) for state in every_state() if OFFER.slots(state) != 8}
    assert lowered == dict.fromkeys(["12", "14", "23", "34", "56", "58", "67", "78"], 7)
    with pytest.raises(RefusedError, match="another pod has just taken"):
        grant(grant(singles("78"), 2), 4)


def test_the_counter_never_falls_below_what_pods_hold():
    paused = Offer(OFFER.names, pause=Pause("it is being drained"))
    assert all(paused.slots(state) == len(state.taken) for state in every_state())


@pytest.mark.parametrize(
    ("taken", "size", "expected"), [("1", 1, "3"), ("5", 2, "68"), ("136", 1, "8"), ("2", 4, "5678")]
)
def test_a_request_spares_the_large_partitions(taken, size, expected):
    assert grant(singles(taken), size).grants[-1].addresses == tuple(expected)


def test_every_layout_that_adds_up_to_a_board_fits():
    layouts = [c for n in range(1, 9) for c in itertools.combinations_with_replacement(SIZES, n) if sum(c) <= 8]
    for layout in layouts:
        chosen = packing.fixed_layout(layout, TABLE)
        assert sorted(map(len, chosen.values())) == list(layout)
        assert len(frozenset().union(*chosen.values())) == sum(layout)


def test_a_full_layout_stays_the_same_whatever_part_of_it_is_held():
    chosen = packing.fixed_layout([4, 2, 1, 1], TABLE)
    for count in range(5):
        for held in itertools.combinations(chosen, count):
            assert packing.fixed_layout([4, 2, 1, 1], TABLE, held) == chosen


def test_a_set_that_is_no_partition_is_refused_though_the_kubelet_chose_it():
    with pytest.raises(RefusedError, match="chose 1, 2, which is no NVLink partition"):
        OFFER.check("x2", ["1", "2"], Usage())


def test_gpus_taken_at_another_size_are_refused_though_the_kubelet_chose_them():
    with pytest.raises(RefusedError, match="in use by another pod"):
        OFFER.check("x2", ["1", "3"], singles("3"))

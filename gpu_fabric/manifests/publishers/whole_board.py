"""With `wholeBoard`: the checks that refuse part of a board. They hold in either mode, which may be declared apart."""

import json

from gpu_fabric import hardware
from gpu_fabric.spec import own_dra, resources
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.publishing import BOARD_GPUS

Check = tuple[str, str]


def of_resources(pool: PoolKeys, count: str) -> Check:
    """For a pod or VM. `count` is CEL for how many it asks of the resource `{name}`."""
    every = resources.reserved(pool)
    smaller = [name for size, name in every.partitions.items() if size < BOARD_GPUS]
    gpus, switches, *parts = (count.format(name=name) for name in (every.gpus, every.nvswitches, *smaller))
    whole = f"({gpus} + {switches} == 0 || ({gpus} == {BOARD_GPUS} && {switches} in {_switches(pool)}))"
    ways = f"{every.gpus}: {BOARD_GPUS} with {every.nvswitches}: {_either(pool)}"
    shared = f"{every.partitions[BOARD_GPUS]}: {BOARD_GPUS}"
    return f"{whole} && {' + '.join(parts)} == 0", _refusal(pool, ways, shared)


def of_claim(pool: PoolKeys, devices: str) -> tuple[str, Check]:
    """For a claim whose `devices` are given as CEL: whether it asks for the pool at all, and the check."""
    gpu_class, switch_class = (own_dra.class_of(pool, each) for each in ("gpu", "nvswitch"))
    requests, ours = f"{devices}.?requests.orValue([])", json.dumps([gpu_class, switch_class])
    as_alternative = f"r.?firstAvailable.orValue([]).exists(s, s.deviceClassName in {ours})"

    def count(device_class: str) -> str:
        own = f"{requests}.filter(r, r.?exactly.?deviceClassName.orValue('') == '{device_class}')"
        return f"{own}.map(r, int(r.exactly.?count.orValue(-1000))).sum()"

    partition = f"{devices}.?constraints.orValue([]).exists(c, c.?matchAttribute.orValue('').endsWith('/partition8'))"
    asks = f"{requests}.exists(r, r.?exactly.?deviceClassName.orValue('') in {ours} || {as_alternative})"
    whole = (
        f"!{requests}.exists(r, {as_alternative}) && {count(gpu_class)} == {BOARD_GPUS} && "
        f"({count(switch_class)} in {_switches(pool)} || ({count(switch_class)} == 0 && {partition}))"
    )
    ways = f"{BOARD_GPUS} of {gpu_class} with {_either(pool)} of {switch_class}"
    return asks, (whole, _refusal(pool, ways, f"a partition of {BOARD_GPUS}"))


def _switches(pool: PoolKeys) -> list[int]:
    return list(hardware.switch_counts(pool.devices.ids))


def _either(pool: PoolKeys) -> str:
    return " or ".join(map(str, _switches(pool)))


def _refusal(pool: PoolKeys, in_passthrough: str, in_shared_mode: str) -> str:
    return (
        f"pool {pool.name} has wholeBoard set, and gives no part of a board. Ask for {in_passthrough}, "
        f"or in shared-nvswitch mode for {in_shared_mode}"
    )

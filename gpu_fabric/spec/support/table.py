"""The rows together, and what they say of a pool."""

import re
from collections.abc import Iterator, Mapping

from gpu_fabric import hardware
from gpu_fabric.problems import Problem
from gpu_fabric.spec import roles
from gpu_fabric.spec.pool_keys import PoolKeys
from gpu_fabric.spec.support import boards, drivers, publishers, systems
from gpu_fabric.spec.support.row import Row, Verdict
from gpu_fabric.spec.support.setup import Setup, setup_of

# Every pool has a row in each.
SECTIONS = {
    "Workloads and publishers": publishers.ROWS,
    "Systems": systems.ROWS,
    "Drivers": drivers.ROWS,
    "Boards": boards.ROWS,
}


def rows_of(setup: Setup) -> list[Row]:
    return [row for rows in SECTIONS.values() for row in rows if row.when.matches(setup)]


def problems(pool: PoolKeys) -> Iterator[Problem]:
    return _previewed(pool, "cannot")


def warnings(pool: PoolKeys) -> Iterator[Problem]:
    return _previewed(pool, "needs")


def problem_of(row: Row, setup: Setup) -> Problem:
    """The row's message for one set-up."""
    path, given = tuple(row.key.split(".")), _given(row.key, setup)
    return Problem(path, row.text.format_map(_words(setup)), given, row.accepted_as or row.name)


def once_accepted(message: str) -> Row | None:
    """The row that gave this refusal, if an earlier release let such a pool be stored."""
    rows = (row for rows in SECTIONS.values() for row in rows if row.once_accepted)
    return next((row for row in rows if all(part in message for part in re.split(r"\{\w+\}", row.text))), None)


def _previewed(pool: PoolKeys, verdict: Verdict) -> Iterator[Problem]:
    setup = setup_of(pool)
    for row in rows_of(setup):
        if row.verdict == verdict and row.previewed and row.met_by not in setup.traits:
            yield problem_of(row, setup)


def _words(setup: Setup) -> Mapping[str, object]:
    policy = setup.pool.fabric_manager
    return {
        "config": ", ".join(key for key in (policy.config if policy else ()) if key != "FABRIC_MODE"),
        "listed": setup.listed_driver,
        "oldest": setup.oldest_driver,
        "unknown": ", ".join(hardware.unknown_ids(setup.ids)),
        "unswitched": ", ".join(pci_id for pci_id, gpu in setup.gpus.items() if gpu.nvswitch is False),
    }


def _given(key: str, setup: Setup) -> object:
    """The value at a key, or the one that follows where it is unset."""
    pool = setup.pool
    match key:
        case "fabricManager" | "devicePlugin" | "devices":
            return None
        case "fabricManager.mode":
            return roles.fabric_mode(pool)
        case "fabricManager.driver.source":
            return roles.driver_source(pool)
        case "dra.version" if pool.dra:
            return pool.dra.driver_version
        case "nodeImage.variant" if setup.image:
            return setup.image.variant or "standard"
    value: object = pool.to_data() | {"nodeImage": setup.image and setup.image.to_data()}
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value

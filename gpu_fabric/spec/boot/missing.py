"""Settings that some nodes of a pool need.

Changed user data replaces nodes. So we add one only where the pool is broken without it and the user's own data lacks
it, and elsewhere name the key that adds it.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from gpu_fabric.problems import Problem
from gpu_fabric.spec import needs as needed
from gpu_fabric.spec import roles
from gpu_fabric.spec.boot import facts
from gpu_fabric.spec.boot.facts import Fact
from gpu_fabric.spec.needs import NOVA_ARGUMENT, SWITCH_MODULE, Needs


def without_given(needs: Needs, given: Collection[Fact]) -> Needs:
    """`needs` less what we would add unasked and the user data has already."""
    image = needs.image
    if _blocks_nova(given) and NOVA_ARGUMENT not in image.kernel_arguments:
        needs = replace(needs, kernel_arguments=tuple(each for each in needs.kernel_arguments if each != NOVA_ARGUMENT))
    if any(isinstance(fact, facts.WorkloadIsolation) for fact in given) and not image.disable_workload_isolation:
        needs = replace(needs, disables_isolation=False)
    return needs


def advice(needs: Needs, given: Collection[Fact] = ()) -> Iterator[Problem]:
    """What the nodes may still lack, each at the key of nodeImage that adds it."""
    ours = (fact for argument in needs.kernel_arguments for fact in facts.of_argument(argument))
    present = {*given, *ours, *map(facts.ModuleLoaded, needs.modules)}
    for check in (_nova, _modeset, _switch_module, _isolation):
        yield from check(needs, present)


def _blocks_nova(present: Collection[Fact]) -> bool:
    return any(isinstance(fact, facts.ModuleBlocked) and fact.module == "nova_core" for fact in present)


def _nova(needs: Needs, present: set[Fact]) -> Iterator[Problem]:
    pool, image = needs.pool, needs.image
    driver_os = (pool.fabric_manager and pool.fabric_manager.driver.os) or ""
    older = driver_os.startswith(("ubuntu20", "ubuntu22", "ubuntu24"))
    if needed.may_ship_nova(image) and needed.needs_nvidia_driver(pool) and not older and not _blocks_nova(present):
        cause = "lets nova_core load, which from Ubuntu 26.04 on can take a GPU before NVIDIA's driver does"
        fix = "" if image.version else ", or set version if yours is older"
        yield Problem(("kernelArguments",), f"{cause}; add {NOVA_ARGUMENT}{fix}")


def _modeset(needs: Needs, present: set[Fact]) -> Iterator[Problem]:
    pool = needs.pool
    # NVIDIA's packages for these turn it on. The driver container has no nvidia_drm.
    packaged = needs.image.os in ("ubuntu", "rhel", "al2023") and roles.driver_source(pool) == "host"
    settled = any(
        (isinstance(fact, facts.Argument) and fact.name == "nvidia_drm.modeset")
        or (isinstance(fact, facts.ModuleBlocked) and fact.module == "nvidia_drm")
        for fact in present
    )
    if packaged and needed.needs_nvidia_driver(pool) and roles.binder(pool) != "none" and not settled:
        cause = "leaves modeset to the driver's package, and with it on, a driver before 580.105.08 lets no GPU go"
        yield Problem(("kernelArguments",), f"{cause}; add nvidia_drm.modeset=0")


def _switch_module(needs: Needs, present: set[Fact]) -> Iterator[Problem]:
    pool, image = needs.pool, needs.image
    if not roles.host_settings(pool) or facts.ModuleLoaded(SWITCH_MODULE) in present:
        return
    if image.os == "talos" and image.is_at_least(*needed.TALOS_IB_UMAD) and needed.has_nvlink5(pool) is not False:
        cause = f"lacks {SWITCH_MODULE}, which Fabric Manager needs on B200 and B300 and no pod may load on Talos"
        yield Problem(("modules",), f"{cause}; add it")


def _isolation(needs: Needs, present: set[Fact]) -> Iterator[Problem]:
    chosen, path = needs.image.disable_workload_isolation, ("disableWorkloadIsolation",)
    if not (needed.can_isolate(needs.image) and needed.needs_host_processes(needs.pool)):
        return
    if chosen is None and needs.disables_isolation:
        cause = (
            "is unset, and the patch turns Talos's workload isolation off, as this pool must see the host's processes"
        )
        yield Problem(path, f"{cause}; set it to true to accept that")
    elif chosen is False and facts.WorkloadIsolation(on=False) not in present:
        cause = "leaves workload isolation as the cluster has it, and this pool cannot work where it is on"
        yield Problem(path, f"{cause}, as in every cluster made with 1.14; remove it there", False)

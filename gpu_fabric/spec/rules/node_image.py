"""Rules about the node image that involve other keys of the pool."""

from collections.abc import Collection, Iterator

from gpu_fabric.problems import Problem
from gpu_fabric.spec import names, needs, roles
from gpu_fabric.spec.boot import facts, missing
from gpu_fabric.spec.boot.judge import Verdict, judge
from gpu_fabric.spec.node_image import NodeImageSettings
from gpu_fabric.spec.pool_keys import PoolKeys


def problems(pool: PoolKeys) -> Iterator[Problem]:
    if (image := pool.node_image) is not None:
        for check in (_labels, _kernel_arguments, _pinned_ids, _startup_taint):
            yield from (problem.under("nodeImage") for problem in check(pool, image))


def warnings(pool: PoolKeys, given: Collection[facts.Fact] = ()) -> Iterator[Problem]:
    """`given` is what the user's own user data does, where that is known."""
    if (image := pool.node_image) is None:
        return
    for key in pool.node_selector:
        if needs.who_sets(key) == "administrator":
            advice = "cannot be set by a kubelet, so the node image leaves it out; label each node once it has joined"
            yield Problem(("nodeSelector", key), advice, name="label-by-hand")
    for check in (_assumptions, _surprises):
        yield from (warning.under("nodeImage") for warning in check(pool, image))
    advised = missing.advice(missing.without_given(needs.needs_of(pool, image), given), given)
    yield from (warning.under("nodeImage") for warning in (*_verdict(pool, image).warnings, *advised))


def release(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _labels(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    for key, value in image.labels.items():
        if reason := needs.label_problem(key):
            yield Problem(("labels", key), reason, value)
        elif needs.who_sets(key) == "platform":
            yield Problem(("labels", key), "is set by the kubelet or the cloud; remove it", value)
        elif pool.node_selector.get(key, value) != value:
            fix = f'differs from "{pool.node_selector[key]}" in nodeSelector, so no node would be selected; remove it'
            yield Problem(("labels", key), fix, value)


def _verdict(pool: PoolKeys, image: NodeImageSettings) -> Verdict:
    """The pool's own arguments and modules, judged as those in user data are."""
    statements = [
        facts.Statement(fact, ("kernelArguments",), argument, facts.Form.KEY)
        for argument in image.kernel_arguments
        for fact in facts.of_argument(argument)
    ]
    for module in image.modules or ():
        statements.append(facts.Statement(facts.ModuleLoaded(module), ("modules",), module, facts.Form.KEY))
    return judge(needs.needs_of(pool, image), statements) if statements else Verdict([], [])


def _kernel_arguments(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    yield from _verdict(pool, image).problems
    for argument in image.kernel_arguments:
        if argument.startswith("hugepagesz=") and f"default_{argument}" not in image.kernel_arguments:
            fix = f"depends on its place, and these are sorted; write default_{argument} and hugepages=N"
            yield Problem(("kernelArguments",), fix, argument)


def _pinned_ids(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    if cause := needs.pinning_obstacle(pool, image):
        for pci_id in image.pinned_gpu_ids:
            fix = f"would pin a GPU or NVSwitch at boot, but {cause}; list only audio and USB functions here"
            yield Problem(("vfioIds",), fix, pci_id)


def _startup_taint(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    if image.startup_taint and not needs.can_taint(image):
        fix = f"needs OpenShift {release(needs.OPENSHIFT_KUBELET_DROP_INS)} or later; upgrade, or remove it"
        yield Problem(("startupTaint",), fix, True)


def _assumptions(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    if image.os == "bottlerocket" and image.variant is None:
        advice = "is unset, so a standard variant is assumed; on an NVIDIA variant give its name, or two plugins run"
        yield Problem(("variant",), advice)
    if image.version is None and image.has_host_publishers:
        newest = release(needs.BOTTLEROCKET_DRA_SWITCH)
        yield Problem(("version",), f"is unset, so {newest} or later is assumed; set it, as an older one may not boot")
    if image.version is None and image.os == "talos":
        yield Problem(("version",), "is unset, so 1.14 or later is assumed; set it, as 1.13 needs another patch")


def _surprises(pool: PoolKeys, image: NodeImageSettings) -> Iterator[Problem]:
    if image.has_host_publishers and image.pinned_gpu_ids:
        advice = "may stop the boot if it leaves NVIDIA's driver no GPU; for pinned GPUs use a standard variant"
        yield Problem(("vfioIds",), advice, list(image.pinned_gpu_ids))
    if image.os == "bottlerocket" and image.iommu_passthrough is not None:
        advice = "has no effect: the kernel reads it before it reads Bottlerocket's arguments"
        yield Problem(("iommuPassthrough",), advice, image.iommu_passthrough)
    if image.startup_taint and roles.driver_source(pool) == "gpu-operator":
        advice = f"keeps the GPU Operator's driver away until its daemonsets.tolerations has {names.STARTUP_TAINT}"
        yield Problem(("startupTaint",), advice, True)
    if needs.wants_taint(pool, image) and not needs.can_taint(image):
        first = release(needs.OPENSHIFT_KUBELET_DROP_INS)
        advice = f"cannot register with the start-up taint, which needs {first}; set startupTaint: false to accept that"
        yield Problem(("version",), advice, image.version)

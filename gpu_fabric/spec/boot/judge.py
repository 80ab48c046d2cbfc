"""Holding facts about a node's boot against what its pool needs."""

import re
from collections.abc import Collection, Iterator
from enum import Enum
from typing import NamedTuple, assert_never

from gpu_fabric import hardware
from gpu_fabric.problems import Problem
from gpu_fabric.spec import needs as needed
from gpu_fabric.spec import roles
from gpu_fabric.spec.base.values import LABEL_KEY_PATTERN, LABEL_VALUE_PATTERN
from gpu_fabric.spec.boot import facts, taints
from gpu_fabric.spec.boot.facts import Fact, Form, Statement
from gpu_fabric.spec.needs import Needs

_CPU_BY_IOMMU_SWITCH = {"intel_iommu": "intel", "amd_iommu": "amd", "iommu": None}
_TRUE = ("1", "y", "on", "true")
_USUAL_MODES = ("0", "1", "n", "y", "off", "on", "nopt", "pt")
_OTHER_GPU_DRIVERS = ("nouveau", "nova_core", "nova_drm")
_KVM_MODULES = ("kvm", "kvm_intel", "kvm_amd")
_NVIDIA_MODULES = ("nvidia", "nvidia_uvm")
# Each of these adds to an earlier one of its name.
_REPEATABLE = ("amd_iommu", "console", "hugepages", "hugepagesz", "intel_iommu", "iommu", "memmap", "pci")
# The kernel reads these before it reads a boot configuration, which is how Bottlerocket passes arguments.
EARLY_ARGUMENTS = ("intremap", "iommu", "iommu.passthrough", "iommu.strict", "mitigations", "nosmt", "pci")


class _Harm(Enum):
    FATAL = "fatal"  # the pool cannot work on such a node
    CONTRARY = "contrary"  # it goes against a setting of ours, and the node may work all the same
    DOUBTFUL = "doubtful"  # it depends on what only the node knows


_REFUSED = {Form.KEY: (_Harm.FATAL, _Harm.CONTRARY), Form.FILE: (_Harm.FATAL,), Form.MAYBE: ()}


class _Finding(NamedTuple):
    harm: _Harm
    message: str


class Verdict(NamedTuple):
    problems: list[Problem]
    warnings: list[Problem]


def judge(needs: Needs, statements: Collection[Statement]) -> Verdict:
    """What is refused, and what is only warned of. A fault has the same message in every form."""
    court = _Judge(needs, {statement.fact for statement in statements})
    seen: dict[str, tuple[bool, Problem]] = {}
    for fact, path, given, form in statements:
        for harm, message in court.findings(fact):
            problem = Problem(path, message, given)
            seen.setdefault(repr(problem), (harm in _REFUSED[form], problem))
    return Verdict(*([problem for refused, problem in seen.values() if refused == wanted] for wanted in (True, False)))


def _conflict(harm: _Harm, need: str, fix: str = "remove it, or change the pool") -> _Finding:
    return _Finding(harm, f"conflicts: the pool needs {need}; {fix}")


def _doubt(message: str) -> _Finding:
    return _Finding(_Harm.DOUBTFUL, message)


class _Judge:
    def __init__(self, needs: Needs, all_facts: set[Fact]) -> None:
        self._needs, self._pool, self._image = needs, needs.pool, needs.image
        self._derived = {_name(each): each for each in needed.derived_arguments(needs.pool, needs.image)}
        self._arguments = {_name(each): each for each in needs.kernel_arguments}
        self._own_facts = {fact for each in needs.kernel_arguments for fact in facts.of_argument(each)}
        self._hosts_vms = needs.pool.workload != "container"
        self._needs_driver = needed.needs_nvidia_driver(needs.pool)
        self._loads_vfio = "vfio_pci" in needs.modules or facts.ModuleLoaded("vfio_pci") in all_facts
        self._pinning_obstacle = needed.pinning_obstacle(needs.pool, needs.image)
        if roles.binder(needs.pool) == "publisher":
            self._pinning_obstacle = "the DRA driver must find it on nvidia, and binds it for each VM itself"

    def findings(self, fact: Fact) -> Iterator[_Finding]:
        match fact:
            case facts.Argument():
                yield from self._argument(fact)
            case facts.ArgumentRemoved(name):
                if ours := self._arguments.get(name):
                    yield _conflict(_Harm.DOUBTFUL, ours, "do not remove it")
            case facts.ArgumentsReplaced(by):
                if lost := [each for each in self._needs.kernel_arguments if each not in by]:
                    yield _conflict(_Harm.DOUBTFUL, " ".join(lost), "append to the arguments, as this replaces them")
            case facts.ModuleLoaded(module):
                if module in _OTHER_GPU_DRIVERS:
                    yield _conflict(_Harm.DOUBTFUL, f"its GPUs free of {module}", "do not load it")
            case facts.ModuleBlocked():
                yield from self._blocked(fact)
            case facts.IdsPinned():
                yield from self._pinned(fact)
            case facts.FunctionBound():
                yield from self._bound(fact)
            case facts.DriverInstalled():
                yield from self._driver(fact)
            case facts.ServiceMasked(unit):
                on_host = roles.host_settings(self._pool) and roles.driver_source(self._pool) == "host"
                if on_host and unit.removesuffix(".service") == "nvidia-fabricmanager":
                    yield _conflict(_Harm.DOUBTFUL, "the host's Fabric Manager", "do not mask it")
            case facts.WorkloadIsolation(on):
                if on and (self._needs.disables_isolation or needed.needs_host_processes(self._pool)):
                    yield _conflict(_Harm.FATAL, "workload isolation off, to see the host's processes")
            case facts.Label():
                yield from self._label(fact)
            case facts.Taints():
                yield from self._taints(fact)
            case facts.KubeletGate(name, on):
                if name == "KubeletPodResourcesGet" and not on and self._pool.workload == "kata":
                    yield _conflict(_Harm.DOUBTFUL, "this gate, through which Kata finds a pod's GPUs", "turn it on")
            case facts.Unread(why):
                yield _doubt(f"{why}, so it was not checked against the pool; check it yourself")
            case _:
                assert_never(fact)

    def _argument(self, fact: facts.Argument) -> Iterator[_Finding]:
        name, value = fact.name, fact.value or ""
        ours = self._arguments.get(name)
        mode = self._derived.get("iommu") or self._derived.get("iommu.passthrough")
        sets_mode = name == "iommu.passthrough" or (name == "iommu" and value in ("pt", "nopt"))
        if self._image.os == "bottlerocket" and fact.value is None:
            cause = "has no value, and Bottlerocket then sees a change at every boot and reboots for ever"
            yield _Finding(_Harm.FATAL, f"{cause}; write name=value, or remove it")
        elif name in _CPU_BY_IOMMU_SWITCH and "off" in value.split(",") and needed.needs_vfio(self._pool, self._image):
            overridden = fact.before_ours and name == "intel_iommu" and ours is not None
            surely = _CPU_BY_IOMMU_SWITCH[name] in (None, self._image.cpu) and not self._image.is_arm
            harm = _Harm.FATAL if surely and self._hosts_vms and not overridden else _Harm.CONTRARY
            yield _conflict(harm, self._derived.get(name, "an IOMMU that is on"))
        elif mode and sets_mode and (value.lower() in ("pt", *_TRUE)) == (mode == "iommu.passthrough=0"):
            harm = _Harm.CONTRARY if value in _USUAL_MODES else _Harm.DOUBTFUL  # kernels differ on other spellings
            yield _conflict(harm, mode, "remove it, or set iommuPassthrough")
        elif (
            self._image.os == "bottlerocket"
            and name in EARLY_ARGUMENTS
            and self._derived.get(name) != f"{name}={value}"
        ):
            yield _doubt("has no effect: the kernel reads it before it reads Bottlerocket's arguments; remove it")
        elif name == "nvidia_drm.modeset" and (fact.value is None or value.lower() in _TRUE):
            if roles.binder(self._pool) != "none":
                yield _doubt("keeps a driver older than 580.105.08 from letting a GPU go to a VM; write modeset=0")
        elif ours and name not in _REPEATABLE and facts.Argument(name, fact.value) not in self._own_facts:
            yield _conflict(_Harm.DOUBTFUL, ours, "keep one of them")

    def _blocked(self, fact: facts.ModuleBlocked) -> Iterator[_Finding]:
        module, pool = fact.module, self._pool
        if module in needed.vfio_modules(pool, self._image):
            # iommufd can stand in for type 1.
            fatal = not fact.loads_by_name and roles.binder(pool) != "none" and module != "vfio_iommu_type1"
            harm = _Harm.FATAL if fatal else _Harm.DOUBTFUL if fact.by == "initramfs" else _Harm.CONTRARY
            yield _conflict(harm, f"the module {module}")
        elif module in (self._image.modules or ()):
            yield _conflict(_Harm.CONTRARY, f"the module {module}")
        elif module in _NVIDIA_MODULES and self._needs_driver:
            # A driver container has a modprobe of its own, and may be what a pool without fabricManager runs on.
            on_host = roles.driver_source(pool) == "host"
            surely_on_host = on_host and (self._image.is_nvidia_variant or pool.fabric_manager is not None)
            fatal = module == "nvidia" and (fact.by == "kernel" or (fact.by == "modprobe" and surely_on_host))
            if fact.by == "kernel" or (on_host and not (fact.loads_by_name and self._image.os == "talos")):
                yield _conflict(_Harm.FATAL if fatal else _Harm.DOUBTFUL, f"the module {module}")
        elif not fact.loads_by_name:
            for_switches = module == needed.SWITCH_MODULE and roles.host_settings(pool) and needed.has_nvlink5(pool)
            cpus_kvm = module in _KVM_MODULES and (
                self._image.cpu is None or module in ("kvm", f"kvm_{self._image.cpu}")
            )
            if for_switches or (cpus_kvm and self._hosts_vms):
                yield _conflict(_Harm.DOUBTFUL, f"the module {module}")

    def _pinned(self, fact: facts.IdsPinned) -> Iterator[_Finding]:
        devices, listed = self._pool.devices, set(self._image.vfio_ids)
        is_our_option = fact.as_option and fact.driver == "vfio-pci"
        if is_our_option and fact.ids == listed:
            return
        unlisted = sorted(each for each in fact.ids - listed - hardware.AUXILIARY_IDS if each.startswith("10de:"))
        switches = [each for each in unlisted if each in hardware.SWITCH_IDS or each.endswith(facts.ANY_DEVICE)]
        taken = switches or [each for each in unlisted if devices.ids is None or each in devices.ids]
        if taken and self._pinning_obstacle:
            # The agent can move a GPU that it binds. An unknown ID may be no GPU, and our own `ids` may win.
            stuck = roles.binder(self._pool) != "agent" and not devices.addresses and hardware.known_gpus(taken)
            breaks = stuck or (switches and roles.host_settings(self._pool))
            harm = _Harm.FATAL if breaks and self._loads_vfio and not listed else _Harm.CONTRARY
            cause = f"would pin {taken[0]} to {fact.driver} at boot, but {self._pinning_obstacle}"
            fix = "remove it, and list only audio and USB functions in nodeImage.vfioIds"
            yield _Finding(harm if is_our_option else _Harm.DOUBTFUL, f"{cause}; {fix}")
        elif is_our_option:
            need = self._derived.get("vfio_pci.ids", "pinned IDs to be listed in nodeImage.vfioIds")
            yield _conflict(_Harm.CONTRARY, need, "move the IDs to nodeImage.vfioIds")

    def _bound(self, fact: facts.FunctionBound) -> Iterator[_Finding]:
        addresses = self._pool.devices.addresses
        if fact.address and addresses and fact.address[:-1] not in (address[:-1] for address in addresses):
            return
        if self._pinning_obstacle and fact.address in (addresses or ()) and fact.driver in ("vfio-pci", "pci-stub"):
            cause = f"would pin a GPU of the pool to {fact.driver} at boot, but {self._pinning_obstacle}"
            yield _Finding(
                _Harm.CONTRARY if roles.binder(self._pool) == "agent" else _Harm.FATAL, f"{cause}; remove it"
            )
        elif fact.driver != "nvidia" or roles.binder(self._pool) != "none":
            yield _doubt(f"makes {fact.binder} the binder of this function; keep it out of the pool's devices")

    def _driver(self, fact: facts.DriverInstalled) -> Iterator[_Finding]:
        image = self._image
        if image.os == "talos" and self._needs_driver:
            branch, module_type = image.driver_branch or "production", image.kernel_module_type or "open"
            if fact.branch not in (None, branch):
                need = f"every NVIDIA extension from one branch, and adds those of {branch}"
                yield _conflict(_Harm.FATAL, need, f"remove it, or set nodeImage.driverBranch to {fact.branch}")
            if fact.module_type not in (None, module_type):
                need = f"one set of NVIDIA's kernel modules, and adds the {module_type} ones"
                yield _conflict(
                    _Harm.DOUBTFUL, need, f"remove it, or set nodeImage.kernelModuleType to {fact.module_type}"
                )
        elif self._needs_driver and roles.driver_source(self._pool) == "container":
            need = "a host without NVIDIA's driver, as it deploys one in a container"
            yield _conflict(_Harm.DOUBTFUL, need, "remove it, or set fabricManager.driver.source to host")
        elif image.is_nvidia_variant:
            yield _doubt("installs a second NVIDIA driver over the variant's own; remove it, or use a standard variant")
        elif needed.can_isolate(image) and not image.disable_workload_isolation and self._hosts_vms:
            cause = "brings nvidia-persistenced, which holds the GPUs where an isolated agent cannot see it"
            yield _doubt(f"{cause}; remove it, or set nodeImage.disableWorkloadIsolation: true")

    def _label(self, fact: facts.Label) -> Iterator[_Finding]:
        key, value = fact.key, fact.value
        if len(key) > 317 or not re.fullmatch(LABEL_KEY_PATTERN, key):
            yield _Finding(_Harm.FATAL, "is not a label key; write it like example.com/team")
        elif reason := needed.label_problem(key):
            yield _Finding(_Harm.FATAL if needed.who_sets(key) == "administrator" else _Harm.CONTRARY, reason)
        elif not re.fullmatch(LABEL_VALUE_PATTERN, value):
            fix = "is not a label value; use at most 63 letters, digits and inner dots, hyphens or underscores"
            yield _Finding(_Harm.FATAL, fix)
        elif self._needs.labels.get(key, value) != value:
            yield _conflict(_Harm.DOUBTFUL, f"the label {key}={self._needs.labels[key]}")

    def _taints(self, fact: facts.Taints) -> Iterator[_Finding]:
        good, problems = taints.parse(fact.texts, ())
        yield from (_Finding(_Harm.FATAL, problem.message) for problem in problems)
        for ours in self._needs.taints:
            if fact.replace_ours and ours not in good:
                yield _Finding(_Harm.CONTRARY, f"would replace {ours}, which the pool needs; add it there")


def _name(argument: str) -> str:
    return facts.kernel_name(argument.partition("=")[0])

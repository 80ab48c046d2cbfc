"""A component's arguments, of which any that does not decide what exists may be an Output."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import pulumi

from gpu_fabric.problems import KeyPath
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.base.model import Model, fold

M = TypeVar("M", bound=Model)
T = TypeVar("T")

PENDING = "pending-output"

# By folded key, under its parent's folded key where the key alone is ambiguous.
_DECIDING = {
    *("pools", "name", "workload", "fabricmanager", "driver", "source", "dra", "standarddeviceclasses", "wait"),
    *("deviceplugin", "deviceplugin.enabled", "nodeimage", "nodeimage.os", "variant", "timeoutseconds"),
    *("monitoring", "alerts", "dashboard"),
}
# What stands in for an Output until it is known. Any other key is left out meanwhile.
_STAND_INS: dict[str, object] = {
    "image": PENDING,
    "namespace": PENDING,
    "pool": PENDING,
    "nodeselector": {PENDING: "true"},
    "monitoring.labels": {PENDING: "true"},
    "driver.version": "999.99.99",
    "driver.os": "pending0",
}
_FREE_FORM = {"nodeselector", "labels", "extraconfig"}
_NO_RULE_READS = {"image", "imagepullsecrets", "imagepullpolicy", "namespace", "maxunavailable", "maxfailed", "paused"}


def decides_what_exists(path: KeyPath) -> bool:
    """Whether the value at `path` must be plain."""
    keys = [fold(part) for part in path if isinstance(part, str)]
    return not _FREE_FORM.intersection(keys) and not _DECIDING.isdisjoint(_spellings(keys))


def merge(args: object, keywords: Mapping[str, object], source: str) -> dict[str, Any]:
    """The `args` mapping and the keyword arguments as one."""
    if not isinstance(args, Mapping | None):
        fix = "must be a dict of arguments; pass resource options as opts=..., and Outputs inside the dict"
        raise pulumi.RunError(str(SpecError([Problem(("args",), fix, f"<{type(args).__name__}>")], source)))
    if twice := [key for key in keywords if key in (args or {})]:
        problems = [Problem((key,), "is given both in args and as a keyword; keep one") for key in twice]
        raise pulumi.RunError(str(SpecError(problems, source)))
    return {**(args or {}), **keywords}


class Arguments(Generic[M]):
    """`outline` is the model with stand-ins for the Outputs: it is checked at once, and says what exists."""

    def __init__(self, model: type[M], raw: Mapping[str, Any], source: str) -> None:
        self.raw = raw
        self._model = model
        self._source = source
        self._outputs = dict(_outputs_in(raw, ()))
        fix = "decides which resources exist, so it cannot be an Output; give a plain value"
        misplaced = [path for path in self._outputs if decides_what_exists(path)]
        problems = [Problem(path, fix) for path in misplaced]
        try:
            self.outline = model.parse(self._filled({}), provisional=self._rules_read(self._outputs))
        except SpecError as error:
            problems += [each for each in error.problems if not any(_within(each.path, path) for path in misplaced)]
        if problems:
            raise pulumi.RunError(str(SpecError(problems, source)))

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    def derive(self, function: Callable[[M], T], *, only: Iterable[str] | None = None) -> "T | pulumi.Output[T]":
        """`function` of the real arguments: a plain value if they are plain. With `only`, it reads just those keys,
        and the result is neither unknown nor secret on account of any other."""
        keys = None if only is None else set(map(fold, only))
        outputs = {path: each for path, each in self._outputs.items() if keys is None or fold(path[0]) in keys}
        if not outputs:
            return function(self.outline)

        def resolve(values: list[Any]) -> T:
            provisional = self._rules_read(self._outputs.keys() - outputs.keys())
            try:
                model = self._model.parse(
                    self._filled(dict(zip(outputs, values, strict=True))), provisional=provisional
                )
            except SpecError as error:  # the value may be a secret
                hidden = [problem.without_value() for problem in error.problems]
                raise pulumi.RunError(str(SpecError(hidden, self._source))) from None
            return function(model)

        return pulumi.Output.all(*outputs.values()).apply(resolve)

    def warn(self, warnings: Callable[[M], Iterable[Problem]], resource: pulumi.Resource) -> None:
        """Log each warning, as soon as the values that it depends on are known."""
        pending = self._rules_read(self._outputs)

        def log(model: M) -> None:
            for warning in warnings(model):
                pulumi.log.warn(str(warning.without_value() if pending else warning), resource)

        self.derive(log, only=None if pending else ())

    @staticmethod
    def _rules_read(paths: Iterable[KeyPath]) -> bool:
        return any(fold(path[0]) not in _NO_RULE_READS and fold(path[-1]) not in _NO_RULE_READS for path in paths)

    def _filled(self, values: Mapping[KeyPath, object]) -> Any:
        def fill(value: object, path: KeyPath) -> object:
            if path in values:
                return copy.deepcopy(values[path])
            if path in self._outputs:
                keys = [fold(part) for part in path if isinstance(part, str)]
                if len(keys) > 1 and keys[-2] in _FREE_FORM:
                    return PENDING
                return next((_STAND_INS[key] for key in _spellings(keys) if key in _STAND_INS), None)
            if isinstance(value, Mapping):
                return {key: fill(item, (*path, key)) for key, item in value.items()}
            if isinstance(value, list | tuple):
                kept = [
                    (i, item) for i, item in enumerate(value) if (*path, i) in values or (*path, i) not in self._outputs
                ]
                return [fill(item, (*path, index)) for index, item in kept] if kept or not value else None
            return value

        return fill(self.raw, ())


def apply(value: "T | pulumi.Output[T]", function: Callable[[T], Any]) -> Any:
    """`Output.apply` that leaves a plain value plain."""
    return value.apply(function) if isinstance(value, pulumi.Output) else function(value)


def _spellings(keys: list[str]) -> tuple[str, str]:
    return ".".join(keys[-2:]), keys[-1]


def _within(path: KeyPath, prefix: KeyPath) -> bool:
    return [fold(part) for part in path[: len(prefix)]] == [fold(part) for part in prefix]


def _outputs_in(value: object, path: KeyPath) -> Iterator[tuple[KeyPath, "pulumi.Output[Any]"]]:
    if isinstance(value, pulumi.Output):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _outputs_in(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _outputs_in(item, (*path, index))
    elif hasattr(type(value), "__await__"):
        yield path, pulumi.Output.from_input(value)

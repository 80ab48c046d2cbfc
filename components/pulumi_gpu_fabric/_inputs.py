"""A component's arguments. The marks on the models' fields say which may be Outputs."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import pulumi

from gpu_fabric.manifests.common import Object
from gpu_fabric.problems import KeyPath
from gpu_fabric.spec import Problem, SpecError
from gpu_fabric.spec.base.marks import OUTPUT, PLACEHOLDER, MaybeOutput, marks_at, must_be_plain
from gpu_fabric.spec.base.model import Model, fold
from pulumi_gpu_fabric import _warnings
from pulumi_gpu_fabric._objects import Objects, with_outputs

M = TypeVar("M", bound=Model)
T = TypeVar("T")

_OTHER_PLACEHOLDER = "other-output"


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
    """A component's arguments.

    `provisional` is the model with placeholders for the Outputs. It is checked at once, and says what exists.
    """

    def __init__(self, model: type[M], raw: Mapping[str, Any], source: str) -> None:
        self.raw = raw
        self._model = model
        self._source = source
        self._outputs = dict(_outputs_in(raw, ()))
        fix = "decides which resources exist, so it cannot be an Output; give a plain value"
        misplaced = [path for path in self._outputs if must_be_plain(model, path)]
        problems = [Problem(path, fix) for path in misplaced]
        try:
            self.provisional = model.parse(self._filled({}), provisional=self._rules_read(self._outputs))
        except SpecError as error:
            problems += [each for each in error.problems if not any(_within(each.path, path) for path in misplaced)]
        if problems:
            raise pulumi.RunError(str(SpecError(problems, source)))

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs)

    @functools.cached_property
    def alternative(self) -> M:
        """`provisional` with other placeholders. What differs between objects made from the two came from an Output."""
        return self._model.parse(self._filled({}, _OTHER_PLACEHOLDER), provisional=True)

    def derive(self, function: Callable[[M], T], *, only: Iterable[str] | None = None) -> "T | pulumi.Output[T]":
        """The result of `function` on the real arguments: a plain value if they are plain.

        With `only`, it reads just those keys, and the result is neither unknown nor secret on account of any other.
        """
        keys = None if only is None else set(map(fold, only))
        outputs = {path: each for path, each in self._outputs.items() if keys is None or fold(path[0]) in keys}
        if not outputs:
            return function(self.provisional)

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

    def render(self, function: Callable[[M], Objects], *, only: Iterable[str] | None = None) -> dict[str, Object]:
        """The objects that `function` makes of the real arguments. `only` is as in `derive`."""
        real = self.derive(function, only=only)
        if isinstance(real, pulumi.Output):
            return with_outputs(function(self.provisional), function(self.alternative), real)
        return dict(real)

    async def as_far_as_known(self) -> M | None:
        """The arguments with placeholders for what a preview does not know. None if a rule would read one of those."""
        known = {path: await each.future() for path, each in self._outputs.items() if await each.is_known()}
        if self._rules_read(self._outputs.keys() - known.keys()):
            return None
        try:
            return self._model.parse(self._filled(known))
        except SpecError:  # `derive` reports it
            return None

    def warn(
        self, warnings: Callable[[M], Iterable[Problem]], accepted: Collection[str], resource: pulumi.Resource
    ) -> None:
        """Log each warning, as soon as the values that it depends on are known."""
        pending = self._rules_read(self._outputs)

        def log(model: M) -> None:
            found = [warning.without_value() if pending else warning for warning in warnings(model)]
            _warnings.of_declaration(found, accepted, resource)

        self.derive(log, only=None if pending else ())

    def _rules_read(self, paths: Iterable[KeyPath]) -> bool:
        return any(self._mark(path)[0].read_by_rules for path in paths)

    def _mark(self, path: KeyPath) -> tuple[MaybeOutput, KeyPath]:
        """The mark of the field that holds an Output, and the Output's path inside that field."""
        marks, inside = marks_at(self._model, path) or (None, ())
        return (marks and marks.output) or OUTPUT, inside

    def _filled(self, values: Mapping[KeyPath, object], word: str = PLACEHOLDER) -> Any:
        """The arguments with `values` for the Outputs that are known, and placeholders for the others."""

        def fill(value: object, path: KeyPath) -> object:
            if path in values:
                return copy.deepcopy(values[path])
            if path in self._outputs:
                mark, inside = self._mark(path)
                return _reworded(mark.entry_placeholder if inside else mark.placeholder, word)
            if isinstance(value, Mapping):
                return {key: fill(item, (*path, key)) for key, item in value.items() if not left_out((*path, key))}
            if isinstance(value, list | tuple):
                kept = [fill(item, (*path, index)) for index, item in enumerate(value) if not left_out((*path, index))]
                return kept if kept or not value else None
            return value

        def left_out(path: KeyPath) -> bool:
            if path in values or path not in self._outputs:
                return False
            mark, inside = self._mark(path)
            return bool(inside) and mark.entry_placeholder is None

        return fill(self.raw, ())


def apply(value: "T | pulumi.Output[T]", function: Callable[[T], Any]) -> Any:
    """`Output.apply` that leaves a plain value plain."""
    return value.apply(function) if isinstance(value, pulumi.Output) else function(value)


def _reworded(placeholder: object, word: str) -> object:
    """A copy of a placeholder, with `word` for `PLACEHOLDER`."""
    if isinstance(placeholder, dict):
        return {_reworded(key, word): _reworded(value, word) for key, value in placeholder.items()}
    return word if placeholder == PLACEHOLDER else placeholder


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

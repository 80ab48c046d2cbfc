"""The base of everything a user declares: forgiving about spelling, strict about meaning."""

import difflib
import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, ValidationInfo, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from gpu_fabric.problems import KeyPath, Problem, SpecError

_M = TypeVar("_M", bound="Model")

_FIX_BY_ERROR_TYPE = {
    "bool_parsing": "write true or false",
    "bool_type": "write true or false",
    "dict_type": "write a mapping of keys to values",
    "int_from_float": "write a whole number",
    "int_parsing": "write a whole number",
    "int_type": "write a whole number",
    "list_type": "write a list",
    "model_type": "write a mapping of keys to values",
    "string_type": "write text, in quotes if it looks like a number",
    "tuple_type": "write a list",
}


class CelRule(NamedTuple):
    """A check of `Model.problems`, restated for the API server."""

    rule: str
    message: str


class _ValidationContext(NamedTuple):
    """What `parse` tells the validators of nested models. A caller's own pydantic context is never one."""

    provisional: bool


def fold(key: object) -> str:
    """A key without its spelling: the same for `nodeSelector`, `node_selector` and `Node-Selector`."""
    return str(key).strip().lower().replace("_", "").replace("-", "")


class Model(BaseModel):
    """A frozen mapping of keys, in any letter case. Unknown keys are refused, and null means unset."""

    model_config = ConfigDict(
        alias_generator=to_camel, defer_build=True, extra="forbid", frozen=True, use_attribute_docstrings=True
    )
    cel_rules: ClassVar[tuple[CelRule, ...]] = ()

    def problems(self) -> Iterator[Problem]:
        """Mistakes that involve more than one key. Paths are relative to this model, in camelCase."""
        return iter(())

    @classmethod
    def problems_in_raw(cls, data: Mapping[str, Any]) -> Iterator[Problem]:
        """Mistakes that must be reported even while other values are invalid."""
        return iter(())

    @classmethod
    def parse(cls, data: object, source: str = "", *, provisional: bool = False) -> Self:
        """Validate `data`, or raise a `SpecError` with every mistake in it.

        `provisional` data holds placeholders for values that are not known yet, so rules across keys are put off.
        """
        try:
            return cls.model_validate(data, context=_ValidationContext(provisional))
        except ValidationError as error:
            problems = [cls._explain(details) for details in error.errors()]
            raise SpecError(sorted(problems, key=lambda each: _list_position(each.path)), source) from None

    def part(self, model: type[_M]) -> _M:
        """Just the keys of a base class."""
        return cast(_M, model.model_construct(**{name: getattr(self, name) for name in model.model_fields}))

    def to_data(self) -> dict[str, Any]:
        """Plain camelCase data that `parse` turns back into an equal model."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, data: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        if not isinstance(data, Mapping):
            return handler(data)
        known, problems = cls._respell(data)
        problems += cls.problems_in_raw(known)
        try:
            model = handler(known)
        except ValidationError as error:
            misspelt = {advice for problem in problems for advice in re.findall(r"did you mean (\w+)", problem.message)}
            errors = [each for each in error.errors() if each["type"] != "missing" or each["loc"][0] not in misspelt]
            problems += map(cls._explain, errors)
        else:
            if not (isinstance(info.context, _ValidationContext) and info.context.provisional):
                problems += model.problems()
            if not problems:
                return model
        raise ValidationError.from_exception_data(cls.__name__, [_as_line(problem) for problem in problems])

    @classmethod
    def _respell(cls, data: Mapping[Any, Any]) -> tuple[dict[str, Any], list[Problem]]:
        keys = _keys_by_folded_name(cls)
        known: dict[str, Any] = {}
        spelt: dict[str, object] = {}
        problems = []
        for key, value in data.items():
            name, annotation = keys.get(fold(key), (None, None))
            if name is None:
                problems.append(Problem((str(key),), cls._unknown_key_advice(str(key))))
            elif name in spelt:
                problems.append(Problem((str(key),), f"repeats the key {spelt[name]}; keep one of them"))
            else:
                spelt[name] = key
                if value is not None:
                    known[name] = _matching_choice(annotation, value)
        return known, problems

    @classmethod
    def _unknown_key_advice(cls, key: str) -> str:
        keys = {fold(name): to_camel(name) for name in cls.model_fields}
        close = difflib.get_close_matches(fold(key)[:64], keys, n=1)
        if close:
            return f"unknown key; did you mean {keys[close[0]]}?"
        return f"unknown key; remove it, or use one of {', '.join(keys.values())}"

    @classmethod
    def _explain(cls, details: ErrorDetails) -> Problem:
        path = tuple(part for part in details["loc"] if part != "[key]")
        kind, given, context = details["type"], details["input"], details.get("ctx", {})
        if kind == "missing":
            about = next((f.description for name, f in cls.model_fields.items() if (to_camel(name),) == path), None)
            return Problem(path, f"is required; add it. {about or ''}".rstrip())
        if kind == "problem":
            return Problem(path, context["message"], given)
        if kind == "value_error":  # a private key that was given for a public one must not reach a log
            return Problem(path, str(context["error"]), None if "PRIVATE KEY" in str(given) else given)
        if kind == "literal_error":
            return Problem(path, f"is not a choice; write {context['expected']}", given)
        if kind in _FIX_BY_ERROR_TYPE:
            return Problem(path, f"has the wrong type; {_FIX_BY_ERROR_TYPE[kind]}", given)
        return Problem(path, details["msg"].removeprefix("Input "), given)


@functools.cache
def _keys_by_folded_name(model: type[Model]) -> dict[str, tuple[str, object]]:
    """Each key in camelCase, with its type."""
    return {fold(name): (to_camel(name), field.annotation) for name, field in model.model_fields.items()}


def _list_position(path: KeyPath) -> int:
    return next((part for part in path[:2] if isinstance(part, int)), -1)


def _as_line(problem: Problem) -> InitErrorDetails:
    error = PydanticCustomError("problem", "{message}", {"message": problem.message})
    return InitErrorDetails(type=error, loc=problem.path, input=problem.given)


def _matching_choice(annotation: object, value: object) -> object:
    if isinstance(value, str):
        for candidate in (annotation, *get_args(annotation)):
            if get_origin(candidate) is Literal:
                return next((choice for choice in get_args(candidate) if fold(choice) == fold(value)), value)
    return value

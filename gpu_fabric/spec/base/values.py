"""Value types shared by the models. Each gives Python and the API server the same pattern."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LABEL_PART = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
DNS_NAME_PATTERN = rf"{_DNS_LABEL}([.]{_DNS_LABEL})*"
LABEL_KEY_PATTERN = rf"({DNS_NAME_PATTERN}/)?{_LABEL_PART}"
LABEL_VALUE_PATTERN = f"({_LABEL_PART})?"
PATH_PATTERN = r"(/[.]?[-A-Za-z0-9_][-A-Za-z0-9_.]*)+/?"
_PCI_ADDRESS = r"(([0-9a-fA-F]{4,8}):)?([0-9a-fA-F]{2}:[01][0-9a-fA-F][.][0-7])"


class Text:
    """Metadata for `Annotated[str, Text(...)]`: text that must match `pattern`, with the fix to give if it does not."""

    def __init__(self, pattern: str, max_length: int, fix: str, tidy: Callable[[str], str] = str) -> None:
        self._pattern = re.compile(pattern)
        self._max_length = max_length
        self._fix = fix
        self._tidy = tidy

    __is_annotated_types_grouped_metadata__ = True

    def __iter__(self) -> Any:
        yield BeforeValidator(self._check)
        yield WithJsonSchema(
            {"type": "string", "pattern": f"^({self._pattern.pattern})$", "maxLength": self._max_length}
        )

    def _check(self, value: object) -> str:
        text = _as_text(value).strip()
        if len(text) > self._max_length:
            raise ValueError(f"is longer than {self._max_length} characters; shorten it")
        if not self._pattern.fullmatch(text):
            raise ValueError(self._fix)
        return self._tidy(text)


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():  # Pulumi hands integers over as floats
        return str(int(value))
    if isinstance(value, str | int | float):
        return str(value)
    raise ValueError("has the wrong type; write text")


def _full_address(text: str) -> str:
    *domain, bus, rest = text.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{rest}"


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("has the wrong type; write a whole number")
    return value


def sorted_unique(items: tuple[str, ...]) -> tuple[str, ...]:
    """A list whose order means nothing, sorted so that reordering it changes no resource."""
    return tuple(sorted(set(items)))


POOL_NAME_LENGTH = 40

WholeNumber = Annotated[int, BeforeValidator(_not_a_bool)]
GpuCount = Annotated[int, Field(ge=1, le=64), BeforeValidator(_not_a_bool)]
GpuShare = Annotated[int, Field(ge=0, le=63), BeforeValidator(_not_a_bool)]
PoolName = Annotated[
    str, Text(_DNS_LABEL, POOL_NAME_LENGTH, "is not a valid name; use lower-case letters, digits and inner hyphens")
]
Namespace = Annotated[str, Text(_DNS_LABEL, 63, "is not a namespace; use lower-case letters, digits and inner hyphens")]
ObjectName = Annotated[
    str, Text(DNS_NAME_PATTERN, 253, "is not a Kubernetes name; use lower-case letters, digits, dots and hyphens")
]
Image = Annotated[
    str,
    Text(
        r"[A-Za-z0-9][-A-Za-z0-9._:/@]*",
        512,
        "is not an image reference; write it like registry.example.com/gpu-fabric:0.1.0",
    ),
]
WarningNames = Annotated[
    tuple[
        Annotated[str, Text("[-A-Za-z0-9]+", 96, "is not a warning's name; copy what stands in brackets after it")], ...
    ],
    Field(max_length=64),
]
LabelKey = Annotated[
    str,
    Text(
        LABEL_KEY_PATTERN, 317, "is not a label key; write it like example.com/pool, with at most 63 characters after /"
    ),
]
LabelValue = Annotated[
    str,
    Text(LABEL_VALUE_PATTERN, 63, "is not a label value; use letters, digits and inner dots, hyphens or underscores"),
]
PciId = Annotated[
    str,
    Text(
        r"[0-9a-fA-F]{4}:[0-9a-fA-F]{4}",
        64,
        "is not a PCI ID; write vendor:device as `lspci -nn` shows it, such as 10de:2330",
        str.lower,
    ),
]
PciAddress = Annotated[
    str,
    Text(
        _PCI_ADDRESS, 64, "is not a PCI address; write it as `lspci -D` shows it, such as 0000:3b:00.0", _full_address
    ),
]
PciIds = Annotated[tuple[PciId, ...], Field(max_length=64), AfterValidator(sorted_unique)]
PciAddresses = Annotated[tuple[PciAddress, ...], Field(max_length=64), AfterValidator(sorted_unique)]

"""YAML that means the same after a merge, whichever dialect reads it.

cloud-init reads YAML 1.1 and Talos 1.2, so `on`, `0o644` and `1.10` are written back just as they were typed, and
text that looks like them is quoted.
"""

import re
from typing import Any

import yaml

from gpu_fabric.formats.plain_data import Verbatim
from gpu_fabric.formats.yaml_nodes import TAG, Walker, refuse
from gpu_fabric.problems import KeyPath

MAX_CHARACTERS = 1024 * 1024  # counted with aliases expanded

_TAGS: dict[type[yaml.Node], tuple[str, ...]] = {
    yaml.MappingNode: ("map",),
    yaml.SequenceNode: ("seq",),
    yaml.ScalarNode: ("str", "bool", "int", "float", "null", "timestamp", "binary", "value"),
}
_AMBIGUOUS = re.compile(r"(?i)y|n|[-+]?([0-9._]+(e[-+]?[0-9]+)?|0[box][0-9a-f_]+)")


def load(text: str, fix: str) -> list[dict[str, Any]]:
    """The mappings in a stream of documents. `fix` is the advice for any other document. Raises `SpecError`."""
    documents = _Reader().documents(text)
    for document in documents:
        if not isinstance(document, dict):
            refuse((), f"it is not a YAML mapping; {fix}")
    return [document for document in documents if document]


def dump(*documents: object) -> str:
    """The documents as YAML text. Sorted and pure ASCII: cloud-init garbles other characters in a MIME part."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=True, width=1 << 30)


class _Reader(Walker):
    def __init__(self) -> None:
        super().__init__()
        self._characters = 0

    def check(self, node: yaml.Node, path: KeyPath) -> None:
        self._characters += len(node.value)
        if self._characters > MAX_CHARACTERS:
            refuse((), "it expands to over 1 MiB; use fewer aliases")
        if node.tag not in [f"{TAG}{name}" for name in _TAGS[type(node)]]:
            refuse(path, f"has the YAML tag {node.tag} at line {node.start_mark.line + 1}; write the value itself")

    def key(self, node: yaml.ScalarNode) -> str:
        return _text(node)

    def scalar(self, node: yaml.ScalarNode) -> Any:
        if node.tag == f"{TAG}bool" and node.value in ("true", "false"):
            return node.value == "true"
        if node.tag == f"{TAG}int" and re.fullmatch("0|-?[1-9][0-9]{0,18}", node.value):
            return int(node.value)
        return _text(node)


def _text(node: yaml.ScalarNode) -> str:
    if node.tag == f"{TAG}str" and (node.style or not _AMBIGUOUS.fullmatch(node.value)):
        return str(node.value)
    verbatim = Verbatim(node.value)
    verbatim.tag = node.tag
    return verbatim


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else "'" if _AMBIGUOUS.fullmatch(text) else None
        return self.represent_scalar(f"{TAG}str", text, style)

    def represent_verbatim(self, text: Verbatim) -> yaml.ScalarNode:
        return self.represent_scalar(text.tag, str(text))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Verbatim, _Dumper.represent_verbatim)

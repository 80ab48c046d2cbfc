"""Reading a user's TOML."""

import re
import tomllib
from typing import Any

from gpu_fabric.formats.plain_data import TOO_LARGE, from_python
from gpu_fabric.formats.yaml_nodes import MAX_DEPTH, refuse
from gpu_fabric.problems import KeyPath

# A closing quote is optional, so that no text is scanned twice.
_STRING_OR_COMMENT = re.compile(
    "|".join(
        (
            r'"""(?:[^"\\]|\\[\s\S]|""?(?!"))*"*',
            r"'''(?:[^']|''?(?!'))*'*",
            r'"(?:[^"\\\n]|\\.)*"?',
            r"'[^'\n]*'?",
            "#.*",
        )
    )
)


def load(text: str, fix: str, path: KeyPath = ()) -> dict[str, Any]:
    """TOML text as plain data. `fix` is the advice for text that is not TOML. Raises `SpecError`."""
    # tomllib takes quadratic time over the parts of a key, wherever that stands and however they are quoted.
    words = re.split(r"[=,\n]", _STRING_OR_COMMENT.sub("", text))
    if any(word.count(".") >= MAX_DEPTH for word in words):
        refuse(path, f"a key has more than {MAX_DEPTH} parts; check its dots")
    try:
        data: dict[str, Any] = from_python(tomllib.loads(text), path)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = "it is nested too deep" if isinstance(error, RecursionError) else error
        hint = "replace its no-break spaces" if "\xa0" in text else fix
        refuse(path, f"not valid TOML ({cause}); {hint}")
    except ValueError:
        refuse(path, f"it {TOO_LARGE}")
    return data

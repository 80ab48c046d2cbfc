import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from gpu_fabric.formats import toml_text
from gpu_fabric.problems import SpecError

DOTS = "a." * 100


@pytest.mark.parametrize("part", ["a.", "a\t. ", '"a/b=,#".', "'a\\'.", '"\\"".', '"".', "'\"'."])
@pytest.mark.parametrize(
    "place",
    [
        "KEY = 1",
        "[KEY]",
        "[[ KEY ]]",
        "x = {KEY = 1}",
        "x = [{y = 1.5, z = {KEY = 1}}]",
        'x = {y = """a"\n#"""", KEY = 1}',
        "x = {y = '''a'\n#''''', KEY = 1}",
        'x = {y = "\\\\", KEY = 1}',
        "# it's\nx = {KEY = 1}",
    ],
)
def test_a_key_of_too_many_parts_never_reaches_the_parser(place, part, monkeypatch):
    text = place.replace("KEY", part * 40 + "z")
    assert tomllib.loads(text)
    monkeypatch.delattr(tomllib, "loads")
    with pytest.raises(SpecError, match="a key has more than 32 parts"):
        toml_text.load(text, "")


@pytest.mark.parametrize(
    "text",
    [
        f'x = "{DOTS}"',
        f"x = '''\n{DOTS}\n'''",
        f'x = """\\\n""{DOTS}\\"""{DOTS}"""',
        f'"{DOTS}" = 1 # {DOTS}',
        f"x = [{'1.5, ' * 100}]",
        "a." * 31 + "a = 1.5",
    ],
)
def test_other_dots_are_not_counted(text):
    assert toml_text.load(text, "") == tomllib.loads(text)


@given(st.lists(st.sampled_from([DOTS, '"', "'", "\\", "\n", "#", "="])).map("".join), st.booleans())
def test_any_text_may_be_a_key_or_a_value(text, multiline):
    assert toml_text.load(tomli_w.dumps({text: text}, multiline_strings=multiline), "") == {text: text}

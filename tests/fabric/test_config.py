import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_fabric.fabric import config

SHIPPED = """\
# Description: FABRIC_MODE=1 is shared
FABRIC_MODE=0
FABRIC_MODE_RESTART=0

UNIX_SOCKET_PATH=
FM_CMD_UNIX_SOCKET_PATH=
"""


def test_only_whole_keys_change():
    edited = config.edit(SHIPPED, {"FABRIC_MODE": "1", "UNIX_SOCKET_PATH": "/a"})
    assert edited == SHIPPED.replace("\nFABRIC_MODE=0", "\nFABRIC_MODE=1").replace(
        "\nUNIX_SOCKET_PATH=", "\nUNIX_SOCKET_PATH=/a"
    )


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ("\ufeffFABRIC_MODE=0\r\nA=b\r\n", "\ufeffFABRIC_MODE=1\r\nA=b\r\nLOG_LEVEL=2\r\n"),
        ("  fabric_mode = 0\nA=b", "FABRIC_MODE=1\nA=b\nLOG_LEVEL=2\n"),
        ("FABRIC_MODE=0\nFABRIC_MODE=2\n", "FABRIC_MODE=1\nFABRIC_MODE=1\nLOG_LEVEL=2\n"),
        ("#FABRIC_MODE=0\n", "#FABRIC_MODE=0\nFABRIC_MODE=1\nLOG_LEVEL=2\n"),
        ("", "FABRIC_MODE=1\nLOG_LEVEL=2\n"),
    ],
)
def test_files_as_people_save_them(saved, expected):
    assert config.edit(saved, {"FABRIC_MODE": "1", "LOG_LEVEL": "2"}) == expected


_keys = st.sampled_from(["FABRIC_MODE", "FABRIC_MODE_RESTART", "UNIX_SOCKET_PATH", "FM_CMD_UNIX_SOCKET_PATH"])
_values = st.text("01/\\&|$#=a", max_size=5)
_lines = st.one_of(st.builds("{}={}".format, _keys, _values), st.builds("# {}=1".format, _keys), st.just(""))


@given(st.lists(_lines), st.sampled_from(["\n", "\r\n"]), st.dictionaries(_keys, st.none() | _values))
def test_an_edit_sets_its_keys_and_keeps_every_other_line(lines, newline, changes):
    text = "".join(line + newline for line in lines)
    edited = config.edit(text, changes)

    def others(content):
        return [line for line in content.splitlines(keepends=True) if line.split("=")[0] not in changes]

    assert config.parse(edited) == {k: v for k, v in (config.parse(text) | changes).items() if v is not None}
    assert others(edited) == others(text)
    assert config.edit(edited, changes) == edited

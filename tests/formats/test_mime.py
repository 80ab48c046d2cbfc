from email.message import Message

import pytest

from gpu_fabric.formats import mime
from gpu_fabric.problems import SpecError

MULTIPART = 'Content-Type: multipart/mixed; boundary="b"'


def script(headers):
    return f"Content-Type: text/x-shellscript\n{headers}\n\n#!/bin/sh\n"


@pytest.mark.parametrize("parameters", ['; a="' + ";" * 1000, ";\n a=1" * 200], ids=["quoted", "folded"])
def test_a_long_content_type_is_refused_before_its_parameters_are_read(parameters, monkeypatch):
    monkeypatch.delattr(Message, "get_param")
    with pytest.raises(SpecError, match="Content-Type has over 998 characters"):
        mime.split(f"{MULTIPART}{parameters}\n\n--b\n\na\n--b--\n")


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        (f"{MULTIPART}\n\n" + "--b\n\na\n" * 65 + "--b--\n", "more than 64 MIME parts"),
        ("Content-Type: message/rfc822\r\r" * 2000 + "\n", "more than 64 MIME parts"),
        (script("X: \xe9\n" * 11_000), "headers have over 32 KiB"),
        (script("Content-Disposition: \xe9" + "(" * 900), "Content-Disposition is malformed"),
        (script("Content-Disposition: \xe9; a*"), "Content-Disposition is malformed"),
    ],
    ids=["parts without a type", "nested", "many headers", "nested comments", "cut short"],
)
def test_what_is_past_a_limit_or_breaks_the_parser_is_refused(text, saying):
    with pytest.raises(SpecError, match=saying):
        mime.split(text)


def test_the_most_parts_with_the_usual_headers_are_read():
    part = script(f'MIME-Version: 1.0\nContent-Disposition: attachment; filename="{"a" * 255}"')
    assert len(mime.split(f"{MULTIPART}\n\n" + f"--b\n{part}" * 64 + "--b--\n")) == 64

import pytest

from gpu_fabric.formats.encoding import decode_text
from gpu_fabric.problems import SpecError

TEXT = "image: caf\xe9\n"


@pytest.mark.parametrize("mark", ["", "\ufeff", "\ufeff\ufeff"], ids=["bare", "marked", "marked twice"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_gives_the_same_text(encoding, mark):
    assert decode_text((mark + TEXT).encode(encoding)) == TEXT


def test_an_end_of_file_mark_is_dropped_and_an_empty_file_is_empty():
    assert decode_text(f"{TEXT}\x1a".encode()) == TEXT
    assert decode_text(b"") == ""


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(SpecError, match=r"line 2 is not UTF-8.*save the file as UTF-8"):
        decode_text(f"# mine\n{TEXT}".encode("latin-1"))

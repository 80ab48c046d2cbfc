import pytest

from gpu_fabric.pci import normalize_address, normalize_id


@pytest.mark.parametrize("text", ["0000:1b:00.0", "1b:00.0", "00000000:1B:00.0", " 0000:1B:00.0\r\n", "\ufeff1b:00.0"])
def test_addresses_as_people_paste_them(text):
    assert normalize_address(text) == "0000:1b:00.0"


def test_long_domains_and_ids():
    assert normalize_address("00010000:00:05.0") == "10000:00:05.0"
    assert normalize_id("[10DE:2330]") == normalize_id("0x10de:0x2330") == "10de:2330"

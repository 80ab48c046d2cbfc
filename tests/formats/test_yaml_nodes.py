import pytest

from gpu_fabric.formats.yaml_nodes import Walker
from gpu_fabric.problems import SpecError


def test_of_merged_mappings_the_first_wins_and_own_keys_win_over_all():
    text = "<<: [{a: 1, b: 1}, {b: 2, c: 2}]\n<<: {c: 3, d: 3}\na: own\n"
    assert Walker().documents(text) == [{"a": "own", "b": "1", "c": "2", "d": "3"}]


@pytest.mark.parametrize("text", ['// ours\n{\n  "a": 1\n}', '{\n\t// ours\n\t"a": 1\n}'])
def test_a_comment_in_json_is_named(text):
    with pytest.raises(SpecError, match="remove the // comments"):
        Walker().documents(text)


@pytest.mark.parametrize("pasted", ["hostname:\xa0gpu-1", "-\xa0item"])
def test_a_no_break_space_that_would_turn_a_key_or_item_into_text_is_refused(pasted):
    with pytest.raises(SpecError, match=r"network: line 2 .*no-break spaces"):
        Walker().documents(f"network:\n  {pasted}\n")
    assert Walker().documents(f"a: '{pasted}'\nb: 10\xa0kg") == [{"a": pasted, "b": "10\xa0kg"}]

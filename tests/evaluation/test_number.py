import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenkiln.evaluation.scorers.number import number_in


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (
            1000,
            ["1,000", "1000.0", "$1000", "It costs $1,000.00.", "1e3", r"\boxed{1{,}000} in 2 days", "#### 1000\nor 3"],
        ),
        (-5, ["-5", "x = \u22125.", "-$5", "$-5", "(-5)"]),
        (5, ["5", "3-5", "2, 3, 5", "2,3,5", "10 - 5", "5%"]),
        (Fraction(1, 2), ["1/2", ".5", "0.50", r"\frac{1}{2}"]),
        (None, ["", "none", "..."]),
    ],
)
def test_spellings(value, texts):
    assert [number_in(text) for text in texts] == [value] * len(texts)


@given(st.integers(-(10**25), 10**25), st.sampled_from(["{}", "{:,}", "So 3 + 4 gives {:,}.", "**{}.00**"]))
def test_any_whole_number_is_read_exactly(value, form):
    assert number_in(form.format(value)) == value


def test_every_gsm8k_answer(shared):
    answers = [json.loads(line)["answer"] for line in (shared / "eval/gsm8k_test.jsonl").read_bytes().splitlines()]
    assert [number_in(text) for text in answers] == [int(text.split("####")[1].replace(",", "")) for text in answers]

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenkiln.evaluation.scorers.number import gold_number, number_in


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
        (Fraction(-5, 2), ["-2 1/2", r"-2\frac{1}{2}", r"\boxed{x = -2.5}"]),
        (21, ["#### Step 1\nIt is 21.", "#### 1. Add\n21", "#### **21** dollars for 2", r"\boxed{21 \text{ cm}^2}"]),
        (21, [r"21^\circ", "21 m^2", "Total: 21"]),
        (None, ["", "none", "...", r"\boxed{2\sqrt{3}}", "x^2", "9:30", r"\frac{\pi}{2}", "2π", r"\boxed{(2, 7)}"]),
    ],
)
def test_spellings(value, texts):
    assert [number_in(text) for text in texts] == [value] * len(texts)


def test_a_gold_answer_is_one_number_or_a_solution():
    assert {gold_number(text) for text in ("(2, 7)", "3-5", "4:30", r"2\sqrt{3}", "x^2")} == {None}
    assert {gold_number(text) for text in ("$7.00", "3 + 4 = 7", "3 and 4 make 7", "3, 4\n#### 7")} == {7}


@given(st.integers(-(10**25), 10**25), st.sampled_from(["{}", "{:,}", "So 3 + 4 gives {:,}.", "**{}.00**"]))
def test_any_whole_number_is_read_exactly(value, form):
    assert number_in(form.format(value)) == value


def test_every_gsm8k_answer(shared):
    answers = [json.loads(line)["answer"] for line in (shared / "eval/gsm8k_test.jsonl").read_bytes().splitlines()]
    assert [number_in(text) for text in answers] == [int(text.split("####")[1].replace(",", "")) for text in answers]

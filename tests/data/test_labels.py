"""An answer that its row marks as bad is not trained, and an answer is not trained without its context."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.kiln import chat

from tokenkiln import KilnError

GOOD = ["Capital of Italy?Rome.<|endoftext|>"]


def labelled(good, bad, column="label"):
    return [
        {"prompt": "Capital of Italy?", "completion": "Rome.", column: good},
        {"prompt": "Capital of Italy?", "completion": "Milan.", column: bad},
    ]


def trained(kiln, rows, *arguments, **options):
    kiln.format(kiln.source(rows, *arguments, **options))
    return kiln.texts()


@pytest.mark.parametrize(
    ("good", "bad", "column"),
    [(1, 0, "label"), (1.0, -1.0, "Label"), (" Yes", "NO", "label"), (True, 0, "label"), (True, False, "is_correct")],
)
def test_a_label_that_may_be_a_verdict_or_a_class_is_refused_until_a_key_says_which(kiln, good, bad, column):
    rows = labelled(good, bad, column)
    with pytest.raises(KilnError, match=rf"row 2 as bad.*fields: \{{label: {column}\}}.*ignore_columns: \[{column}\]"):
        trained(kiln, [*rows, rows[0] | {column: "n/a"}])
    assert trained(kiln, rows, fields={"label": column}) == GOOD


def test_in_any_kind_of_file_and_across_chunks(kiln, monkeypatch):
    monkeypatch.setattr("tokenkiln.preparation.workers.CHUNK_BYTES", 10)
    pq.write_table(pa.Table.from_pylist(labelled(1, 0)), kiln.root / "a.parquet")
    kiln.write("a.csv", 'prompt;completion;label\nq;a;"1,0"\nq;b;"0,0"\n')
    for path in ("a.parquet", "a.csv"):
        with pytest.raises(KilnError, match="label has only 0 and 1"):
            kiln.format({"path": path, "format": "prompt_answer"})
    assert len(trained(kiln, labelled(1, 0) + labelled(1, 2))) == 4


def test_words_that_can_only_be_verdicts_drop_their_rows(kiln):
    words = ["FALSE", "bad", "Rejected", "thumbs down", "\N{THUMBS DOWN SIGN}", "undesirable", [False]]
    rows = labelled("good", False) + [labelled("", word)[1] for word in words]
    assert trained(kiln, rows + labelled("", "no", "kto_tag")[1:] + labelled("", 0.2, "kto_tag")[1:]) == GOOD


def test_classes_and_chosen_rows_are_not_refused(kiln):
    assert len(trained(kiln, labelled(1, 0), ignore_columns="label")) == 2
    assert len(trained(kiln, labelled(1, 1) + labelled(4, 0, "rating"))) == 4
    assert len(trained(kiln, labelled(1, 0), where="label == 0")) == 1
    classified = [{"prompt": "Is it?", "answer": f"{x.title()}.", "label": x} for x in ("yes", "no", "good", "bad")]
    assert len(trained(kiln, classified)) == 4
    assert len(trained(kiln, [{"text": "A dull film, all told.", "label": x} for x in (0, 1)], "continuation")) == 2
    with pytest.raises(KilnError, match="label has only"):
        trained(kiln, labelled(1, 0), where="label is not none")


def test_other_ways_to_reject_an_answer(kiln):
    with pytest.raises(KilnError, match='where, as in "not rejected"'):
        trained(kiln, labelled(False, True, "rejected"))
    assert trained(kiln, labelled(False, True, "rejected"), where="not rejected") == GOOD
    asked, bad = chat("Capital of Italy?", "Milan.")
    with pytest.raises(KilnError, match=r"messages.label has only 0.*weight: 0"):
        trained(kiln, [{"messages": [asked, bad | {"label": 0}]}], "messages")
    pair = {"chosen": chat("Capital of Italy?", "Rome."), "rejected": [asked, bad]}
    assert trained(kiln, [pair | {"messages": pair[side]} for side in pair], "messages") == GOOD


def test_a_context_that_no_field_reads_is_refused(kiln):
    rows = [{"instruction": "Who won?", "context": context, "output": "Ann"} for context in ("", "won", "Ann won.")]
    with pytest.raises(KilnError, match=r'row 3: its "context".*fields: \{input: context\}.*ignore_columns'):
        trained(kiln, rows, "alpaca")
    assert len(trained(kiln, rows, "alpaca", ignore_columns="context")) == 3


@pytest.mark.parametrize(
    ("good", "bad", "column"),
    [
        ({"label": True}, {"label": False}, "meta"),
        ({"judge": {"isCorrect": 1}}, {"judge": {"isCorrect": 0}}, "metadata"),
        (True, False, "correctness_math_verify"),
        ("good", "bad", "human_label"),
        ("partial", "incorrect", "verdict"),
        ("ja", "nein", "label"),
    ],
)
def test_verdicts_under_other_names_are_refused_too(kiln, good, bad, column):
    with pytest.raises(KilnError, match=rf"row 2 as bad.*ignore_columns: \[{column}\]"):
        trained(kiln, labelled(good, bad, column))
    assert len(trained(kiln, labelled(good, bad, column), ignore_columns=column)) == 2


def test_a_whole_class_is_never_dropped_as_bad(kiln):
    rows = [
        {"prompt": f"Is {n} even?", "answer": ("Yes", "No, it is odd.")[n % 2], "label": not n % 2} for n in range(4)
    ]
    with pytest.raises(KilnError, match=r"may be a class.*fields: \{label: label\}.*ignore_columns"):
        trained(kiln, rows)
    assert len(trained(kiln, rows, fields={"label": "label"})) == 2
    assert len(trained(kiln, [*rows, {"prompt": "Is 5 even?", "answer": "Yes", "label": False}])) == 2

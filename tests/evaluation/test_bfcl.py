"""Rows in the layout of the Berkeley Function Calling Leaderboard. All of them are made up here."""

import json
from itertools import permutations

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kiln import CHARS, chat

from tokenkiln import KilnError
from tokenkiln.evaluation import bfcl
from tokenkiln.evaluation.records import Prediction, TaskItem, TaskItems
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import ScoringConfig
from tokenkiln.preparation.records import Packed

ASKED = "When is the next high tide in the harbour of Oban?"
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "depth": {"type": "float"},
    "at": {"type": "tuple", "items": {"type": "float"}},
    "type": {"type": "any", "default": {"type": "dict"}},
    "boats": {"type": "array", "items": {"type": "dict", "properties": {"keel": {"type": "Boolean"}}}},
}
TIDE = {"name": "sea.tide", "parameters": {"type": "dict", "properties": PROPERTIES, "required": ["port"]}}
QUESTION = {"id": "simple_1", "question": [chat(ASKED, system="Be brief.")], "function": [TIDE]}
TRUTH = [{"sea.tide": {"port": ["Oban", "Oban, UK"], "days": ["", 1]}}]
CALL = {"name": "sea.tide", "arguments": {"port": "Oban", "days": 1}}


def prepared(kiln, rows, answers=None, name="k.json", **task):
    task |= {"answers_from": {"path": kiln.write("answers.jsonl", answers)}} if answers else {}
    path = kiln.write(name, "\n".join(map(json.dumps, rows))) if rows else name
    kiln.run(CHARS | {"tasks": {"k": {"path": path, "score": "tool_call"} | task}}, "task")
    return TaskItems(kiln.data / "tasks/k").read()


def is_right(item, *calls):
    return SCORERS["tool_call"].score(item, Prediction(text="", calls=list(calls)), ScoringConfig()).correct


def fits(listed, made):
    item = TaskItem(id="1", description="", prompt="?", groups={}, answers=[], tools=bfcl.read_functions(QUESTION))
    bfcl.add_ground_truth(item, {"ground_truth": [{"sea.tide": each} for each in listed]}, "tasks.k")
    return is_right(item, *({"name": "sea.tide", "arguments": each} for each in made))


def test_a_row_becomes_a_chat_with_tools_in_json_schema(kiln):
    row = QUESTION | {"ground_truth": TRUTH}
    as_text = {key: json.dumps(value) for key, value in row.items()}
    flat = row | {"id": "flat", "question": row["question"][0], "function": TIDE}
    properties = PROPERTIES | {
        "depth": {"type": "number"},
        "at": {"type": "array", "items": {"type": "number"}},
        "type": {"type": "string", "default": {"type": "dict"}},
        "boats": {"type": "array", "items": {"type": "object", "properties": {"keel": {"type": "boolean"}}}},
    }
    function = {"name": "sea.tide", "parameters": {"type": "object", "properties": properties, "required": ["port"]}}
    for item in prepared(kiln, [row, as_text, flat]):
        assert (item.system, item.messages, item.calls) == ("Be brief.", chat(ASKED), [CALL])
        assert item.tools == [{"type": "function", "function": function}]
        assert is_right(item, CALL | {"arguments": {"port": "Oban, UK"}})
        assert not is_right(item, CALL | {"name": "sea_tide"})


def test_the_keys_that_parquet_adds_are_not_read(kiln):
    other = {"function": [TIDE | {"name": "sea.map"}], "ground_truth": [{"sea.map": {"depth": [2.5]}}], "id": "2"}
    rows = [QUESTION | {"ground_truth": [{"sea.tide": {"port": ["Oban"], "days": [1]}}]}, QUESTION | other]
    pq.write_table(pa.Table.from_pylist(rows), kiln.root / "k.parquet")
    assert [item.calls for item in prepared(kiln, None, name="k.parquet")] == [
        [CALL],
        [{"name": "sea.map", "arguments": {"depth": 2.5}}],
    ]


@pytest.mark.parametrize(
    ("listed", "right", "wrong"),
    [
        ({"port": ["Oban", "Isle of Mull"]}, ["Oban", "isle-of-mull."], ["Mull", "", ["Oban"], None]),
        ({"days": ["", 1]}, [1], [2, "1", True, 1.0, "", None]),
        ({"depth": [3.0]}, [3, 3.0], [3.1, "3.0"]),
        ({"at": [[56.4, -5.0], ""]}, [[56.4, -5], (56.4, -5.0), []], [[-5.0, 56.4], [56.4], 56.4]),
        (
            {"boats": [[{"keel": [True, ""], "crew": [{"cook": ["Al", "Bo"], "size": 3}]}]]},
            [[{"crew": {"cook": "bo", "size": 3}}], [{"keel": True, "crew": {"cook": "Al", "size": 3}}]],
            [[], [{"keel": True}], [{"crew": {"cook": "Al"}}], [{"keel": 1, "crew": {"cook": "Al", "size": 3}}]],
        ),
    ],
)
def test_any_listed_value_is_right(listed, right, wrong):
    ((name, values),) = listed.items()
    assert [value for value in right + wrong if fits([listed], [{name: value}])] == right
    assert fits([listed], [{}]) == ("" in values)
    assert not fits([listed], [{name: right[0], "unlisted": 1}])


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1), min_size=1, max_size=4), st.lists(st.integers(0, 3), max_size=4)
)
def test_calls_are_right_if_some_order_of_them_is(listed, made):
    expected = len(made) == len(listed) and any(
        all(map(list.__contains__, listed, each)) for each in permutations(made)
    )
    assert fits([{"days": values} for values in listed], [{"days": value} for value in made]) == expected


def test_a_call_that_fits_two_gold_calls_leaves_room_for_one_that_fits_one():
    assert fits([{"days": [1, 2]}, {"days": [1]}], [{"days": 1}, {"days": 2}])


def test_answers_are_joined_by_id_and_some_categories_need_none(kiln):
    rows = [QUESTION | {"id": name} for name in ("simple_1", 2, "live_irrelevance_3-0-0", "live_relevance_4-0-0")]
    answers = [{"id": "2", "ground_truth": []}, *({"id": name, "ground_truth": TRUTH} for name in ("x", "simple_1"))]
    verdicts = [(is_right(item, CALL), is_right(item)) for item in prepared(kiln, rows, answers)]
    assert verdicts == [(True, False), (False, True), (False, True), (True, False)]
    assert "answers.jsonl" in (kiln.data / "plans/task/k.json").read_text()


@pytest.mark.parametrize(
    ("row", "answers", "task", "message"),
    [
        (QUESTION, None, {}, "no ground_truth.*answers_from"),
        (QUESTION, [{"id": "simple_2", "ground_truth": TRUTH}], {}, 'its id "simple_1"'),
        (QUESTION, [QUESTION], {}, "answers_from: answers.jsonl line 1 needs an id and a ground_truth"),
        (QUESTION, [{"id": "a", "ground_truth": []}] * 2, {}, "duplicate id"),
        (QUESTION, [{"id": "a", "ground_truth": []}], {"score": "number"}, "needs score: tool_call"),
        ({"prompt": "Hi", "answer": []}, [{"id": "a", "ground_truth": []}], {}, "only to BFCL's rows"),
        (QUESTION | {"question": [chat("A"), chat("B")], "ground_truth": TRUTH}, None, {}, "2 turns"),
        ({"question": [chat("A")], "involved_classes": ["Boat"]}, None, {}, "multi-turn or agentic"),
        (QUESTION | {"ground_truth": ["sea.tide(port='Oban')"]}, None, {}, "executable"),
        (QUESTION | {"ground_truth": [CALL]}, None, {}, "each call in its ground_truth must be"),
        (QUESTION | {"ground_truth": [{"sea.tide": {"port": "Oban"}}]}, None, {}, 'list of right values for "port"'),
        (QUESTION | {"ground_truth": [{"sea.map": {}}]}, None, {}, "not among its functions"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused(kiln, row, answers, task, message):
    with pytest.raises(KilnError, match=message):
        prepared(kiln, [row], answers, **task)


def test_a_private_tasks_questions_are_kept_from_training_and_from_its_files(kiln):
    task = {"path": kiln.write("k.jsonl", [QUESTION]), "score": "tool_call", "private": True}
    task["answers_from"] = {"path": kiln.write("answers.jsonl", [{"id": "simple_1", "ground_truth": TRUTH}])}
    source = kiln.source([{"prompt": text, "answer": " At noon."} for text in ("When is lunch?", ASKED)])
    kiln.run(CHARS | {"tasks": {"k": task}, "sources": {"s": source}, "pack": {"val_fraction": 0}})
    assert [removal.row for removal in Packed(kiln.data / "packed").removals()] == [2]
    assert not [file for file in (kiln.data / "tasks/k").iterdir() if b"Oban" in file.read_bytes()]


def test_a_private_tasks_answers_are_not_shared(kiln):
    answers = {"path": kiln.write("answers.jsonl", [{"id": "simple_1", "ground_truth": TRUTH}])}
    task = {"path": kiln.write("k.jsonl", [QUESTION]), "score": "tool_call", "answers_from": answers, "private": True}
    kiln.params(CHARS | {"tasks": {"k": task}})
    kiln.stage("configure")
    assert kiln.shell("git", "check-ignore", "answers.jsonl")
    public = task | {"path": kiln.write("other.jsonl", [QUESTION | {"note": 1}]), "private": False}
    with pytest.raises(KilnError, match=r"holds the private tasks\.k\.answers_from"):
        kiln.run(CHARS | {"tasks": {"k": task, "public": public}}, "task")

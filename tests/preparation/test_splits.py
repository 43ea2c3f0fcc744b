"""A validation set of the user's own, near copies, and documents in pieces."""

import random

import pytest
from support.kiln import CHARS, SMOL, pairs

from benchmarks.near_copies import judge


def in_split(kiln, split):
    return {source["name"]: source[split]["examples"] for source in kiln.json("packed/manifest.json")["sources"]}


def reasons(kiln):
    return [(line["source"], line["row"], line["reason"]) for line in kiln.lines("packed/removed.jsonl")]


@pytest.mark.parametrize("dedup", [True, False])
def test_a_validation_source_takes_its_copies_out_of_training(kiln, dedup):
    sources = {"s": kiln.source(pairs(50)), "dev": kiln.source(pairs(5, 48), name="dev.jsonl", use="val")}
    kiln.run(CHARS | {"sources": sources, "pack": {"val_fraction": 0.5, "dedup": dedup}})
    assert (in_split(kiln, "train"), in_split(kiln, "val")) == ({"s": 48, "dev": 0}, {"s": 0, "dev": 5})
    assert reasons(kiln) == [("s", row, "in the validation set") for row in (49, 50)]


def test_an_empty_validation_split_is_warned_of_unless_asked_for(kiln):
    for fraction, warned in [(0.0001, True), (0, False)]:
        kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(3))}, "pack": {"val_fraction": fraction}})
        assert ("validation split is empty" in kiln.stage("pack")) == warned


def test_a_near_copy_leaves_training_and_a_shared_system_prompt_makes_none(kiln):
    rng = random.Random(0)
    texts = [" ".join(f"w{rng.randrange(999)}" for _ in range(count)) for count in (100, 100, 300)]
    rows = [
        {"prompt": "Go on. ", "answer": text} for text in (texts[0], texts[0].upper() + " more", texts[1] + " more")
    ]
    sources = {
        "s": kiln.source(rows),
        "dev": kiln.source([{"prompt": "Go on. ", "answer": texts[1]}], name="dev.jsonl", use="val"),
        "long": kiln.source(pairs(9), name="long.jsonl", system=texts[2]),
    }
    kiln.run(CHARS | {"template": "chatml", "sources": sources, "pack": {"near_dedup": 0.8}})
    assert reasons(kiln) == [("s", 2, "near duplicate"), ("s", 3, "near duplicate")]
    assert in_split(kiln, "train")["long"] == 9


def words(count, seed):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(999)}" for _ in range(count))


def test_two_questions_with_one_answer_are_no_copies(kiln):
    asked = ["Is it long?", "Is it nice?", "Is it LONG?"]
    rows = [{"context": words(200, 0), "question": question, "answers": ["yes"]} for question in asked]
    rows.append({"context": "Another one.", "question": "Why?", "answers": ["So."]})
    kiln.run(
        CHARS | {"sources": {"s": kiln.source(rows, "context_qa")}, "pack": {"near_dedup": 0.8, "val_fraction": 0}}
    )
    assert ("s", 2, "near duplicate") not in reasons(kiln)
    assert in_split(kiln, "train")["s"] >= 3


def test_a_split_document_is_compared_whole(kiln):
    sources = {
        "s": kiln.source([{"text": words(400, seed)} for seed in (0, 1)], "text"),
        "dev": kiln.source([{"text": f"{words(30, 2)} {words(400, 0)}"}], "text", name="dev.jsonl", use="val"),
    }
    split = {"max_tokens": 200, "overlong": "split"}
    kiln.run(CHARS | {"sources": sources, "format": split, "pack": {"near_dedup": 0.8}})
    assert reasons(kiln) == [("s", 1, "near duplicate")] * 10
    assert in_split(kiln, "train")["s"] == 10


def test_precision_and_recall_on_real_rows(kiln, shared):
    result = judge(kiln.root, threshold=0.8, count=300, tokenizer=SMOL)
    assert min(result.precision, result.recall) >= 0.95
    assert result.copies > 30


def test_long_documents_in_pieces(kiln):
    texts = ["Short.", " ".join(f"wörd{i} 😀 漢字" for i in range(90)), "x " * 31]
    source = kiln.source([{"text": text} for text in texts], "text")
    params = {"tokenizer": SMOL, "format": {"max_tokens": 32, "overlong": "split"}, "pack": {"val_fraction": 0.3}}
    examples = kiln.format(source, **params)
    assert "".join(kiln.texts()) == "".join(f"{text}<|im_end|>" for text in texts)
    assert max(len(example.tokens) for example in examples) <= 32
    assert (len(set(examples.groups.tolist())), examples.manifest.dropped) == (3, {})
    assert "0 with faults" in kiln.cli("verify")

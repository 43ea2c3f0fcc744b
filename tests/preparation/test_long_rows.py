"""Long documents are split, what is dropped is counted in tokens, and the mix leaves the validation set alone."""

import json
import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kiln import CHARS, SMOL, chat, pairs

from tokenkiln.preparation.cutting import even_spans

EOT = "<|endoftext|>"


def words(count, seed):
    rng = random.Random(seed)
    return " ".join(f"w{rng.randrange(999)}" for _ in range(count))


def run(kiln, sources, **params):
    kiln.run(CHARS | {"sources": sources, **params}, "download tokenizer task format pack")
    return kiln.json("packed/manifest.json")


@given(st.integers(2, 3000), st.integers(3, 300))
def test_pieces_cover_a_document_and_move_only_if_they_no_longer_fit(length, room):
    tokenizer, ids = SimpleNamespace(pieces=[b"a"]), np.zeros(length, int)
    spans = list(even_spans(tokenizer, ids, 0, room))
    assert [spans[0][0], spans[-1][1]] == [0, length]
    assert all(before[1] == after[0] for before, after in pairwise(spans))
    sizes = [end - start for start, end in spans]
    assert 2 <= min(sizes) <= max(sizes) <= room
    assert list(even_spans(tokenizer, ids, 0, max(sizes))) == spans


@pytest.mark.parametrize(("max_tokens", "seq_len"), [(64, 200), (200, 64), (None, 64)])
def test_a_document_is_split_to_fit_both_limits(kiln, max_tokens, seq_len):
    texts = [words(count, count) for count in (3, 30, 300)]
    sources = {"s": kiln.source([{"text": text} for text in texts], "text")}
    packed = run(kiln, sources, format={"max_tokens": max_tokens}, pack={"seq_len": seq_len, "val_fraction": 0})
    assert "".join(kiln.texts()) == EOT.join([*texts, ""])
    assert np.diff(kiln.ws.examples("s").offsets).max() <= 64
    assert packed["splits"]["train"]["tokens"] == sum(map(len, texts)) + 3


def test_no_token_of_public_documents_is_lost(kiln, shared):
    source = {"path": shared / "web/c4_demo.jsonl", "format": "text"}
    whole = kiln.format(source, tokenizer=SMOL, format={"max_tokens": None}, pack={"strategy": "concat"})
    tokens, groups = whole.tokens.tolist(), set(whole.groups.tolist())
    pieces = kiln.format(source, tokenizer=SMOL)
    assert (pieces.tokens.tolist(), pieces.manifest.dropped, len(pieces) > 300) == (tokens, {}, True)
    assert set(pieces.groups.tolist()) == groups  # so each document stays in its split


def test_seq_len_is_in_a_sources_plan_only_where_it_matters(kiln):
    sources = {"text": kiln.source([{"text": "a"}], "text", "a.jsonl"), "pairs": kiln.source(pairs(1))}

    def plans(**pack):
        kiln.run(CHARS | {"sources": sources, "pack": pack}, "")
        return [kiln.json(f"plans/format/{name}.json") for name in sources]

    usual, shorter = plans(), plans(seq_len=512)
    assert usual == plans(seq_len=4096) == plans(seq_len=512, strategy="concat")
    assert (usual[0] == shorter[0], usual[1] == shorter[1]) == (False, True)


@pytest.mark.parametrize("params", [{}, {"tokenizer": SMOL, "template": "chat"}], ids=["characters", "smol"])
def test_a_long_continuation_is_split_too(kiln, params):
    text = words(200, 0) + (" 漢字😀" * 40 if params else "")
    source = kiln.source([{"text": text}, {"text": words(9, 1)}], "continuation", system="Go on.", instruction="")
    packed = run(kiln, {"s": source}, pack={"seq_len": 100, "dedup": False}, **params)
    examples, end = kiln.ws.examples("s"), "<|im_end|>" if params else EOT
    assert (packed["sources"][0]["dropped"], examples.manifest.dropped_tokens or {}) == ({}, {})
    marks = (
        "<|im_start|>system\nGo on.",
        "<|im_start|>user\n",
        "<|im_start|>assistant\n",
        f"{end}\n",
        "Go on.\n\n",
        end,
    )
    joined = "".join(kiln.texts()[:-1])
    for mark in marks:
        joined = joined.replace(mark, "")
    assert joined == text
    assert [runs[0].endswith(end) for runs in kiln.targets()] == [False] * (len(examples) - 2) + [True, True]
    assert len(set(examples.groups.tolist())) == 2
    assert "0 with faults" in kiln.cli("verify")


@pytest.mark.parametrize("kind", ["text", "continuation"])
def test_a_question_that_lies_across_a_cut_is_found(kiln, kind):
    question = "Why do owls hunt mostly at night?"
    rows = [{"text": f"{words(20, 0)} {question} {words(20, 0)[::-1]}"}, {"text": words(40, 1)}]
    tasks = {"k": {"path": kiln.write("task.jsonl", [{"prompt": question, "answer": "x"}])}}
    run(kiln, {"s": kiln.source(rows, kind)}, tasks=tasks, pack={"seq_len": 150, "val_fraction": 0})
    assert not any(question in text for text in kiln.texts())
    assert [(line["row"], line["reason"]) for line in kiln.lines("packed/removed.jsonl")] == [(1, "contaminated")] * 2


def test_every_drop_is_counted_in_tokens(kiln, capsys):
    rows = [{"prompt": "q", "answer": "a" * (length - 2)} for length in (10, 10, 30, 140)]
    rows += [{"prompt": "p" * 10, "answer": None}, {"prompt": "x" * 799, "answer": "", "id": "not counted"}]
    sources = {"s": kiln.source(rows, where="'x' not in prompt")}
    packed = run(kiln, sources, format={"max_tokens": 100}, pack={"seq_len": 20, "val_fraction": 0})
    assert kiln.json("formatted/s/manifest.json")["dropped_tokens"] == {
        "longer than format.max_tokens": 140,
        "empty answer": 10,
        "left out by where": 799,
    }
    assert packed["sources"][0]["dropped_tokens"] == {"duplicate": 10, "longer than pack.seq_len": 30}
    said = "".join(capsys.readouterr())
    assert "longer than format.max_tokens: 1): 150 tokens, 75.0% of its tokens" in said
    assert "left out by where: 1 (799 tokens, 80.0% of its tokens)" in said
    assert "longer than pack.seq_len: 1): 40 tokens, 80.0% of its tokens" in said

    truncating = {
        "format": {"max_tokens": 100, "overlong": "truncate"},
        "pack": {"seq_len": 30, "overlong": "truncate"},
    }
    run(kiln, sources, **truncating)
    said = capsys.readouterr().err
    assert "Truncating left out 40 tokens, 20.0%" in said
    assert "to pack.seq_len left out 70 tokens, 46.7%" in said


def test_the_turns_of_a_long_chat_that_are_never_rendered_count_too(kiln):
    source = kiln.source([{"messages": chat(*["ten chars."] * count)} for count in (2, 200)], "messages")
    dropped = kiln.format(source, format={"max_tokens": 100}).manifest.dropped_tokens
    assert dropped == {"longer than format.max_tokens": pytest.approx(2100, rel=0.02)}


@pytest.mark.parametrize("pack", [{}, {"near_dedup": 0.8}, {"strategy": "concat", "dedup": False}], ids=json.dumps)
def test_the_validation_split_keeps_its_bytes_whatever_the_mix(kiln, pack):
    texts = [words(40, seed) for seed in range(60)]
    rows = {"a": texts[:40], "b": texts[30:] + [f"{text} more" for text in texts[:30]]}
    sources = {name: kiln.source([{"text": text} for text in rows[name]], "text", f"{name}.jsonl") for name in rows}
    params, found = CHARS | {"pack": pack | {"val_fraction": 0.3}}, set()
    kiln.run(params | {"sources": sources}, "download tokenizer format")
    for a, b in [({}, {}), ({"weight": 0}, {}), ({"tokens": 500}, {"weight": 0}), ({"weight": 2.5}, {"weight": 0.1})]:
        kiln.run(params | {"sources": {"a": sources["a"] | a, "b": sources["b"] | b}}, "pack")
        found.add(tuple((kiln.data / f"packed/val{name}.bin").read_bytes() for name in ("", "_mask", "_index")))
    assert len(found) == 1


def test_a_passage_that_spells_special_tokens_loses_none(kiln):
    text = "A line.<|endoftext|>" * 40
    examples = kiln.format(kiln.source([{"text": text}], "continuation"), pack={"seq_len": 120})
    assert "truncated" not in examples.manifest.notes
    assert sum(text.count("line") for text in kiln.texts()) >= 40 - len(examples)  # a cut may part the word

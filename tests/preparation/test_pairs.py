"""Preference pairs in `format` and `pack`, and a `check` that ranks or filters answers."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import hosted
from support.kiln import CHARS, chat

from tokenkiln import KilnError
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.data.formats.converter import Converter
from tokenkiln.preparation.records import Packed

CHATML = CHARS | {"template": "chatml"}
END = "<|im_end|>"


def said(text, key="role"):
    return {"role": "assistant", "content": text} if key == "role" else {"from": "gpt", "value": text}


def pair(prompt, chosen="good", rejected="bad"):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


SHAPES = {
    "TRL, text": pair("Q"),
    "TRL, messages": pair(chat("Q"), [said("good")], [said("bad")]),
    "TRL, the prompt inside": {"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")},
    "UltraFeedback": pair("Q", chat("Q", "good"), chat("Q", "bad")) | {"messages": chat("Q", "good")},
    "LLaMA-Factory, alpaca": {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
    "LLaMA-Factory, sharegpt": {
        "conversations": [{"from": "human", "value": "Q"}],
        "chosen": said("good", "from"),
        "rejected": said("bad", "from"),
    },
    "Orca": {"Question": "Q", "Chosen": "good", "Rejected": "bad", "system": ""},
    "HH-RLHF": {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"},
    "a transcript as the prompt": pair("\n\nHuman: Q\n\nAssistant:", " good", " bad"),
    "messages with the chosen answer": {"messages": chat("Q", "good"), "chosen": "good", "rejected": "bad"},
    "JSON in cells": {"chosen": json.dumps(chat("Q", "good")), "rejected": json.dumps(chat("Q", "bad"))},
}


def test_every_shape_gives_the_same_pair(kiln):
    examples = kiln.format(kiln.source(list(SHAPES.values()), "preference"), template="chatml")
    assert (examples.manifest.dropped, examples.manifest.unread) == ({}, {})
    texts = [f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n{answer}{END}\n" for answer in ("good", "bad")]
    assert kiln.texts() == texts * len(SHAPES)
    assert kiln.targets() == [[f"good{END}"], [f"bad{END}"]] * len(SHAPES)
    assert [example.is_rejected for example in examples][:4] == [False, True, False, True]
    shown = kiln.cli("show", "s", "--limit", "1")
    assert (shown.count("row 1, chosen"), shown.count("row 1, rejected"), shown.count("⟦bad")) == (1, 1, 1)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(turns=st.lists(st.text("abc", min_size=1, max_size=2), min_size=1, max_size=5), place=st.integers(0, 2))
def test_only_the_last_answers_are_trained_wherever_the_prompt_is(turns, place):
    prompt = chat(*turns[: len(turns) - 1 + len(turns) % 2], system="S")
    inside = {name: [*prompt, said(name)] for name in ("chosen", "rejected")}
    row = [pair(prompt, "chosen", "rejected"), inside, inside | {"prompt": prompt}][place]
    chats, unread = Converter(FormattingConfig(format="preference"))(row)
    for own, name in zip(chats, inside, strict=True):
        assert [each["content"] for each in own.messages] == [each["content"] for each in inside[name]]
        assert [each for each in own.messages if each["role"] == "assistant" and each.get("weight", 1)] == [said(name)]
    assert not unread


def test_two_texts_share_their_prompt_unless_another_column_may_be_it(kiln):
    row = {"chosen": "The sky is blue.", "rejected": "The sky is black.", "id": "x1"}
    kiln.format(kiln.source([row], "preference"))
    assert kiln.targets() == [[" blue.<|endoftext|>"], [" black.<|endoftext|>"]]
    with pytest.raises(KilnError, match=r'"query" may be one. Set fields: \{prompt: query\}'):
        kiln.format(kiln.source([row | {"query": "Which colour?"}], "preference"))


def test_an_answers_system_prompt_goes_first():
    answers = ([{"role": "system", "content": "S"}, said(text)] for text in ("good", "bad"))
    chats, _ = Converter(FormattingConfig(format="preference"))(pair("Q", *answers))
    assert chats[1].messages == chat("Q", "bad", system="S")


def test_a_judge_reads_the_prompt_however_the_row_holds_it(kiln):
    inside = pair(None, chat("Q", "aaa"), chat("Q", "b"))
    rows = [inside, pair(chat("R"), "aaa"), pair(chat("T", "A", "U", system="S"), "aaa")]
    with hosted.Provider(by_length) as server:
        check = judged(server)
        check["judge"]["prompt"] = "{{ prompt }}|{{ output }}"
        kiln.format(kiln.source(rows, "preference", check=check))
        assert server.take() == ["Q|aaa", "R|aaa", "System: S\n\nUser: T\n\nAssistant: A\n\nUser: U|aaa"]


def test_a_pair_is_dropped_whole(kiln):
    rows = [
        pair("long", rejected="x" * 100),
        pair("kept"),
        pair("empty", chosen=" "),
        pair("same", "a", "a"),
        {"chosen": chat("One", "a"), "rejected": chat("Two", "b")},
        pair("broken", chosen="\ud800"),
    ]
    examples = kiln.format(kiln.source(rows, "preference"), template="chatml", format={"max_tokens": 90})
    assert examples.rows.tolist() == [2, 2]
    assert [drop.row for drop in examples.drops()] == [1, 1, 3, 4, 5, 6, 6]


def test_pairs_are_cleaned_and_split_whole_and_the_pack_holds_no_rejected_answer(kiln):
    quote = "the ferry left the harbour at dawn with twelve crates of lemons and a very tired captain on board"
    rows = [pair(f"Q{i // 2}", f"good {i}", f"bad {i}") for i in range(60)]
    rows += [rows[0], pair("Q0", "good 0", "worse"), pair("long", rejected="x" * 300), pair("leak", rejected=quote)]
    sources = {"s": kiln.source(rows, "preference")}
    tasks = {"k": {"path": kiln.write("k.jsonl", [{"prompt": quote, "answer": "yes"}])}}
    pack = {"seq_len": 200, "val_fraction": 0.3}
    kiln.run(CHATML | {"sources": sources, "tasks": tasks, "pack": pack})
    packed, examples = Packed(kiln.data / "packed"), kiln.ws.examples("s")
    assert sorted(removal.row for removal in packed.removals()) == [61, 61, 63, 63, 64, 64]
    train, val = (packed.index(split)["example"] for split in ("train", "val"))
    assert sorted([*train, *val]) == [*range(0, 120, 2)]
    assert len(val)
    assert not np.intersect1d(examples.groups[train], examples.groups[val]).size
    assert "bad" not in kiln.ws.decode(next(kiln.ws.batches("s").sequential(200))["input_ids"].ravel())
    assert "wrong" not in kiln.cli("verify")


def by_length(body):
    """A judge that scores a text by its length, and cannot make up its mind about a question mark."""
    text = hosted.asked(body)
    return hosted.completion("Hm" if "?" in text else str(min(len(text), 5)))


def judged(server, **options):
    options_of_judge = {str(number): number for number in range(1, 6)}
    entry = hosted.entry(server, prompt="{{ output }}", options=options_of_judge)
    return {"score": "judge", "judge": entry, **options}


def sampled(kiln, samples, check):
    """Format prompts whose samples are given, each once, in any order."""
    waiting = {prompt: list(texts) for prompt, texts in samples.items()}
    with hosted.Provider(lambda body: hosted.completion(waiting[hosted.asked(body)].pop()), models=["w"]) as writer:
        rows = [{"prompt": prompt, "answer": "7"} for prompt in samples]
        source = kiln.source(rows, generate=hosted.entry(writer, served_as="w", n=3), check=check)
        kiln.run(CHATML | {"sources": {"s": source}, "pack": {"val_fraction": 0}}, f"{hosted.STAGES} pack report")
    return [runs[0].removesuffix(END) for runs in kiln.targets()]


SAMPLES = {"A": ["aa", "aaaa", "a"], "B": ["b", "bb", "?"], "C": ["ccc", "ddd", "eee"]}


@pytest.mark.parametrize(
    ("check", "kept"),
    [
        ({"keep": "best"}, [4, 2, 3]),
        ({"keep": "best", "min_score": 3}, [4, 3]),
        ({}, [4, 3, 3, 3]),
        ({"keep": "pair"}, [4, 1, 2, 1]),
        ({"keep": "pair", "min_score": 3}, [4, 1]),
    ],
)
def test_a_judge_chooses_among_samples(kiln, check, kept):
    with hosted.Provider(by_length) as server:
        assert list(map(len, sampled(kiln, SAMPLES, judged(server, **check)))) == kept
        assert len(server.bodies) == 9
    manifest = kiln.ws.examples("s").manifest
    assert manifest.dropped["the judge gave no verdict"] == 1
    assert sum(manifest.dropped.values()) + manifest.examples == 9
    assert "among the best: row 1, score 4" in (kiln.data / "report/index.html").read_text()
    assert "wrong" not in kiln.cli("verify")


def test_a_right_and_a_wrong_sample_make_a_pair(kiln):
    samples = {"A": ["8", "7", "8"], "B": ["7", "7", "7"], "C": ["1", "2", "3"], "D": ["7", "", "7"]}
    assert sampled(kiln, samples, {"score": "number", "keep": "pair"}) == ["7", "8"]


def test_the_judge_is_spared_what_a_function_rejects(kiln):
    kiln.write("checks.py", "def accept(text, row):\n    return text != 'aaaa'\n")
    with hosted.Provider(by_length) as server:
        check = judged(server, keep="pair", _target_="checks.accept")
        assert sampled(kiln, {"A": SAMPLES["A"]}, check) == ["aa", "aaaa"]
        assert server.take() == ["a", "aa"]


@pytest.mark.parametrize(
    ("kind", "rows", "kept"),
    [
        ("alpaca", [{"instruction": "Q", "output": text} for text in ("a", "<think>x</think>aaaa", "skip")], [2]),
        ("text", [{"text": text} for text in ("abcde", "a", "skip")], [1]),
        ("preference", [pair("Q", "a", "bbbbb"), pair("Q", "aaaa", "b"), pair("Q", "skip")], [2, 2]),
    ],
)
def test_a_judge_filters_a_sources_own_answers(kiln, kind, rows, kept):
    with hosted.Provider(by_length) as server:
        rows = [row | {"number": number} for number, row in enumerate(rows)]
        source = kiln.source(rows, kind, check=judged(server), where="number < 2")
        kiln.params(CHATML | {"sources": {"s": source}})
        assert "judging: at most 2 of 2 answers" in kiln.cli("status")
        assert kiln.format(source, template="chatml").rows.tolist() == kept
        source["check"]["min_score"] = 1
        assert len(kiln.format(source, template="chatml")) == 2 * len(kept)
        assert len(server.bodies) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"check": {"score": "number"}}, "without generate, there is no sample"),
        ({"check": {"_target_": "a.b", "keep": "first"}}, "applies only with generate"),
        ({"check": {"keep": "best"}, "generate": {"path": "m"}}, "needs score: judge"),
        ({"check": {"keep": "pair", "score": "number"}, "generate": {"path": "m"}}, "needs two samples"),
        ({"check": {"score": "judge"}}, "score judge needs one"),
        ({"format": "preference", "train_on": "all"}, "its prompt cannot be trained"),
    ],
)
def test_mistakes_are_named(kiln, source, message):
    with pytest.raises(KilnError, match=message):
        kiln.format(kiln.source([pair("Q")]) | source)

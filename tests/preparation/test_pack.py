import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kiln import CHARS, SMOL, pairs, tree

from tokenkiln import KilnError
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.preparation.packing import best_fit, copy_runs
from tokenkiln.preparation.records import Packed


def pack(kiln, sources, extra=None, **settings):
    kiln.run(CHARS | {"sources": sources, "pack": {"seq_len": 64, "val_fraction": 0} | settings} | (extra or {}))
    assert verify_workspace(kiln.root, 0)
    return Packed(kiln.data / "packed")


def texts(kiln, packed, split="train"):
    ws = kiln.ws
    return [
        ws.decode(packed.tokens(split)[start : start + length]) for _, _, start, length in packed.index(split).tolist()
    ]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60))
def test_best_fit_equals_the_textbook_method(lengths):
    free = []
    for length in sorted(lengths, reverse=True):
        room = min((room for room in free if room >= length), default=None)
        if room is not None:
            free.remove(room)
        free.append((50 if room is None else room) - length)
    assert sorted(np.bincount(best_fit(np.array(lengths), 50), lengths)) == sorted(50 - room for room in free)


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_every_example_is_packed_once_in_a_seeded_order(kiln, monkeypatch, strategy):
    monkeypatch.setattr("tokenkiln.preparation.packing._WRITE_TOKENS", 100)
    sources = {"b": kiln.source(pairs(40)), "a": kiln.source(pairs(30, 40), name="a.jsonl")}
    packed = pack(kiln, sources, strategy=strategy)
    first, order = tree(packed.path), texts(kiln, packed)
    in_order = kiln.texts("b") + kiln.texts("a")
    assert sorted(order) == sorted(in_order)
    assert order != in_order
    assert tree(pack(kiln, sources, strategy=strategy).path) == first
    assert texts(kiln, pack(kiln, sources, strategy=strategy, seed=1)) != order
    if strategy == "concat":
        assert kiln.ws.decode(pack(kiln, sources, strategy=strategy, shuffle=False).tokens("train")) == "".join(
            in_order
        )


def test_overlong_examples(kiln):
    sources = {"s": kiln.source([{"prompt": "p" * 70, "answer": "a"}, {"prompt": "p", "answer": "a" * 70}, *pairs(1)])}
    assert pack(kiln, sources).manifest.stored()["sources"][0]["dropped"] == {"longer than pack.seq_len": 2}
    packed = pack(kiln, sources, overlong="truncate")
    assert (packed.manifest.stored()["sources"][0]["dropped"], packed.manifest.stored()["sources"][0]["truncated"]) == (
        {"no target left after truncating": 1},
        1,
    )
    assert "p" + "a" * 63 in texts(kiln, packed)
    with pytest.raises(KilnError, match="row 1 has 72 tokens"):
        pack(kiln, sources, overlong="error")


def test_weights_and_budgets(kiln):
    shares = {"more": {"weight": 2.5}, "less": {"weight": 0.5}, "none": {"weight": 0}, "budget": {"tokens": 700}}
    sources = {
        name: kiln.source(pairs(100, 100 * i), name=f"{name}.jsonl", **share)
        for i, (name, share) in enumerate(shares.items())
    }
    packed = pack(kiln, sources)
    for source, factor in zip(packed.manifest.stored()["sources"], (2.5, 0.5, 0, None), strict=True):
        wanted = 700 if factor is None else factor * kiln.ws.examples(source["name"]).manifest.tokens
        assert wanted - 40 < source["train"]["tokens"] <= wanted + 1
    assert set(Counter(packed.index("train")["example"][packed.index("train")["source"] == 0].tolist()).values()) == {
        2,
        3,
    }


def test_the_split_follows_content(kiln):
    def splits(rows, **settings):
        questions = [{"context": f"c{i}", "prompts": ["a", "b", "c"], "responses": ["x", "y", "z"]} for i in range(40)]
        sources = {
            "s": kiln.source(rows, weight=2),
            "again": kiln.source(pairs(50), name="again.jsonl"),
            "qa": kiln.source(questions, "context_qa", "qa.jsonl"),
        }
        packed = pack(kiln, sources, val_fraction=0.3, dedup=False, **settings)
        return [{text.partition("\n")[0] for text in texts(kiln, packed, split)} for split in ("train", "val")]

    train, val = splits(pairs(200))
    assert not train & val
    assert 0.2 < len(val) / 240 < 0.4
    later_train, later_val = splits(pairs(100, 200) + pairs(200), seed=5)
    assert train < later_train
    assert val < later_val


def test_duplicates_go_across_sources(kiln):
    other_mask = {"prompt": "Say 0", "answer": " twice 0 0"}
    packed = pack(kiln, {"a": kiln.source(pairs(5)), "b": kiln.source([*pairs(4, 3), other_mask], name="b.jsonl")})
    removed = sorted((entry.source, entry.row, entry.detail) for entry in packed.removals())
    assert removed == [("b", 1, "of a row 4"), ("b", 2, "of a row 5")]


BOILERPLATE = "Read the following question with great care and then give one short and complete answer to it. "
QUESTIONS = [
    "A farmer has twelve geese and buys nine more at the market in town, so how many geese has she now?",
    "What is the longest river that flows through the whole of the northern part of the old kingdom?",
    "Why do owls hunt mostly at night?",
    "猫はなぜ夜になると家の中を走り回るのでしょうか",
    "Hello there",
]


@pytest.mark.parametrize(("in_rows", "in_template"), [(BOILERPLATE, ""), ("", BOILERPLATE)], ids=["rows", "template"])
def test_decontamination_finds_quotes_and_ignores_boilerplate(kiln, in_rows, in_template):
    rows = [{"prompt": in_rows + question, "answer": "x"} for question in QUESTIONS]
    task = {"path": kiln.write("task.jsonl", rows), "prompt": in_template + "{{ prompt }}"}
    quoting = [
        "Solve: " + QUESTIONS[0].upper().replace(",", " ;\n"),
        BOILERPLATE + QUESTIONS[2][:-1],
        "問題 " + QUESTIONS[3],
    ]
    clean = [BOILERPLATE + "What is the time?", "A farmer has twelve geese and no ducks.", "Hello there"]
    sources = {"s": kiln.source([{"prompt": text, "answer": " ok"} for text in quoting + clean])}
    extra = {"tokenizer": SMOL, "template": "chat", "tasks": {"k": task}}
    removed = pack(kiln, sources, extra, seq_len=256).removals()
    assert [(entry.row, entry.detail) for entry in removed] == [
        (row, f"quotes item {item} of task k") for row, item in [(1, 1), (2, 3), (3, 4)]
    ]
    assert not pack(kiln, sources, extra, seq_len=256, decontaminate=False).removals()


@pytest.mark.parametrize(
    ("question", "quote"),
    [
        ("Почему совы охотятся в основном по ночам?", "ПОЧЕМУ СОВЫ ОХОТЯТСЯ — В ОСНОВНОМ ПО НОЧАМ"),  # noqa: RUF001
        ("Why do owls hunt mostly at night?", "Why\xa0do\u202fowls hunt most\xadly at «night»"),
        ("猫为什么在夜里,总是跑来跑去?", "猫为什么在夜里、总是「跑来跑去」。"),
        ("Où est la grande Straße de la ville?", "OU\u0300 EST LA GRANDE STRASSE DE LA VILLE"),
        ("What is 12 * 5 - 3 in all?", "What is \uff11\uff12 \u00d7 5 \u2212 3 in all"),
        ("İstanbul hangi ülkenin en kalabalık şehridir?", "İSTANBUL HANGİ ÜLKENİN EN KALABALIK ŞEHRİDİR"),  # noqa: RUF001
        ("ما هي أكبر مدينة في هذا البلد", "مَا هِيَ أَكْبَرُ مَدِينَةٍ فِي هَذَا الْبَلَدِ"),
        ("ทำไมนกฮูกจึงออกล่าเหยื่อในตอนกลางคืนเป็นส่วนใหญ่", "ถามว่า ทำไมนกฮูกจึงออกล่าเหยื่อในตอนกลางคืนเป็นส่วนใหญ่ ครับ"),
    ],
)
def test_decontamination_folds_every_script(kiln, question, quote):
    rows = [{"prompt": text, "answer": " ok"} for text in ("Déjà vu… et puis?", quote, "Совы спят днём")]
    tasks = {"k": {"path": kiln.write("task.jsonl", [{"prompt": question, "answer": "x"}])}}
    packed = pack(kiln, {"s": kiln.source(rows)}, {"tokenizer": SMOL, "tasks": tasks}, seq_len=256)
    assert [removal.row for removal in packed.removals()] == [2]


def test_a_source_missing_after_a_partial_pull_fails_the_pack(kiln):
    params = CHARS | {"sources": {"a": kiln.source(pairs(5)), "b": kiln.source(pairs(5))}}
    kiln.run(params)
    shutil.rmtree(kiln.data / "formatted/b")
    with pytest.raises(KilnError, match="formatted/b is missing"):
        kiln.run(params, "pack")


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20)), min_size=1, max_size=30))
def test_runs_are_copied(tmp_path_factory, runs):
    path, whole = tmp_path_factory.getbasetemp() / "runs.bin", np.arange(1000, 1060, dtype="<u2")
    whole.tofile(path)
    sources, lengths = np.array(runs).T
    out = np.zeros(lengths.sum(), "<u2")
    copy_runs(path, out, sources, np.cumsum(lengths) - lengths, lengths)
    assert out.tolist() == [value for start, length in runs for value in whole[start : start + length]]

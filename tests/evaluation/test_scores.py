"""Perplexity, samples, mathematics and choices."""

import math
from itertools import combinations
from statistics import fmean, stdev

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.architectures import build, plain_logits
from support.kiln import CHARS
from support.lm_eval import ROWS, by_lm_eval, write_tasks
from support.models import char_ids, digit_writer, save_tiny, scripted

from tokenkiln import KilnError
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import Outcome
from tokenkiln.evaluation.scorers.base import ScoringConfig
from tokenkiln.evaluation.statistics import mean_of, paired_difference, pass_at
from tokenkiln.evaluation.summary import summarize
from tokenkiln.pipeline.params import load_params


def run(kiln, rows, *models, only=None, **task):
    task = {"path": rows if isinstance(rows, str) else kiln.write("k.jsonl", rows)} | task
    named = {
        name: model if isinstance(model, dict) else {"path": model} for name, model in zip("mo", models, strict=False)
    }
    kiln.run(CHARS | {"tasks": {"k": task}, "models": named}, only)


def judged(texts, answer, **settings):
    item = TaskItem(id="1", description="", prompt="?", groups={}, answers=[answer])
    return summarize("k", ScoringConfig(**settings), [item], [Prediction(text=text) for text in texts], len(texts))


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.slow
def test_perplexity_is_lm_evals_rolling_one(kiln, tiny, window):
    texts = [row["text"].replace("<|endoftext|>", "").replace("Ö", "O") for row in ROWS[:6]] + [
        "x",
        "y" * 512,
        "z" * 513,
    ]
    write_tasks(kiln)
    path = kiln.write("inputs/test.jsonl", [ROWS[0] | {"text": text} for text in texts])
    run(kiln, path, tiny, score="perplexity", window=window)
    theirs, ours = by_lm_eval(kiln, tiny, "documents", max_length=window), kiln.ws.metrics("m", "k")
    for name in ("word_perplexity", "byte_perplexity", "bits_per_byte"):
        assert ours[name] == pytest.approx(theirs["results"]["documents"][f"{name},none"], rel=1e-4)
    expected = [sample["resps"][0][0] for sample in theirs["samples"]["documents"]]
    assert [record["logprob"] for record in kiln.lines("eval/m/k/records.jsonl")] == pytest.approx(expected, rel=1e-5)
    assert ours["token_perplexity"] == pytest.approx(ours["byte_perplexity"])  # a token is a character here


def test_perplexity_needs_no_prompt_and_never_prints_a_capped_number(kiln, tiny, tmp_path, capsys):
    other = save_tiny(tmp_path / "o", build(seed=1))
    run(
        kiln,
        [{"body": "ab" * 200}, {"body": ""}, {"body": "c" * 300}],
        tiny,
        other,
        score="perplexity",
        text="{{ body }}",
    )
    ids = [1, *char_ids("ab" * 200)]
    logprob = plain_logits(build(), ids)[:-1].log_softmax(1)[range(400), ids[1:]].sum().item()
    first, metrics = kiln.lines("eval/m/k/records.jsonl")[0], kiln.ws.metrics("m", "k")
    assert (first["logprob"], metrics["n"], metrics["word_perplexity"]) == (pytest.approx(logprob, rel=1e-5), 2, None)
    difference = metrics["bits_per_byte"] - kiln.ws.metrics("o", "k")["bits_per_byte"]
    assert kiln.ws.compare("m", "o", "k")["difference"] == pytest.approx(difference)
    run(kiln, [{"prompt": "a", "answer": "b" * 400}], tiny, score="likelihood", mode="raw")
    assert kiln.ws.metrics("m", "k")["perplexity"] is None
    assert "use score: perplexity" in capsys.readouterr().err
    with pytest.raises(KilnError, match="at most 512 tokens"):
        run(kiln, [{"text": "a"}], tiny, score="perplexity", window=513)


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(right, data):
    k = data.draw(st.integers(1, len(right)))
    assert pass_at(k, sum(right), len(right)) == pytest.approx(fmean(any(part) for part in combinations(right, k)))


@given(st.lists(st.tuples(st.floats(0, 9), st.floats(0, 9), st.integers(1, 99)), min_size=2, max_size=9))
def test_a_paired_difference_is_the_difference_of_the_means(rows):
    a, b = ([Outcome(str(i), False, row[side], row[2]) for i, row in enumerate(rows)] for side in (0, 1))
    assert paired_difference(a, b).difference == pytest.approx(mean_of(a).accuracy - mean_of(b).accuracy, abs=1e-9)


def test_samples_give_errors_by_item_and_do_not_depend_on_other_items(kiln, tmp_path):
    folder, rows = save_tiny(tmp_path / "m", digit_writer()), [{"prompt": f"{i}?", "answer": "2"} for i in range(30)]

    def samples(rows, **task):
        run(kiln, rows, folder, mode="raw", score="number", samples=8, **task)
        return [[each["prediction"] for each in record["samples"]] for record in kiln.lines("eval/m/k/records.jsonl")]

    texts = samples(rows)
    shares, metrics = [fmean(text.startswith("2") for text in own) for own in texts], kiln.ws.metrics("m", "k")
    assert metrics["accuracy"] == metrics["pass@1"] == pytest.approx(fmean(shares)) == pytest.approx(1 / 3, abs=0.1)
    assert (metrics["n"], metrics["stderr"]) == (30, pytest.approx(stdev(shares) / math.sqrt(30)))
    assert metrics["pass@1"] < metrics["pass@4"] < metrics["pass@8"] == fmean(share > 0 for share in shares)
    assert samples(rows[20:]) == texts[20:] != samples(rows[20:], seed=1)


def test_a_generator_is_told_how_to_sample(kiln):
    code = "def make():\n return lambda r: [{'tokens': r.encode(str(s % 2)), 'heat': r.temperature} for s in r.seeds]"
    kiln.write("coin.py", code)
    model = {"tokenizer": {"char": True}, "generator": {"_target_": "coin.make"}}
    run(kiln, [{"prompt": "?", "answer": "1"}], model, samples=32, temperature=0.5)
    metrics = kiln.ws.metrics("m", "k")
    assert (metrics["heat"], metrics["pass@32"], 0 < metrics["accuracy"] < 1) == (0.5, 1, True)


@pytest.mark.parametrize(
    ("texts", "answer", "settings", "majority"),
    [
        (["so 1,000", "1000.0", "7", "no idea", "no idea", "no idea"], "1000", {"score": "number"}, 1),
        (["3", "3", "4"], "4", {"score": "number"}, 0),
        (["3", "4"], "4", {"score": "number"}, 0.5),
        (["rome", "ROME", "Oslo", "", "", ""], "Rome", {"ignore_case": True}, 1),
        ([r"\boxed{0.5}", r"$\frac{1}{2}$", "1/2", "$3$", "$3$"], "3", {"score": "math"}, 0),
        (["", "none"], "4", {"score": "number"}, 0),
        (["2,5", "2½", "3", "3 or 4", "3 or 4"], "2.5", {"score": "number"}, 1),
        (["1e-9", "2e-9", "3e-9", "**5**", "5.0", "no idea", "no idea", "no idea"], "5", {"score": "math"}, 1),
        ([r"\boxed{1} and \boxed{3}", "3, 1", "1, 2"], "1, 2", {"score": "math"}, 0),
    ],
)
def test_the_majority_votes_by_value(texts, answer, settings, majority):
    assert judged(texts, answer, **settings).metrics["majority"] == majority


@pytest.mark.parametrize(
    ("text", "answer", "correct"),
    [
        (r"So the answer is $\boxed{\frac{1}{\sqrt{2}}}$.", r"\frac{\sqrt{2}}{2}", True),
        (r"2\sqrt{3}", "2", False),
        ("It is 2", r"2\sqrt{3}", False),
        (r"\boxed{(x+1)^2}", "x^2 + 2x + 1", True),
        ("She makes 18 dollars.", "She sells 16 - 7 = 9 eggs.\n#### 18", True),
        ("3 and 4 give 7\n#### 7", r"Adding $3$ and $4$ gives $\boxed{7}$.", True),
        ("-5", "5", False),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", True),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", True),
        (r"\boxed{even}", "even", True),
        ("", "5", False),
    ],
)
def test_math(text, answer, correct):
    assert judged([text], answer, score="math").records[0].correct is correct


@pytest.mark.parametrize(
    ("text", "answer", "warns"),
    [("-5", "5", True), ("15", "1.5", True), ("2", "-7", True), ("1,000.", "1000", False), ("Rome!", "Rome", False)],
)
def test_ignore_punctuation_warns_when_it_changes_a_number(text, answer, warns):
    assert bool(judged([text], answer, ignore_punctuation=True).warnings) is warns


def test_another_score_drops_a_presets_patterns(kiln):
    own = {"a": {}, "b": {"score": "number"}, "c": {"score": "Exact_Match"}, "d": {"score": "number", "extract": "x"}}
    kiln.params({"tasks": {name: {"preset": "gsm8k"} | task for name, task in own.items()}})
    patterns = [task.extract for task in load_params(kiln.root).tasks.values()]
    assert patterns == [patterns[0], None, patterns[0], "x"]
    assert "####" in patterns[0]


def chosen(kiln, answers, **task):
    run(
        kiln,
        [{"prompt": "?", "choices": list("wxyz"), "answer": a} for a in answers],
        only="task",
        score="choice",
        **task,
    )
    return "".join(item["answers"][0] for item in kiln.lines("tasks/k/items.jsonl"))


def test_choices_counted_from_1_are_never_silently_read_from_0(kiln, capsys):
    assert [chosen(kiln, [1, 4]), chosen(kiln, [1, 0]), chosen(kiln, ["4.0", "(b)", "2"])] == ["wz", "xw", "zxx"]
    assert [chosen(kiln, [1, 3], answer_is=way) for way in ("index", "index_from_1")] == ["xz", "wy"]
    assert not capsys.readouterr().err
    for answers in ([1, 2, 3], ["1.0", "3.0"], ["(2)", "w"]):
        with pytest.raises(KilnError, match=r"may count from 0 or from 1. Set tasks.k.answer_is"):
            chosen(kiln, answers)
    for answers, task in (([0, 4], {}), ([1, 4], {"answer_is": "index"})):
        with pytest.raises(KilnError, match=r"line 2: .*index_from_1"):
            chosen(kiln, answers, **task)
    rows = [{"prompt": "?", "choices": list(texts), "answer": number} for texts, number in (("xyz", 1), ("354", 3))]
    with pytest.raises(KilnError, match=r"line 2: .*text or its index_from_1"):
        run(kiln, rows, only="task", score="choice")


def test_mmlu_files_without_a_header(kiln, tmp_path):
    kiln.write("mmlu/test/law_test.csv", '"Which, then?",1,2,3,4,B\nAnd now?,A,C,None,007,B\n')
    kiln.write("mmlu/dev/law_dev.csv", "First?,a,b,c,d,D\n")
    task = {
        "columns": ["question", "A", "B", "C", "D", "answer"],
        "prompt": "{{ question }}\nA. {{ A }}\nB. {{ B }}\nC. {{ C }}\nD. {{ D }}\nAnswer:",
        "choices": "{{ ['A', 'B', 'C', 'D'] }}",
        "family": "{{ subtask }}",
        "fewshot_from": {"path": "mmlu/dev"},
    }
    model = save_tiny(tmp_path / "m", scripted(dict([char_ids(" B")])))
    run(kiln, "mmlu/test", model, score="choice", mode="raw", fewshot=1, **task)
    assert kiln.ws.metrics("m", "k")["by_family"] == {"law_test": 1}
    shot = "First?\nA. a\nB. b\nC. c\nD. d\nAnswer: D\n\n"
    assert (
        kiln.ws.decode(kiln.ws.prompts("m", "k")[1].input_ids)
        == f"{shot}And now?\nA. A\nB. C\nC. None\nD. 007\nAnswer:"
    )


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"score": "choice", "samples": 2}, "generates nothing"),
        ({"samples": 2, "temperature": 0}, "would be the same"),
        ({"window": 8}, "only with score: perplexity"),
        ({"score": "perplexity", "prompt": "{{ a }}"}, "whole documents"),
        ({"too_long": "truncate"}, "only with lm_eval"),
        ({"metric": "acc"}, "only with lm_eval"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(kiln, task, message):
    with pytest.raises(KilnError, match=message):
        run(kiln, [{"prompt": "?", "answer": "1"}], only="", **task)

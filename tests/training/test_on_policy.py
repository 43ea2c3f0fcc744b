"""Rounds in which a student answers its prompts, and learns from its teacher's scores for those very tokens."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.architectures import build, plain_greedy
from support.kiln import Kiln, chat
from support.models import load
from support.teachers import CHATML, Plain, as_matrix, bpe, save_teacher
from support.vllm import Vllm

from tokenkiln import KilnError
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.distill.compute import ShardMaker
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.models import local, resident
from tokenkiln.models.journal import Journal
from tokenkiln.training import loop, on_policy

ROWS = [{"prompt": f"Say {n}", "answer": f"It is {n}.", "hint": f"Hint {n}"} for n in range(5)]


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    """A random model that ends about every eighth token."""
    model = build(vocab_size=270, hidden_size=32, initializer_range=0.05, tie_word_embeddings=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[[0, 2], 0] = 0.6  # <|endoftext|> and <|im_end|>
    return save_teacher(tmp_path_factory.mktemp("student"), CHATML, model=model)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def rounds(monkeypatch):
    """For each round: its samples, their rows and the teacher's sequences, which are deleted once it has trained."""
    make, seen = on_policy.RoundMaker.make, []

    def recording(self):
        mix, logits, figures = make(self)
        rows, samples = TeacherLogits(logits["s"]), list(mix.sources[0])
        seen.append({"samples": samples, "rows": list(rows), "view": list(rows.view or ()), "mix": mix})
        return mix, logits, figures

    monkeypatch.setattr(on_policy.RoundMaker, "make", recording)
    return seen


def params(kiln, student, teacher, source=None, of_teacher=None, **options):
    settings = {"rounds": 1, "n": 2, "max_new_tokens": 8} | options.pop("on_policy", {})
    entry = {"path": student, "teacher": "t", "on_policy": settings, "args": {"max_steps": 2, "learning_rate": 1e-2}}
    return {
        "tokenizer": {"path": student},
        "sources": {"s": kiln.source(ROWS, ignore_columns="hint", **source or {})},
        "pack": {"seq_len": 128, "val_fraction": 0},
        "teachers": {
            "t": {"path": teacher, "top_k": 300, "store_dtype": "float32", "sources": []} | (of_teacher or {})
        },
        "students": {"u": entry | options},
    }


def answer_of(sample):
    return sample.tokens[sample.mask == 1].tolist()


def test_the_teacher_scores_the_very_tokens_after_its_own_prompt(kiln, student, teacher, rounds):
    kiln.run(
        params(kiln, student, teacher, {"teacher_only": {"system": "{{ hint }}"}}),
        "tokenizer download format pack logits assign train report",
    )
    plain, samples, ended = Plain(teacher), rounds[0]["samples"], []
    assert len(samples) == 10
    for sample, rows in zip(samples, rounds[0]["rows"], strict=True):
        row, answer = ROWS[sample.row - 1], answer_of(sample)
        assert sample.tokens[sample.mask == 0].tolist() == Plain(student).prompt(
            chat(row["prompt"])
        )  # without the hint
        ended.append(answer[-1] == 2)
        assert ended[-1] or (len(answer) == 8 and 0 not in answer)
        probs = plain.probs(plain.prompt(chat(row["prompt"], system=row["hint"])), answer[:-1])
        expected = plain.merged(probs, ["<|done|>", "<|endoftext|>"], "<|im_end|>")
        np.testing.assert_allclose(as_matrix(rows, 270)[rows.counts > 0], expected[rows.counts > 0], atol=1e-5)
        assert (rows.counts > 0).tolist() == [token != 4 for token in answer]  # <|done|> is merged away
    assert 0 < sum(ended) < 10
    (figures,) = kiln.json("students/u/manifest.json")["rounds"]
    assert figures["cut_off"] == pytest.approx(1 - np.mean(ended))
    assert figures["mean_tokens"] == pytest.approx(np.mean([len(answer_of(sample)) for sample in samples]))
    assert figures["kl"] > 0 and "On-policy rounds" in (kiln.data / "report/index.html").read_text()
    assert not list(kiln.data.glob(".work/resume/**/*.*"))


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_each_round_samples_from_the_round_before_and_lowers_the_kl(kiln, student, teacher, rounds, lora):
    greedy = {"n": 1, "temperature": 0}
    kiln.run(params(kiln, student, teacher, on_policy=greedy, lora=lora, divergence="reverse"))
    kiln.cli("export", "first", "--student", "u")
    kiln.run(params(kiln, student, teacher, on_policy=greedy | {"rounds": 2}, lora=lora, divergence="reverse"))
    for model, made in zip((load(student), load(kiln.root / "first")), (rounds[0], rounds[-1]), strict=True):
        sample = made["samples"][0]
        assert answer_of(sample)[:-1] == plain_greedy(
            model, sample.tokens[sample.mask == 0], len(answer_of(sample)) - 1
        )
    assert len(rounds) == 2  # the first is not repeated
    manifest = kiln.json("students/u/manifest.json")
    assert (manifest["steps"], len(manifest["rounds"])) == (4, 2)
    losses = [float(line.split(",")[1]) for line in (kiln.data / "students/u/loss.csv").read_text().split()[1:]]
    assert len(losses) == 4 and losses[1] < losses[0]


def test_a_served_teacher_with_another_tokenizer_gets_the_samples_very_bytes(kiln, student, tmp_path, rounds):
    teacher = save_teacher(tmp_path / "m", backend=bpe(290, ["<|endoftext|>", "<|turn|>", "<|done|>"]))
    with Vllm(load(teacher), max_logprobs=300) as server:
        kiln.run(
            params(
                kiln, student, teacher, of_teacher={"engine": "vllm", "served_as": "tiny", "url": f"{server.url}/v1"}
            )
        )
    theirs, ours = Plain(teacher).tokenizer, Plain(student).tokenizer
    for sample, sequence in zip(rounds[0]["samples"], rounds[0]["view"], strict=True):
        text = "".join(ours.convert_ids_to_tokens(answer_of(sample))).removesuffix("<|im_end|>")
        assert "".join(theirs.convert_ids_to_tokens(answer_of(sequence))).removesuffix("<|done|>") == text
    assert kiln.json("students/u/manifest.json")["teaching"]["share"] > 0.8


def test_a_source_without_a_teacher_keeps_its_own_answers(kiln, student, teacher, rounds):
    both = params(kiln, student, teacher)
    both["sources"]["plain"] = kiln.source([{"text": "The kiln dries the clay."}], "text", "plain.jsonl")
    with pytest.raises(KilnError, match=r"sources.plain has no prompts to answer"):
        kiln.run(both)
    both["students"]["u"]["teacher"] = {"s": "t"}
    kiln.run(both)
    assert np.bincount(rounds[0]["mix"].index("train")["source"]).tolist() == [10, 1]


@pytest.mark.parametrize(
    ("kind", "rows"),
    [
        ("prompt_answer", [{"prompt": "Say 1"}, {"prompt": "Say it, since the old kiln dries its wet clay slowly"}]),
        ("messages", [{"messages": chat("Hi", "Yes?", "Say 1")}]),
    ],
)
def test_a_source_may_have_only_prompts_and_no_one_else_trains_on_it(kiln, student, teacher, rounds, kind, rows):
    settings = params(kiln, student, teacher, of_teacher={"sources": None})
    settings["sources"]["s"] = kiln.source(rows, kind)
    quiz = kiln.write("quiz.jsonl", [{"prompt": "Say it, since the old kiln dries its wet clay slowly", "answer": "a"}])
    kiln.run(
        settings | {"tasks": {"k": {"path": quiz, "max_new_tokens": 2}}},
        "tokenizer download format task pack logits assign train",
    )
    assert (len(kiln.ws.dataset("train")), len(kiln.ws.teacher("t", "s"))) == (0, 0)
    prompts = {kiln.ws.decode(sample.tokens[sample.mask == 0]) for sample in rounds[0]["samples"]}
    assert prompts == {kiln.ws.decode(Plain(student).prompt(rows[0].get("messages", chat("Say 1"))))}
    assert verify_workspace(kiln.root, 0)


def test_the_report_points_at_a_round_whose_samples_are_mostly_cut_off(kiln, student, teacher):
    settings = params(kiln, student, teacher, on_policy={"max_new_tokens": 1})
    kiln.run(settings, "tokenizer download format pack logits assign train report")
    assert "of the samples of round 1 were cut off" in (kiln.data / "report/index.html").read_text()


def test_one_model_is_loaded_at_a_time(kiln, student, teacher, monkeypatch):
    def alone(load):
        return lambda *given: pytest.fail("two models are loaded") if resident.holds_model() else load(*given)

    monkeypatch.setattr(local, "load_weights", alone(local.load_weights))
    monkeypatch.setattr("tokenkiln.training.student.load_weights", alone(local.load_weights))
    with resident.keeping_models():
        kiln.run(params(kiln, student, teacher, on_policy={"rounds": 2}))
    assert kiln.json("students/u/manifest.json")["steps"] == 4


def test_a_kill_loses_no_sample_no_row_and_no_finished_round(kiln, student, teacher, monkeypatch):
    other, calls = Kiln.create(kiln.root.with_name("other")), {"sample": 0, "shard": 0, "fit": 0}
    other.run(params(other, student, teacher, on_policy={"rounds": 2}))
    whole, settings = (
        load_file(other.data / "students/u/model/model.safetensors"),
        params(kiln, student, teacher, on_policy={"rounds": 2}),
    )

    def dying(owner, name, kind, at):
        usual = getattr(owner, name)

        def counted(*given):
            calls[kind] += 1
            if calls[kind] == at:
                raise KeyboardInterrupt
            return usual(*given)

        monkeypatch.setattr(owner, name, counted)

    dying(Journal, "add", "sample", 14)
    dying(ShardMaker, "submit", "shard", 2)
    dying(loop, "_train_on", "fit", 2)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            kiln.run(settings)
    kiln.run(settings)
    assert calls == {"sample": 21, "shard": 3, "fit": 3}  # each of them once more, for the call that was killed
    torch.testing.assert_close(load_file(kiln.data / "students/u/model/model.safetensors"), whole)

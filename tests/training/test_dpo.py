"""`loss: dpo`, against TRL's DPOTrainer on the same pairs."""

import csv
import math

import datasets
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.architectures import build, plain_logits
from support.judges import judge
from support.kiln import CHARS, pairs
from support.models import digit_writer, load, save_tiny
from support.team import edit, teammate
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from tokenkiln import KilnError
from tokenkiln.training import chunked_loss
from tokenkiln.training.dpo import PairObjective
from tokenkiln.training.pair_trainer import PairTrainer

SGD = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}


def preferences(count):
    return [
        {"prompt": f"Say {i}{'!' * (i % 5)}:", "chosen": f" yes {i}", "rejected": f" no{'.' * (i % 4)}"}
        for i in range(count)
    ]


def params(kiln, students, count=9, val_fraction=0):
    sources = {"p": kiln.source(preferences(count), "preference")}
    return CHARS | {"sources": sources, "pack": {"seq_len": 60, "val_fraction": val_fraction}, "students": students}


def student(path, steps=2, **options):
    return {"path": path, "loss": "dpo", "args": SGD | {"max_steps": steps} | options.pop("args", {}), **options}


def curve(kiln, name, of="u"):
    with (kiln.data / "students" / of / f"{name}.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def weights(kiln, of="u"):
    return load_file(kiln.data / "students" / of / "model/model.safetensors")


@pytest.fixture
def computed(monkeypatch):
    """How many answers the reference is computed for, in each pass."""
    logprobs, counts = PairTrainer._logprobs, []
    monkeypatch.setattr(
        PairTrainer,
        "_logprobs",
        lambda own, data, rows: counts.append(sum(map(len, rows))) or logprobs(own, data, rows),
    )
    return counts


def test_the_known_value():
    batch = {
        "labels": torch.tensor([[-100, 1, -100, 1]]),
        "answer_of_token": torch.tensor([[0, 0, 1, 1]]),
        "reference": torch.tensor([-11.0, -13.0]),
    }
    assert PairObjective(batch, 0.1)(torch.tensor([10.0, 14.0])).item() == pytest.approx(0.59814, abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "alibi", "whole logits"])
def test_losses_and_weights_equal_trls(kiln, tmp_path, monkeypatch, kind):
    if kind == "whole logits":
        monkeypatch.setattr(chunked_loss, "_learn_transform", lambda model: None)
    monkeypatch.setitem(chunked_loss.CELLS, "cpu", 1000)  # an answer lies across chunks
    path = save_tiny(tmp_path / "m", build("llama" if kind == "whole logits" else kind))
    kiln.run(params(kiln, {"u": student(path, steps=3, beta=0.3)}))
    config = DPOConfig(
        str(tmp_path / "trl"),
        beta=0.3,
        max_steps=3,
        per_device_train_batch_size=9,
        precompute_ref_log_probs=True,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to="none",
        save_strategy="no",
        **SGD,
    )
    model = type(load(path)).from_pretrained(path, attn_implementation="eager")
    data = datasets.Dataset.from_list(preferences(9))
    trl = DPOTrainer(model, args=config, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(path))
    trl.train()
    theirs = [entry for entry in trl.state.log_history if "loss" in entry]
    assert curve(kiln, "loss") == pytest.approx([entry["loss"] for entry in theirs], abs=1e-4)
    assert curve(kiln, "margin") == pytest.approx([entry["rewards/margins"] for entry in theirs], abs=1e-3)
    assert curve(kiln, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert curve(kiln, "loss")[2] < 0.6
    for name, weight in weights(kiln).items():
        torch.testing.assert_close(weight, model.state_dict()[name], atol=1e-4, rtol=1e-4)


def test_the_prompt_is_computed_once_and_dropout_is_off(kiln, tmp_path, monkeypatch):
    forward, sizes = chunked_loss._forward, []

    def counting(model, batch, **options):
        sizes.append(batch["node_ids"].numel() if model.training else 0)
        return forward(model, batch, **options)

    monkeypatch.setattr(chunked_loss, "_forward", counting)
    path = save_tiny(tmp_path / "m", build("gpt2", attn_pdrop=0.5, resid_pdrop=0.5))
    kiln.run(params(kiln, {"u": student(path, steps=1)}, count=1))
    assert sum(sizes) == len("Say 0: ") + len("yes 0$") + len("no$")
    assert curve(kiln, "loss") == pytest.approx([math.log(2)], abs=1e-5)
    assert kiln.json("students/u/model/config.json")["attn_pdrop"] == 0.5


def test_pairs_that_share_their_chosen_answer_are_all_trained(kiln, tiny):
    rows = [{"prompt": "Q", "chosen": "a", "rejected": text} for text in "bcc"]
    kiln.run(params(kiln, {"u": student(tiny, steps=1)}) | {"sources": {"p": kiln.source(rows, "preference")}})
    assert kiln.json("assigned/u/manifest.json")["mixes"]["u"]["layout"]["splits"]["train"]["examples"] == 4
    assert len(kiln.ws.dataset(packed=False)) == 1


def test_a_first_loss_that_is_not_ln_2_stops_the_run(kiln, tiny):
    with pytest.raises(KilnError, match=r"students.u: its first loss is \d.*must be ln 2"):
        kiln.run(params(kiln, {"u": student(tiny, args={"neftune_noise_alpha": 50})}))


def test_the_reference_is_the_earlier_student_and_is_computed_once(kiln, tiny, computed):
    first = {"path": tiny, "sources": ["chats"], "args": SGD | {"max_steps": 1}}
    second = {"from": "first", "loss": "dpo", "lora": {"r": 2, "lora_dropout": 0.5}, "args": {"max_steps": 1}}
    both = params(kiln, {"first": first, "u": second})
    both["sources"]["chats"] = kiln.source(pairs(5), name="chats.jsonl")
    kiln.run(both)
    start, examples = load(kiln.data / "students/first/model"), kiln.ws.examples("p")
    expected = []
    for example in examples:
        at = np.flatnonzero(example.mask)
        logprobs = plain_logits(start, example.tokens)[at - 1].log_softmax(1)
        expected.append(logprobs[range(len(at)), example.tokens[at].tolist()].sum().item())
    assert [line["logprob"] for line in kiln.lines("students/u/reference.jsonl")] == pytest.approx(expected, abs=1e-4)
    assert curve(kiln, "loss") == pytest.approx([math.log(2)], abs=1e-5)
    both["sources"]["p"] = kiln.source(preferences(10), "preference")
    both["students"]["v"] = second | {"beta": 0.5}
    kiln.run(both)
    assert computed == [18, 2]
    assert not list(kiln.data.glob(".work/resume/*"))


def test_held_out_accuracy_rises_from_a_half(kiln, tiny):
    kiln.run(params(kiln, {"u": student(tiny, steps=4), "base": student(tiny, steps=0)}, 40, 0.25))
    kiln.stage("report")
    accuracy, metrics = curve(kiln, "val_accuracy"), kiln.json("students/u/metrics.json")
    assert (accuracy[0], accuracy[-1], metrics["val_accuracy"]) == (0.5, 1, 1)
    assert metrics["val_margin"] > 0
    assert "Held-out preference pairs" in (kiln.data / "report/index.html").read_text()
    data, model = kiln.ws.dataset("val", packed=False), load(kiln.data / "students/u/model")
    losses = [model(item["input_ids"][None], labels=item["labels"][None]).loss.item() for item in data]
    counts = [int((item["labels"] >= 0).sum()) for item in data]
    assert metrics["val_loss"] == pytest.approx(
        sum(a * b for a, b in zip(losses, counts, strict=True)) / sum(counts), 1e-4
    )


@pytest.mark.slow
def test_two_processes_train_as_one(kiln, tiny):
    students = {"u": student(tiny, rows_per_step=2, steps=3)}
    kiln.run(params(kiln, students, 12, 0.25))
    alone, margin = weights(kiln), kiln.json("students/u/metrics.json")["val_margin"]
    (kiln.data / "students/u/reference.jsonl").unlink()
    kiln.run(params(kiln, students, 12, 0.25) | {"runtime": {"train_processes": 2}})
    torch.testing.assert_close(weights(kiln), alone, atol=1e-5, rtol=1e-4)
    assert kiln.json("students/u/metrics.json")["val_margin"] == pytest.approx(margin, abs=1e-4)


@pytest.mark.slow
def test_one_run_samples_judges_pairs_trains_and_scores(kiln, tiny, tmp_path, computed):
    writer = save_tiny(tmp_path / "w", digit_writer())
    generate = {"path": writer, "n": 4, "mode": "raw", "max_new_tokens": 8}
    check = {"score": "judge", "judge": judge(tiny), "keep": "pair"}
    sources = {"s": kiln.source([{"prompt": f"{i}?"} for i in range(8)], generate=generate, check=check)}
    tasks = {"k": {"path": kiln.write("k.jsonl", [{"prompt": "x?"}]), "score": "judge", "judge": judge(tiny)}}
    students = {"u": student(writer, steps=1, args={"learning_rate": 1e-3})}
    kiln.params(CHARS | {"sources": sources, "tasks": tasks, "students": students, "pack": {"val_fraction": 0.3}})
    assert {"generate@s", "format@s", "train@u", "score_student@u", "report"} <= kiln.repro()
    assert 1 <= kiln.ws.metrics("u", "k")["score"] <= 5
    assert "wrong" not in kiln.cli("verify")
    other = teammate(kiln, tmp_path)
    computed.clear()
    edit(other, lambda own: own["students"]["u"].update(beta=0.2))
    assert "train@u" in other.repro("train", pull=True)
    assert not computed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": ["chats"]}, "loss dpo learns from pairs, and chats has none"),
        ({"teacher": "t"}, "the reference is the model that it starts as"),
        ({"beta": 0}, "must be above 0"),
    ],
)
def test_mistakes_are_named(kiln, tiny, options, message):
    both = params(kiln, {"u": student(tiny, **options)}) | {"teachers": {"t": {"path": tiny}}}
    both["sources"]["chats"] = kiln.source(pairs(5), name="chats.jsonl")
    with pytest.raises(KilnError, match=message):
        kiln.run(both)

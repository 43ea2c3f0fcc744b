import json
import pickle

import datasets
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.architectures import VOCAB, build, plain_logits
from support.kiln import CHARS, pairs
from support.models import load, save_tiny
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoTokenizer

from tokenkiln import KilnError, distillation_loss
from tokenkiln.loading.export import EXPORTERS
from tokenkiln.loading.export.base import Selection
from tokenkiln.loading.export.writer import write_dataset
from tokenkiln.loading.loss import sparse_kl, target_losses
from tokenkiln.stages.train.trainer import DistillingTrainer, isolates_packed_examples
from tokenkiln.util.files import file_sha256


def prepare(kiln, tiny, pack=None, teacher=None, **extra):
    sources = {"a": kiln.source(pairs(20)), "b": kiln.source(pairs(6, 100), name="b.jsonl")}
    teachers = {"t": {"path": tiny, "top_k": 8, "store_dtype": "float32"} | (teacher or {})}
    kiln.run(
        CHARS
        | {"sources": sources, "pack": {"seq_len": 80, "val_fraction": 0} | (pack or {}), "teachers": teachers}
        | extra
    )
    return kiln.ws


def loss_one_at_a_time(model, ws):
    examples = [example for name in "ab" for example in ws.examples(name)]
    logits = torch.cat([plain_logits(model, e.tokens)[np.flatnonzero(e.mask) - 1] for e in examples])
    return cross_entropy(
        logits, torch.tensor(np.concatenate([e.tokens[e.mask == 1] for e in examples]).astype(int))
    ).item()


@pytest.mark.parametrize("name", ["llama", "gpt2", "sliding", "gemma2", "alibi", "recurrent"])
def test_a_packed_batchs_loss_equals_its_examples_one_at_a_time(kiln, tiny, name):
    ws, model = prepare(kiln, tiny), build(name)
    expected, isolates = pytest.approx(loss_one_at_a_time(model, ws), abs=1e-4), isolates_packed_examples(model)
    assert isolates == (name not in ("alibi", "recurrent"))
    rows, single = ws.dataset("train"), ws.dataset("train", packed=False)
    assert model(**rows.collate(list(rows), unpack=not isolates)).loss.item() == expected
    assert model(**single.collate(list(single))).loss.item() == expected


@pytest.mark.parametrize(
    ("pack", "teacher"),
    [
        ({}, {}),
        ({"seq_len": 20, "overlong": "truncate"}, {"min_prob": 0.05}),
        ({}, {"positions": "all", "sources": ["a"], "limit": 9, "temperature": 2}),
    ],
)
@pytest.mark.parametrize(("shift", "unpack"), [(False, False), (True, False), (False, True)])
def test_the_teacher_itself_has_no_kl(kiln, tiny, pack, teacher, shift, unpack):
    data = prepare(kiln, tiny, pack, teacher).dataset("train", "t", shift_labels=shift)
    batch = data.collate(list(data), unpack)
    logits = build()(**{key: value for key, value in batch.items() if key != "labels"}).logits
    _, covered, kl = target_losses(logits, batch)
    assert kl.abs().max() < 1e-4
    first_nine = kiln.ws.examples("a").mask[: kiln.ws.examples("a").offsets[9]].sum()
    assert covered.sum() == (first_nine if "limit" in teacher else len(covered))
    assert target_losses(logits.roll(1, 1), batch)[2].mean() > 0.1


def test_concat_rows_cut_examples_but_keep_their_teacher_rows(kiln, tiny):
    ws = prepare(kiln, tiny, {"strategy": "concat", "seq_len": 9, "shuffle": False})
    items = list(ws.dataset("train", "t"))
    mask = np.concatenate([ws.examples(name).mask for name in "ab"]) == 1
    kept = np.flatnonzero(mask) % 9 != 0  # a row's first token has nothing before it
    assert torch.cat([item["labels"] for item in items]).ne(-100).sum() == kept.sum()
    stored = np.concatenate([rows.ids for name in "ab" for rows in ws.teacher("t", name)])
    assert torch.cat([item["teacher_ids"] for item in items]).tolist() == stored[kept].tolist()


def test_workers_and_a_distributed_sampler(kiln, tiny):
    data = prepare(kiln, tiny, {"seq_len": 2048}).dataset("train", "t", packed=False)
    list(data)
    copy = pickle.loads(pickle.dumps(data))
    assert len(pickle.dumps(data)) < 8000  # the arrays are mapped again, not copied
    loaders = [
        DataLoader(copy, 1, sampler=DistributedSampler(copy, 2, rank), num_workers=1, collate_fn=copy.collate)
        for rank in (0, 1)
    ]
    assert sorted(batch["teacher_ids"].tolist() for loader in loaders for batch in loader) == sorted(
        i["teacher_ids"].tolist() for i in data
    )


def test_logits_of_other_tokens_are_refused(kiln, tiny):
    prepare(kiln, tiny)
    params = json.loads((kiln.root / "params.yaml").read_text())
    kiln.write("rows.jsonl", pairs(20)[::-1])
    kiln.run(params, "download format pack")
    for read in (lambda: kiln.ws.dataset("train", "t"), lambda: kiln.ws.teacher("t", "a")):
        with pytest.raises(KilnError, match="belongs to other tokens"):
            read()


def test_right_padded_batches(kiln):
    rows = [{"prompt": "p" * (1 + i % 3), "answer": "a" * (i + 1), "family": "XYZ"[i % 3]} for i in range(9)]
    kiln.format(kiln.source(rows))
    ws, (p, a) = kiln.ws, kiln.ws.examples("s")[0].tokens[:2].tolist()
    first = next(ws.batches("s").sequential(2))
    assert first["input_ids"].tolist() == [[p, a, 1, 0, 0], [p, p, a, a, 1]]
    assert first["labels"].tolist() == [[-100, a, 1, -100, -100], [-100, -100, a, a, 1]]
    assert next(ws.batches("s", loss_span="All", shift_labels=True).sequential(2))["labels"].tolist() == [
        [a, 1, -100, -100, -100],
        [p, a, a, 1, -100],
    ]
    draws = [next(ws.batches("s").random(6, seed))["input_ids"].tolist() for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]
    buckets = [
        (b["input_ids"].tolist(), b["example"].tolist()) for b in ws.batches("s", families=["Y"]).prompt_buckets(2)
    ]
    assert buckets == [([[p, p]] * 2, [1, 4]), ([[p, p]], [7])]
    assert [b["input_ids"].shape for b in ws.batches("s", max_items=3).prompt_buckets(9)] == [(1, 1), (1, 2), (1, 3)]
    assert len(ws.batches("s", max_tokens=5)) == 2
    with pytest.raises(KilnError, match='Did you mean "answer"'):
        ws.batches("s", loss_span="answers")


def test_the_tail_bucket():
    kl = sparse_kl(
        torch.tensor([[0.5, 0.4, 0.05, 0.05]]).log(), torch.tensor([[0, 1]]), torch.tensor([[0.4, 0.3]]).log()
    )
    assert kl.item() == pytest.approx(0.154, abs=5e-4)


@given(st.integers(0, 1000), st.sampled_from([0.1, 1, 8]), st.integers(1, 12))
def test_the_loss_equals_a_dense_kl_over_the_same_buckets(seed, spread, k):
    torch.manual_seed(seed)
    teacher, student = (torch.randn(4, 12) * spread).log_softmax(1), (torch.randn(4, 12) * spread).requires_grad_()
    logprobs, ids = teacher.topk(k)
    counts = [12] * 4 if k == 12 else torch.randint(1, k + 1, (4,)).tolist()  # with all 12, this is the full KL
    expected = 0
    for row, count in enumerate(counts):
        logprobs[row, count:] = -torch.inf
        order = teacher[row].argsort(descending=True)
        buckets = list(order[:count, None])
        if count < 12:
            buckets.append(order[count:])
        for bucket in buckets:
            p, q = (values.double().softmax(0)[bucket].sum() for values in (teacher[row], student[row]))
            expected = expected + p * (p / q).log()
    ours = sparse_kl(student, ids, logprobs).sum()
    assert ours.item() == pytest.approx(expected.item(), abs=1e-4, rel=1e-5)
    torch.testing.assert_close(
        torch.autograd.grad(ours, student), torch.autograd.grad(expected, student), atol=1e-5, rtol=0
    )


def test_the_mix_with_cross_entropy(kiln, tiny):
    data = prepare(kiln, tiny, teacher={"top_k": VOCAB, "temperature": 2}).dataset("train", "t")
    batch = data.collate(list(data))
    student, teacher = build(seed=1)(**batch), build()(**batch)
    p, q = ((output.logits[:, :-1][batch["labels"][:, 1:] != -100] / 2).log_softmax(1) for output in (teacher, student))
    expected = 0.7 * student.loss + 0.3 * 4 * (p.exp() * (p - q)).sum(1).mean()
    assert distillation_loss(student.logits, batch, alpha=0.3).item() == pytest.approx(expected.item(), abs=1e-4)


def students(kiln, tiny, folder, **entries):
    path = save_tiny(folder, build(seed=1, initializer_range=0.05))
    entries = {name: {"path": path, "teacher": "t"} | entry for name, entry in entries.items()}
    tasks = {"k": {"path": kiln.write("k.jsonl", pairs(3, 500)), "max_new_tokens": 3}}
    prepare(kiln, tiny, {"val_fraction": 0.3}, students=entries, tasks=tasks)
    return {name: kiln.json(f"students/{name}/metrics.json") for name in entries}


def test_students_learn_what_their_loss_asks_for(kiln, tiny, tmp_path):
    args = {"max_steps": 40, "learning_rate": 0.01, "gradient_accumulation_steps": 2}
    made = students(
        kiln,
        tiny,
        tmp_path / "m",
        none={"args": {"max_steps": 0}},
        tuned={"alpha": 0, "args": args},
        distilled={"alpha": 1, "args": args},
    )
    assert made["tuned"]["val_loss"] < min(made["none"]["val_loss"], made["distilled"]["val_loss"])
    assert made["distilled"]["val_kl"] < min(made["none"]["val_kl"], made["tuned"]["val_kl"])
    assert all(kiln.ws.metrics(name, "k")["n"] == 3 for name in made)
    folder = kiln.data / "students/tuned/model"
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    asked = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": "user", "content": pairs(1, 500)[0]["prompt"]}]
    )
    assert asked["input_ids"] == kiln.ws.prompts("tuned", "k")[0].input_ids.tolist()
    held_out = kiln.ws.dataset("val")
    assert load(folder)(**held_out.collate(list(held_out))).loss.item() == pytest.approx(
        made["tuned"]["val_loss"], abs=1e-4
    )
    first_step = float((kiln.data / "students/tuned/loss.csv").read_text().splitlines()[1].split(",")[1])
    assert first_step == pytest.approx(made["none"]["val_loss"], rel=0.1)  # a mean, whatever the accumulation


def test_training_resumes_to_the_same_weights(kiln, tiny, tmp_path, monkeypatch, capsys):
    entry, weights = (
        {"args": {"max_steps": 9, "save_steps": 3, "learning_rate": 0.01}},
        kiln.data / "students/s/model/model.safetensors",
    )
    students(kiln, tiny, tmp_path / "m", s=entry)
    whole, step = weights.read_bytes(), DistillingTrainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 7:
            raise KeyboardInterrupt
        return step(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DistillingTrainer, "training_step", interrupted)
        students(kiln, tiny, tmp_path / "m", s=entry)
    (next(kiln.data.glob(".work/resume/train-*")) / "checkpoint-8").mkdir()  # as if killed while saving
    students(kiln, tiny, tmp_path / "m", s=entry)
    assert "resuming from checkpoint-6" in capsys.readouterr().out
    assert weights.read_bytes() == whole
    assert len((kiln.data / "students/s/loss.csv").read_text().splitlines()) == 10


def export(ws, layout, teacher=None, source=None, packed=False):
    table = EXPORTERS[layout](Selection(ws, "train", teacher, source, packed))
    write_dataset(table, ws.root / layout)
    return datasets.load_from_disk(ws.root / layout), table.losses


@pytest.mark.parametrize("packed", [False, True])
def test_trl_trains_on_an_export_with_our_loss(kiln, tiny, packed):
    from trl import SFTConfig, SFTTrainer

    ws = prepare(kiln, tiny)
    kiln.cli("export", "out", *(["--packed"] if packed else []))
    rows = datasets.load_from_disk(kiln.root / "out")
    options = {
        "packing": False,
        "padding_free": packed,
        "max_length": None,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
    }
    config = SFTConfig(
        str(kiln.root / "trl"),
        per_device_train_batch_size=len(rows),
        max_steps=2,
        logging_steps=1,
        learning_rate=0.01,
        save_strategy="no",
        **options,
    )
    trainer = SFTTrainer(load(tiny), config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(tiny))
    trainer.train()
    first, second = (entry["loss"] for entry in trainer.state.log_history[:2])
    assert first == pytest.approx(loss_one_at_a_time(build(), ws), abs=1e-3)
    assert second < first
    assert "exists already" in kiln.cli("export", "out", ok=False)


@pytest.mark.parametrize(
    ("layout", "ids", "values"),
    [("distillkit", "token_ids", "top_values"), ("axolotl", "target_token_ids", "target_logprobs")],
)
def test_in_distillation_exports_row_i_predicts_token_i_plus_1(kiln, tiny, layout, ids, values):
    rows, losses = export(prepare(kiln, tiny), layout, "t")
    assert len(rows) == 26
    assert losses
    for row in rows:
        stored, predicts_target = torch.tensor(row[values]), torch.tensor([*row["labels"][1:], -100]) != -100
        expected = plain_logits(build(), row["input_ids"]).log_softmax(1).gather(1, torch.tensor(row[ids]))
        expected = expected.log_softmax(1) if layout == "axolotl" else expected
        torch.testing.assert_close(stored[predicts_target], expected[predicts_target], atol=1e-4, rtol=0)
        assert stored[~predicts_target].exp().sum() == 0


def test_the_teacher_logits_export_holds_raw_logits_by_context(kiln, tiny):
    source = kiln.source(
        [{"context": f"c{i}", "prompts": ["a?", "bb?"], "responses": ["x", "yy"]} for i in range(3)], "context_qa"
    )
    kiln.run(
        CHARS
        | {
            "sources": {"s": source},
            "teachers": {"t": {"path": tiny, "top_k": 4, "positions": "all", "store_dtype": "float32"}},
        }
    )
    rows, _ = export(kiln.ws, "teacher_logits", "t", "s")
    assert [len(row["responses_mask"]) for row in rows] == [2, 2, 2]
    example, row = kiln.ws.examples("s")[3], rows[1]
    expected = plain_logits(build(), example.tokens)[None].topk(4)
    assert row["responses_mask"][1] == (example.mask == 1).tolist()
    torch.testing.assert_close(
        torch.tensor(row["labels_logits_values"][1])[:, :-1], expected.values[:, :-1], atol=1e-4, rtol=0
    )
    assert torch.tensor(row["labels_logits_positions"][1])[:, :-1].tolist() == expected.indices[:, :-1].tolist()


def test_many_shards_hold_no_descriptors_and_are_checked_once_among_workers(kiln, tiny, tmp_path, monkeypatch):
    sources = {f"s{i}": kiln.source(pairs(20, 20 * i), name=f"{i}.jsonl") for i in range(3)}
    teachers = {"t": {"path": tiny, "top_k": 2, "shard_rows": 2}}
    kiln.run(CHARS | {"sources": sources, "teachers": teachers, "pack": {"seq_len": 64, "val_fraction": 0}})
    shards, before = len(list(kiln.data.glob("logits/t/*/*.safetensors"))), psutil.Process().num_fds()
    held = [list(kiln.ws.teacher("t", name)) for name in sources]
    assert sum(map(len, held)) == 60
    assert psutil.Process().num_fds() - before < 3 < shards

    def logged(path):
        with (tmp_path / "log").open("a") as log:
            log.write(f"{path.name}\n")
        return file_sha256(path)

    monkeypatch.setattr("tokenkiln.artifacts.folder.file_sha256", logged)
    data = kiln.ws.dataset("train", "t")
    for _ in range(2):
        list(torch.utils.data.DataLoader(data, num_workers=2, collate_fn=len, multiprocessing_context="fork"))
    assert (tmp_path / "log").read_text().count(".safetensors") in (shards, shards + 1)  # two may start on one at once

import datasets
import pytest
import torch
import yaml
from support.architectures import build, plain_logits
from support.kiln import CHARS
from support.models import load
from support.training import loss_one_at_a_time, prepare
from transformers import AutoTokenizer

from tokenkiln.training.exports import EXPORTERS
from tokenkiln.training.exports.base import Selection


def export(ws, layout, teacher=None, source=None, packed=False):
    table = EXPORTERS[layout](Selection(ws, "train", teacher, source, packed))
    table.write(ws.root / layout)
    return datasets.load_from_disk(ws.root / layout), table.warnings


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


def test_in_axolotls_export_row_i_predicts_token_i_plus_1(kiln, tiny):
    rows, losses = export(prepare(kiln, tiny), "axolotl", "t")
    assert len(rows) == 26
    assert losses
    for row in rows:
        stored, predicts_target = torch.tensor(row["target_logprobs"]), torch.tensor([*row["labels"][1:], -100]) != -100
        expected = (
            plain_logits(build(), row["input_ids"]).log_softmax(1).gather(1, torch.tensor(row["target_token_ids"]))
        )
        expected = expected.log_softmax(1)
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


@pytest.mark.parametrize("teacher", [{}, {"limit": 9, "min_prob": 0.05}, {"temperature": 2}])
def test_distillkit_finds_a_real_row_at_every_label(kiln, tiny, teacher):
    """By the rules in its source: unshifted labels pick the rows, which it tempers and renormalises."""
    prepare(kiln, tiny, teacher=teacher)
    said = kiln.cli("export", "out", "--format", "distillkit", "--teacher", "t")
    settings = yaml.safe_load(said.split("\n\n")[1])
    rows, temperature = datasets.load_from_disk(kiln.root / "out"), settings["loss_functions"][1]["temperature"]
    batch = {name: torch.tensor(list(rows[name])) for name in rows.column_names}
    assert (len(rows), "11 examples are left out" in said) == ((15, True) if "limit" in teacher else (26, False))
    assert batch["token_ids"].shape[1:] == (settings["sequence_length"], settings["teacher"]["logprob_compressor"]["k"])
    picked = batch["labels"] >= 0
    assert batch["labels"][picked].tolist() == batch["input_ids"][picked].tolist()
    logits = build()(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[picked]
    values, ids = batch["top_values"][picked], batch["token_ids"][picked]
    own = (logits / temperature).gather(1, ids).masked_fill(values < -999, -torch.inf)
    torch.testing.assert_close((values / temperature).softmax(1), own.softmax(1), atol=1e-4, rtol=0)
    if temperature == 1:  # it takes the tail from them, so they must not be renormalised
        torch.testing.assert_close(values[:, 0], logits.log_softmax(1).amax(1), atol=1e-4, rtol=0)
    trained = picked | picked.roll(1, 1)
    if "limit" not in teacher:
        single = kiln.ws.dataset("train", packed=False)
        assert trained.tolist() == (single.collate(list(single))["labels"] != -100).tolist()


def test_each_trainer_is_told_its_settings(kiln, tiny):
    prepare(kiln, tiny, teacher={"temperature": 2})
    trl, axolotl = (
        yaml.safe_load(kiln.cli("export", *words.split()).split("\n\n")[1])
        for words in ("a --packed", "b:c --format axolotl --teacher t")
    )
    assert trl == {"packing": False, "padding_free": True, "max_length": None}
    assert (axolotl["kd_temperature"], axolotl["datasets"]) == (2, [{"path": str(kiln.root / "b:c"), "type": None}])

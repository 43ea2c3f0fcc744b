"""The exports for the Hub, Megatron and OLMo-core. Their real readers are peers, which `make peers` installs."""

import gzip
import struct
from itertools import permutations

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from support.architectures import plain_logits
from support.kiln import CHARS, SMOL, chat, pairs
from support.models import char_ids, load
from support.training import prepare
from transformers import AutoTokenizer

from tokenkiln.training.exports import olmo, parquet

END = 1
DOCUMENTS = ["One.", "The second is much longer than a sequence, and so is cut into pieces.", "Three!"]


def documents(kiln, **source):
    rows = [{"text": text} for text in DOCUMENTS]
    kiln.run(
        CHARS | {"sources": {"s": kiln.source(rows, "text", **source)}, "pack": {"seq_len": 20, "val_fraction": 0}}
    )


def chats(kiln):
    rows = [{"messages": chat(f"Q{i}", f"A{i}", "More", "x" * i)} for i in range(1, 7)]
    kiln.run(CHARS | {"sources": {"s": kiln.source(rows, "messages")}, "pack": {"seq_len": 40, "val_fraction": 0}})
    return [(item["input_ids"].tolist(), (item["labels"] >= 0).tolist()) for item in kiln.ws.dataset(packed=False)]


def test_parquet_loads_with_both_splits_and_rows_that_describe_their_own_tokens(kiln, tiny, monkeypatch):
    monkeypatch.setattr(parquet, "_FILE_BYTES", 100)
    monkeypatch.setattr("tokenkiln.training.exports.base._BATCH_ROWS", 8)
    ws = prepare(kiln, tiny, pack={"val_fraction": 0.3}, teacher={"sources": ["a"], "store_dtype": "float16"})
    assert "t does not cover b" in kiln.cli("export", "out", "--format", "parquet", "--teacher", "t")
    loaded, model = datasets.load_dataset(str(kiln.root / "out"), cache_dir=kiln.root / "cache"), load(tiny)
    assert (kiln.root / "out/data/train-00001-of-00003.parquet").exists()
    for name, split in (("train", "train"), ("validation", "val")):
        assert loaded[name]["labels"] == [item["labels"].tolist() for item in ws.dataset(split, packed=False)]
    for row in loaded["train"]:
        places = np.flatnonzero(np.array(row["labels"]) >= 0)
        logprobs = plain_logits(model, row["input_ids"]).log_softmax(1)
        for place, ids, stored in zip(places, row["teacher_ids"], row["teacher_logprobs"], strict=True):
            assert len(ids) == (8 if row["source"] == "a" else 0)
            assert stored == pytest.approx(logprobs[place - 1, ids].tolist(), abs=5e-3)
    assert AutoTokenizer.from_pretrained(kiln.root / "out/tokenizer").decode(row["input_ids"]).startswith("Say")


@pytest.mark.slow
def test_the_card_names_revisions_and_licences_and_no_private_text(kiln, tiny):
    source = kiln.source(pairs(3), name="secret_name.jsonl", teacher_only={"system": "Zanzibar"})
    kiln.run({"tokenizer": SMOL, "sources": {"s": source}, "teachers": {"t": {"path": tiny, "top_k": 2}}})
    kiln.cli("export", "out", "--format", "parquet", "--teacher", "t")
    card = DatasetCard.load(kiln.root / "out/README.md")
    assert card.data.configs[0]["data_files"] == [{"split": "train", "path": "data/train-*.parquet"}]
    assert f"`{SMOL['repo']}` at `{SMOL['revision']}`, licence `apache-2.0`" in card.text
    assert "Teacher: local files; its top 2" in card.text
    assert not any(word in card.content for word in ("Zanzibar", "secret_name", tiny))


def test_megatrons_index_is_the_known_one(kiln):
    rows = [{"text": "ab"}, {"text": "c"}]
    kiln.run(CHARS | {"sources": {"s": kiln.source(rows, "text")}, "pack": {"val_fraction": 0, "shuffle": False}})
    kiln.cli("export", "out", "--format", "megatron")
    assert np.fromfile(kiln.root / "out/train.bin", "<u2").tolist() == [*char_ids("ab"), END, *char_ids("c"), END]
    expected = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    assert ((kiln.root / "out/train.idx").read_bytes(), len(expected)) == (expected, 82)


@pytest.mark.parametrize("weight", [1, 2])
def test_megatron_gets_whole_documents(kiln, weight):
    documents(kiln, weight=weight)
    assert "warning" not in kiln.cli("export", "out", "--format", "megatron")
    text = kiln.ws.decode(np.fromfile(kiln.root / "out/train.bin", "<u2"))
    assert sorted(text.split("<|endoftext|>")[:-1]) == sorted(DOCUMENTS * weight)


def test_masks_go_to_megatron_bridge_shifted_within_each_example(kiln):
    examples = chats(kiln)
    assert "its reader has not been run" in kiln.cli("export", "out", "--format", "megatron")
    found = []
    for row in pq.read_table(kiln.root / "out/train.idx.parquet").to_pylist():
        for start, end in zip(row["seq_start_id"], [*row["seq_start_id"][1:], len(row["input_ids"])], strict=True):
            assert row["loss_mask"][end - 1] == 0
            found.append((row["input_ids"][start:end], [False, *map(bool, row["loss_mask"][start : end - 1])]))
    assert found == examples


def test_olmos_parts_hold_whole_examples(kiln, monkeypatch):
    monkeypatch.setattr(olmo, "_PART_TOKENS", 40)
    examples, found = chats(kiln), []
    output = kiln.cli("export", "out", "--format", "olmo")
    for file in sorted(kiln.root.glob("out/token_ids_*.npy")):
        tokens, mask = np.fromfile(file, "<u2"), np.fromfile(str(file).replace("token_ids", "labels_mask"), bool)
        for line in gzip.decompress(file.with_suffix(".csv.gz").read_bytes()).splitlines():
            own = slice(*map(int, line.split(b",")))
            found.append((tokens[own].tolist(), mask[own].tolist()))
    assert found == examples
    assert all(part in output for part in ("in 3 parts", "dtype: uint16", "use_array_if_local: false"))


@pytest.mark.parametrize("layout", ["megatron", "olmo"])
def test_a_teachers_rows_are_not_dropped_without_a_word(kiln, tiny, layout):
    prepare(kiln, tiny)
    assert "has no place for a teacher's" in kiln.cli("export", "out", "--format", layout, "--teacher", "t", ok=False)
    assert "it has no distributions of t" in kiln.cli("export", "out", "--format", layout)


def test_the_hardest_examples_come_first(kiln, tiny):
    ws, model, losses = prepare(kiln, tiny), load(tiny), {}
    for name in "ab":
        for example in ws.examples(name):
            at = np.flatnonzero(example.mask)
            logprobs = plain_logits(model, example.tokens).log_softmax(1)[at - 1, example.tokens[at].tolist()]
            losses[f"── {name}, row {example.row}"] = -logprobs.mean().item()
    shown = [
        line.partition(":")[0] for line in kiln.cli("show", "--hardest", "-n", "4").splitlines() if "loss is" in line
    ]
    assert shown == sorted(losses, key=losses.get, reverse=True)[:4]


@pytest.mark.peers
def test_megatrons_own_reader(kiln):
    reader = pytest.importorskip("megatron.core.datasets.indexed_dataset", reason="run `make peers`")
    documents(kiln)
    kiln.cli("export", "out", "--format", "megatron")
    read = reader.IndexedDataset(str(kiln.root / "out/train"))
    assert sorted(read[i].tolist() for i in range(len(read))) == sorted([*char_ids(text), END] for text in DOCUMENTS)
    assert read.document_indices.tolist() == [0, 1, 2, 3]


@pytest.mark.peers
def test_olmo_cores_own_reader(kiln):
    data = pytest.importorskip("olmo_core.data", reason="run `make peers`")
    examples = chats(kiln)
    kiln.cli("export", "out", "--format", "olmo")
    read = data.NumpyPackedFSLDatasetConfig(
        paths=[str(kiln.root / "out/token_ids_part_0000.npy")],
        label_mask_paths=[str(kiln.root / "out/labels_mask_part_0000.npy")],
        tokenizer=data.TokenizerConfig(vocab_size=99, eos_token_id=END, pad_token_id=0),
        dtype=data.NumpyDatasetDType.uint16,
        use_array_if_local=False,
        sequence_length=32,
        work_dir=str(kiln.root / "work"),
    ).build()
    read.prepare()
    items = [read[i] for i in range(len(read))]
    found = [
        tuple(item[name][item["input_ids"] != 0].tolist() for name in ("input_ids", "label_mask")) for item in items
    ]
    joined = [(first[0] + second[0], first[1] + second[1]) for first, second in permutations(examples, 2)]
    assert all(item in examples or item in joined for item in found)
    assert sum(len(tokens) for tokens, _ in found) == sum(len(tokens) for tokens, _ in examples)

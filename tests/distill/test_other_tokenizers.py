"""A teacher with another tokenizer, from its files to the loss."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from support.architectures import build
from support.byte_prefix import oracle
from support.kiln import SMOL, chat
from support.models import load
from support.teachers import CHATML, Plain, as_matrix, bpe, save_teacher, with_model
from support.vllm import Vllm
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from tokenkiln import KilnError, distillation_loss
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.training.exports.base import by_position

ANSWERS = ["The kiln dries 1250 pots.", "def fire():\n    return 120", "窯は粘土を乾かす 🔥"]
ROWS = [{"prompt": f"Tell me {number}", "answer": answer} for number, answer in enumerate(ANSWERS)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"), backend=bpe(272, ["<|endoftext|>", "<|turn|>", "<|done|>"]))


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("student"), CHATML, bpe(300))


def teach(kiln, teacher, student, source=None, more=None, **options):
    teachers = {"t": {"path": str(teacher), "top_k": 300, "store_dtype": "float32"} | options}
    sources = {"s": source or kiln.source(ROWS)}
    kiln.run({"tokenizer": {"path": str(student)}, "sources": sources, "teachers": teachers} | (more or {}))
    return kiln.ws.teacher("t", "s")


def pieces_of(kiln, logits):
    """The bytes of each of the teacher's ids, as its view has stored them."""
    blob, offsets = (logits.view.path / "pieces.bin").read_bytes(), logits.view.array("piece_offsets.bin", "<i8")
    return [blob[start:end] for start, end in pairwise(offsets)]


def assert_as_by_brute_force(kiln, teacher, index, prompt, answer, ends, k):
    """Compare an example's rows with the oracle's, on a plain forward pass. Return how many it has, of how many."""
    logits, example, plain = kiln.ws.teacher("t", "s"), kiln.ws.examples("s")[index], Plain(teacher)
    student, rows = Tokenizer(kiln.data / "tokenizer"), logits[index]
    special = {token for token, added in plain.tokenizer.added_tokens_decoder.items() if added.special}
    theirs = [b"" if token in special else piece for token, piece in enumerate(pieces_of(kiln, logits))]
    probs, real = plain.probs(prompt, answer), [theirs[token] for token in answer]
    tops = [{*np.argsort(-row)[:k].tolist(), own} for row, own in zip(probs, answer, strict=False)]
    stored = [[(theirs[token], row[token]) for token in top] for row, top in zip(probs, tops, strict=False)]
    ours = {piece for token, piece in enumerate(student.pieces) if token not in student.control_ids}
    labels = [student.pieces[token] for token in example.tokens[example.mask == 1][:-1]]
    start = len(b"".join(real)) - len(b"".join(labels))  # SentencePiece may have put a space before either text
    for j, label in enumerate(labels):
        if start >= 0:
            expected = oracle(stored, real, start, label, ours) if label.strip(b" \t") else None
            assert bool(rows.counts[j]) == bool(expected and expected.get(label, 0) > 0), (j, label)
        if start >= 0 and rows.counts[j]:
            assert np.exp(rows.actual[j]) == pytest.approx(expected[label], rel=2e-3, abs=1e-7)
            for token, logprob in zip(rows.ids[j], rows.logprobs[j], strict=True):
                if token not in student.control_ids:
                    assert np.exp(logprob) == pytest.approx(expected[student.pieces[token]], rel=2e-3, abs=1e-7)
        start += len(label)
    ending = [token for token in plain.tokenizer.convert_tokens_to_ids(ends) if token in np.argsort(-probs[-1])[:k]]
    ending = list({*ending, plain.tokenizer.convert_tokens_to_ids(ends[0])})
    assert np.exp(rows.actual[-1]) == pytest.approx(probs[-1, ending].sum(), rel=2e-3)
    return np.count_nonzero(rows.counts), len(rows)


@pytest.mark.parametrize("k", [20, 300])
@pytest.mark.parametrize("swapped", [False, True])
def test_rows_equal_brute_force_on_a_plain_forward_pass(kiln, teacher, student, k, swapped):
    teacher, student, end = (student, teacher, "<|im_end|>") if swapped else (teacher, student, "<|done|>")
    logits, plain = teach(kiln, teacher, student, top_k=k), Plain(teacher)
    for index, row in enumerate(ROWS):
        prompt, answer = plain.prompt(chat(row["prompt"])), plain.encode(row["answer"])
        assert_as_by_brute_force(kiln, teacher, index, prompt, answer, [end, "<|endoftext|>"], k)
    counts = np.concatenate([rows.counts for rows in logits])
    assert (counts.max() <= k, sum(logits.manifest.without_row.values())) == (True, (counts == 0).sum())
    assert verify_workspace(kiln.root, 3)


@pytest.fixture(scope="module")
def real(tmp_path_factory, shared):
    """By name, a tiny random model with a real tokenizer."""
    origins = {
        "smol": snapshot_download(SMOL["repo"], revision=SMOL["revision"], allow_patterns="tokenizer*"),
        "gpt2": snapshot_download("openai-community/gpt2", allow_patterns=["tokenizer*", "config.json"]),
        "qwen2": shared / "tokenizers/qwen2",
        "phi3": shared / "tokenizers/phi3_mini",
    }
    folders = {}
    for name, origin in origins.items():
        tokenizer, folders[name] = AutoTokenizer.from_pretrained(origin), tmp_path_factory.mktemp(name)
        tokenizer.save_pretrained(folders[name])
        # Large weights make it sure of a few tokens, as a real model is.
        model = build(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, initializer_range=1.0)
        with_model(folders[name], len(tokenizer), [tokenizer.eos_token_id], model)
    return folders


@pytest.mark.slow
@pytest.mark.parametrize(("theirs", "ours"), [("qwen2", "gpt2"), ("phi3", "smol"), ("smol", "phi3"), ("gpt2", "qwen2")])
def test_real_tokenizers_on_digits_code_cjk_and_emoji(kiln, real, theirs, ours):
    teach(
        kiln, real[theirs], real[ours], more={"template": "instruction"} if "gpt2" in (theirs, ours) else {}, top_k=50
    )
    plain, view = Plain(real[theirs]), kiln.ws.teacher("t", "s").view
    for index, row in enumerate(ROWS):
        tokens, mask = view[index].tokens.tolist(), view[index].mask
        prompt, (*answer, end) = tokens[: mask.argmax()], view[index].tokens[mask == 1].tolist()
        assert plain.tokenizer.decode(answer).strip() == row["answer"]
        if plain.tokenizer.chat_template:
            assert prompt == plain.prompt(chat(row["prompt"]))
        ends = [plain.tokenizer.convert_ids_to_tokens(end), plain.tokenizer.eos_token]
        assert assert_as_by_brute_force(kiln, real[theirs], index, prompt, answer, ends, 50)[0] > 1


def test_another_tokenizer_for_the_student_repeats_no_teacher_work(kiln, teacher, student, tmp_path, computed):
    teach(kiln, teacher, teacher)
    computed.clear()
    for other in (student, save_teacher(tmp_path / "third", CHATML, bpe(280))):
        assert teach(kiln, teacher, other, min_prob=0.01).manifest.taught_targets > 30
    assert computed == []


def test_only_the_answers_that_change_are_computed_again(kiln, teacher, student, computed):
    before = [as_matrix(rows, 300) for rows in teach(kiln, teacher, student)]
    computed.clear()
    lengths = sorted(len(example.tokens) for example in kiln.ws.examples("s"))
    after = teach(kiln, teacher, student, more={"format": {"max_tokens": lengths[-1] - 4, "overlong": "truncate"}})
    assert computed == [1]
    for whole, rows in zip(before, after, strict=True):
        np.testing.assert_allclose(as_matrix(rows, 300), whole[: len(rows)], atol=1e-5)


def test_a_teacher_without_a_template_ends_each_turn_with_its_own_token(kiln, student, tmp_path):
    teacher, messages = (
        save_teacher(tmp_path / "m", None, bpe(272, ["<|endoftext|>"])),
        chat("Hi", "There.", "And?", "b"),
    )
    rows, plain = (
        teach(kiln, teacher, student, kiln.source([{"messages": messages}], "messages"), top_k=2)[0],
        Plain(teacher),
    )
    probs = plain.probs(plain.prompt(messages[:3], chat_template=CHATML), plain.encode("b"))
    assert np.exp(rows.actual[-1]) == pytest.approx(probs[-1, plain.tokenizer.eos_token_id], rel=1e-3)


def test_min_prob_applies_after_projecting(kiln, teacher, student):
    whole = [as_matrix(rows, 300) for rows in teach(kiln, teacher, student)]
    for before, rows in zip(whole, teach(kiln, teacher, student, min_prob=0.02), strict=True):
        np.testing.assert_allclose(
            as_matrix(rows, 300), before * ((before >= 0.02) | (before == before.max(1)[:, None]))
        )


def test_a_served_teacher_gives_the_same_rows(kiln, teacher, student):
    local = [as_matrix(rows, 300) for rows in teach(kiln, teacher, student, top_k=20)]
    server = Vllm(load(teacher))
    served = teach(kiln, teacher, student, top_k=20, engine="vllm", served_as="tiny", url=f"{server.url}/v1")
    for before, rows in zip(local, served, strict=True):
        np.testing.assert_allclose(as_matrix(rows, 300), before, atol=1e-4)
    assert verify_workspace(kiln.root, 2)
    server.stop()


def test_documents_are_read_in_the_teachers_tokens(kiln, teacher, student):
    logits = teach(kiln, teacher, student, kiln.source([{"text": "A kiln dries the clay."}], "text"))
    plain = Plain(teacher)
    first, *rest = plain.encode("A kiln dries the clay.")
    assert logits.view[0].tokens.tolist() == [first, *rest, plain.tokenizer.eos_token_id]
    assert_as_by_brute_force(kiln, teacher, 0, [first], rest, ["<|endoftext|>"], 300)


def test_a_target_without_a_row_takes_cross_entropy_everywhere(kiln, teacher, student, capsys):
    students = {"u": {"path": student, "teacher": "t", "alpha": 1, "args": {"max_steps": 1}}}
    logits = teach(kiln, teacher, student, more={"students": students, "pack": {"val_fraction": 0, "shuffle": False}})
    share, said = logits.manifest.taught_targets / logits.manifest.targets, capsys.readouterr().out
    assert f"{1 - share:.1%} of the targets have no row, and take cross-entropy (only spaces and tabs: " in said
    assert kiln.json("students/u/manifest.json")["teaching"]["share"] == pytest.approx(share, abs=1e-6)
    data = kiln.ws.dataset("train", "t", packed=False)
    for item, (columns, ids, logprobs) in zip(data, by_position(data), strict=True):
        rows = next(
            rows
            for rows, e in zip(logits, kiln.ws.examples("s"), strict=True)
            if e.tokens.tolist() == item["input_ids"].tolist()
        )
        places = np.flatnonzero(item["labels"] != -100)[:-1]
        assert item["teacher_mask"][places].tolist() == (rows.counts[:-1] > 0).tolist()
        gaps = places[rows.counts[:-1] == 0]
        assert (ids[gaps - 1, 0].tolist(), logprobs[gaps - 1, 0].any()) == (columns["labels"][gaps].tolist(), False)
        batch, output = data.collate([item]), torch.randn(1, len(item["labels"]), 300, requires_grad=True)
        distillation_loss(output, batch, alpha=1, num_items=1).backward()
        one_hot = torch.nn.functional.one_hot(item["labels"][gaps], 300)
        torch.testing.assert_close(output.grad[0, gaps - 1], output[0, gaps - 1].softmax(1) - one_hot)
    kiln.run((kiln.root / "params.yaml").read_text(), "report")
    assert "only spaces and tabs" in (kiln.data / "report/index.html").read_text()


def test_text_that_a_normaliser_changes_gets_no_rows(kiln, student, tmp_path):
    backend = bpe(272)
    backend.normalizer = normalizers.NFC()
    rows = [{"prompt": "a", "answer": "cafe\u0301"}, {"prompt": "cafe\u0301", "answer": "tea"}]
    logits = teach(kiln, save_teacher(tmp_path / "m", backend=backend), student, kiln.source(rows))
    assert ([rows.counts.any() for rows in logits], logits[0].tail.min()) == ([False, True], 1)
    assert list(logits.manifest.without_row) == ["text that the teacher's tokenizer or template changes"]
    assert verify_workspace(kiln.root, 2)


def test_a_source_of_which_the_teacher_can_read_nothing_loads_no_teacher(kiln, tiny, student, computed):
    source = kiln.source([{"prompt": "Say 窯", "answer": "窯"}])
    logits = teach(kiln, tiny, student, source)
    assert (computed, logits.manifest.taught_targets, len(logits[0])) == ([], 0, 4)
    kiln.run((kiln.root / "params.yaml").read_text(), "report")
    assert "4 of 4 targets without a row of teacher t" in kiln.cli("show") and verify_workspace(kiln.root, 1)


def test_wordpiece_and_other_temperatures_are_refused(kiln, teacher, student, tmp_path):
    with pytest.raises(KilnError, match=r"teachers.t.temperature: .* at temperature 1 only"):
        teach(kiln, teacher, student, temperature=2)
    backend = Backend(models.WordPiece({"[UNK]": 0, "<|endoftext|>": 1, "a": 2, "##b": 3}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(KilnError, match="its tokens do not spell a text byte for byte, as with WordPiece"):
        teach(kiln, save_teacher(tmp_path / "m", None, backend), student)

import hashlib
import json
import pickle
import shutil
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.architectures import VOCAB, build, plain_logits
from support.kiln import CHARS, SMOL, pairs, tree
from support.models import char_ids, load, save_tiny, scripted

from tokenkiln import KilnError
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.core.boundaries import boundaries
from tokenkiln.distill.compute import ShardMaker
from tokenkiln.distill.sharding import SHARD_VERSION


def teach(kiln, path, rows=None, runtime=None, **options):
    sources = {"s": kiln.source(rows or pairs(12))}
    kiln.run(
        CHARS | {"sources": sources, "teachers": {"t": {"path": path, "top_k": 8} | options}, "runtime": runtime or {}}
    )
    return kiln.ws.teacher("t", "s")


def assert_plain(model, examples, logits, tolerance, temperature=1.0, vocab=None):
    for example, rows in zip(examples, logits, strict=True):
        raw = plain_logits(model, example.tokens)[logits.row_positions(example.mask) - 1, :vocab]
        expected = (raw / temperature).log_softmax(1).numpy()
        real = example.tokens[logits.row_positions(example.mask)].astype(int)
        np.testing.assert_allclose(rows.actual, raw.log_softmax(1)[np.arange(len(real)), real], atol=1e-4)
        for j, (ids, logprobs) in enumerate(zip(rows.ids, rows.logprobs, strict=True)):
            np.testing.assert_allclose(logprobs, expected[j, ids], atol=tolerance)
            np.testing.assert_allclose(logprobs, np.sort(expected[j])[::-1][: len(ids)], atol=tolerance)
            np.testing.assert_allclose(
                temperature * (logprobs + rows.logsumexp[j]), raw[j].numpy()[ids], atol=2 * tolerance
            )


def test_a_teacher_that_is_always_right_has_each_target_on_top(kiln, tmp_path):
    a, b, c = char_ids("abc")
    rows = teach(kiln, save_tiny(tmp_path / "m", scripted({a: b, b: c})), [{"prompt": "ab", "answer": "c"}])[0]
    assert [ids[0] for ids in rows.ids] == [c, 1]
    assert rows.ids[0][1:].tolist() == [0, 1, 2, 3, 4, 5, 6]  # ties go to the lower id


@pytest.mark.slow
def test_a_real_model_on_xquad(kiln, shared):
    source = {"path": shared / "context_qa/xquad.en.json", "format": "context_qa", "limit": 18}
    kiln.run({"tokenizer": SMOL, "sources": {"s": source}, "teachers": {"t": SMOL | {"store_dtype": "float32"}}})
    examples, logits = kiln.ws.examples("s"), kiln.ws.teacher("t", "s")
    chosen = [0, 13, 14, 17]  # two contexts
    model = load(SMOL["repo"])
    for i in chosen:
        expected = plain_logits(model, examples[i].tokens)[np.flatnonzero(examples[i].mask) - 1].log_softmax(1)
        np.testing.assert_allclose(
            logits[i].logprobs, np.take_along_axis(expected.numpy(), logits[i].ids.astype(int), 1), atol=1e-3
        )
        assert logits[i].ids[:, 0].tolist() == expected.argmax(1).tolist()


@pytest.mark.parametrize(("store", "tolerance"), [("float32", 1e-4), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_values_are_stored_in_the_type_asked_for(kiln, tiny, store, tolerance):
    logits = teach(kiln, tiny, store_dtype=store)
    tensors = safetensors.torch.load_file(next(logits.path.glob("*.safetensors")))
    assert (tensors["logprobs"].dtype, tensors["ids"].dtype) == (getattr(torch, store), torch.uint8)
    assert_plain(build(), kiln.ws.examples("s"), pickle.loads(pickle.dumps(logits)), tolerance)


def test_ragged_rows_at_a_temperature_for_all_positions(kiln, tiny):
    logits = teach(kiln, tiny, top_k=500, min_prob=0.02, temperature=2, positions="all", store_dtype="float32")
    examples = kiln.ws.examples("s")
    assert_plain(build(), examples, logits, 1e-4, temperature=2)
    probs = (plain_logits(build(), examples[0].tokens)[:-1] / 2).softmax(1)
    assert logits[0].counts.tolist() == (probs >= 0.02).sum(1).tolist()
    np.testing.assert_allclose(logits[0].tail, (probs * (probs < 0.02)).sum(1), atol=1e-5)


def test_the_manifest_reports_mass_and_loss(kiln, tiny):
    manifest, examples = teach(kiln, tiny).manifest, kiln.ws.examples("s")
    logprobs = torch.cat([plain_logits(build(), e.tokens)[np.flatnonzero(e.mask) - 1] for e in examples]).log_softmax(1)
    targets = torch.tensor(examples.tokens[examples.mask == 1].astype(int))
    assert manifest.loss == pytest.approx(torch.nn.functional.nll_loss(logprobs, targets).item(), abs=1e-4)
    assert manifest.mass == pytest.approx(logprobs.topk(8).values.exp().sum(1).mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "route", "why"), [("gemma2", "forest", ""), ("qwen3_5", "padded", "it has linear_attention layers")]
)
def test_the_stage_says_its_route_and_the_manifest_records_it(kiln, tmp_path, capsys, name, route, why):
    manifest = teach(kiln, save_tiny(tmp_path / "m", build(name))).manifest
    said = capsys.readouterr()
    assert (manifest.engine, manifest.route) == ("transformers", route)
    assert f"logits t-s: transformers in float32 on cpu, {route} route" in said.out
    assert "packed linear layers" in said.out
    assert (f"warning: logits t-s: prefixes are not shared: {why}" in said.err) == bool(why)


def test_shards_without_actual_are_reused_beside_new_ones(kiln, tiny):
    whole = teach(kiln, tiny, pairs(30), shard_rows=8)
    first = whole.manifest.stored()["shards"][0]
    tensors, facts = safetensors.torch.load_file(whole.path / first["file"]), json.loads(whole.shard(0).facts.to_json())
    del tensors["actual"], facts["route"]
    old = safetensors.torch.save(tensors, {"tokenkiln": json.dumps(facts)})
    kiln.write(f"data/.work/resume/logits-t-s/{hashlib.sha256(old).hexdigest()}-{first['file']}", old)
    mixed = teach(kiln, tiny, pairs(30), shard_rows=8)
    assert (mixed.path / first["file"]).read_bytes() == old
    assert [rows.actual is None for rows in mixed] == [i < first["examples"] for i in range(30)]
    assert verify_workspace(kiln.root, 30)


def test_golden_output(kiln, tmp_path):
    """If this changes, stored shards are stale: raise LOGITS_VERSION along with the numbers."""
    model = scripted({})
    with torch.no_grad():
        model.lm_head.weight.zero_()
        model.model.norm.variance_epsilon = model.config.rms_norm_eps = 0.0
        model.lm_head.weight[[7, 8, 9], :VOCAB] = torch.tensor([20.0, 20.03, 20.06])[:, None] / 104**0.5
    logits = teach(kiln, save_tiny(tmp_path / "m", model), [{"prompt": "a", "answer": "b"}], top_k=3)
    assert (SHARD_VERSION, logits[0].ids.tolist()) == (1, [[9, 8, 7]] * 2)
    # x - log(sum(exp(x))) for 20.06, 20.03 and 20.0, and only then rounded to float16
    assert logits[0].logprobs.tolist() == [[-1.0693359375, -1.0986328125, -1.12890625]] * 2
    np.testing.assert_allclose(logits[0].logsumexp, 21.128912, atol=1e-4)


def test_a_wide_head_stores_no_padding_id(kiln, tmp_path):
    logits = teach(kiln, save_tiny(tmp_path / "m", build(vocab_size=128)), top_k=128, store_dtype="float32")
    assert logits[0].ids.shape[1] == VOCAB
    assert_plain(build(vocab_size=128), kiln.ws.examples("s"), logits, 1e-4, vocab=VOCAB)


def test_a_teacher_may_cover_some_sources_and_rows(kiln, tiny):
    sources = {"a": kiln.source([{"prompt": "q", "answer": ""}, *pairs(9)]), "b": kiln.source(pairs(3), name="b.jsonl")}
    kiln.run(CHARS | {"sources": sources, "teachers": {"t": {"path": tiny, "sources": ["a"], "limit": 4}}})
    assert [len(kiln.ws.teacher("t", name)) for name in "ab"] == [3, 0]


def test_swapped_ids_are_refused_where_the_teacher_is_to_read_the_students(kiln, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    graph = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = graph["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    (folder / "tokenizer.json").write_text(json.dumps(graph))
    with pytest.raises(KilnError, match=r"is 'x' in the data and 'y' to the model.*or remove mode: train"):
        teach(kiln, folder, mode="train")


def test_an_example_past_the_context_is_refused_before_loading(kiln, tiny, monkeypatch):
    monkeypatch.delattr("tokenkiln.models.local.load_weights")
    with pytest.raises(KilnError, match="row 3 has 602 tokens, and the teacher's context is 512"):
        teach(kiln, tiny, [*pairs(2), {"prompt": "p" * 600, "answer": "a"}])


def test_nan_logits_name_their_row(kiln, tmp_path):
    model = build(tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[char_ids("~")] = torch.nan
    with pytest.raises(KilnError, match="logits for row 3 are NaN"):
        teach(kiln, save_tiny(tmp_path / "m", model), [*pairs(2), {"prompt": "A~", "answer": "a"}, *pairs(2, 2)])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_asking_for_cuda_without_it_is_an_error(kiln, tiny):
    with pytest.raises(KilnError, match=r"runtime.device: cuda was asked for"):
        teach(kiln, tiny, runtime={"device": "cuda"})


def test_device_map_and_compute_dtype(kiln, tiny):
    logits = teach(kiln, tiny, runtime={"device_map": "auto"}, dtype="float32")
    assert_plain(build(), kiln.ws.examples("s"), logits, 4e-3)
    assert {shard["dtype"] for shard in teach(kiln, tiny, dtype="bfloat16").manifest.stored()["shards"]} == {"bfloat16"}


def test_pickled_weights_and_unasked_code_never_run(kiln, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    (folder / "config.json").write_text(json.dumps(config | own))
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(KilnError, match=r"runs only with teachers.t.trust_remote_code"):
        teach(kiln, folder)
    assert not (tmp_path / "ran").exists()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(KilnError, match="Pickled weights are never loaded"):
        teach(kiln, folder)


def test_a_failed_run_resumes_and_a_damaged_leftover_is_recomputed(kiln, tiny, monkeypatch):
    whole = tree(teach(kiln, tiny, pairs(60), shard_rows=8).path)
    shutil.rmtree(kiln.data / "logits/t")
    submit, calls = ShardMaker.submit, []

    def counted(self, work):
        calls.append(work.file)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return submit(self, work)

    monkeypatch.setattr(ShardMaker, "submit", counted)
    with pytest.raises(KeyboardInterrupt):
        teach(kiln, tiny, pairs(60), shard_rows=8)
    next(kiln.data.glob(f".work/resume/*/*{calls[0]}")).write_bytes(b"flipped")
    assert tree(teach(kiln, tiny, pairs(60), shard_rows=8).path) == whole
    assert set(calls[:3]) & set(calls[4:]) == {calls[0]}
    assert not list(kiln.data.glob(".work/**/*.safetensors"))


@settings(max_examples=150)
@given(seed=st.integers(0, 99), place=st.integers(0, 9999), change=st.sampled_from(["edit", "add", "remove"]))
def test_a_change_to_one_row_of_ten_thousand_moves_only_nearby_boundaries(seed, place, change):
    def shards(keys):
        return {keys[start:end].tobytes() for start, end in pairwise(boundaries(keys, 100))}

    keys = np.random.default_rng(seed).integers(0, 2**64, 10_001, np.uint64)
    old, new = keys[:-1], keys[-1:]
    changed = np.concatenate([old[:place], new[: change != "remove"], old[place + (change != "add") :]])
    assert sum(map(len, shards(changed) - shards(old))) // 8 < 500

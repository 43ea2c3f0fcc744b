"""The inference core against a plain forward pass. Needs only torch, transformers, numpy and the test tools."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.architectures import ARCHITECTURES, VOCAB, build, plain_greedy, plain_logits

from tokenkiln.errors import KilnError
from tokenkiln.inference import attention
from tokenkiln.inference.generation import Generator
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.ranking import top_k
from tokenkiln.inference.scoring import Request, Scorer

ROUTES = dict.fromkeys(ARCHITECTURES, "forest") | dict.fromkeys(
    ("gemma2", "alibi", "recurrent", "convolution"), "padded"
)
cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


def sequences(seed=0, count=9, shared=10):
    rng = np.random.default_rng(seed)
    prefix = rng.integers(2, VOCAB, shared)
    return [
        np.concatenate([prefix[: shared * (i % 3 > 0)], rng.integers(2, VOCAB, rng.integers(3, 50))])
        for i in range(count)
    ]


def assert_scores_match(scorer, reference, inputs, tolerance=1e-4):
    requests = [Request(tokens, np.arange(max(1, len(tokens) // 2), len(tokens))) for tokens in inputs]
    scores = scorer.submit(requests, 5)()
    logits = torch.cat([plain_logits(reference, request.tokens)[request.at - 1] for request in requests])
    actual = torch.tensor(np.concatenate([request.tokens[request.at] for request in requests]))[:, None]
    close = {"atol": tolerance, "rtol": 0}
    torch.testing.assert_close(scores.logprobs, logits.log_softmax(1).topk(5).values, **close)
    torch.testing.assert_close(
        scores.logprobs + scores.logsumexp[:, None], logits.gather(1, scores.ids.long()), **close
    )
    torch.testing.assert_close(scores.actual, logits.log_softmax(1).gather(1, actual)[:, 0], **close)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_scores_equal_a_plain_forward_pass(name, device):
    model = LanguageModel(build(name).to(device))
    assert model.route == ROUTES[name]
    assert_scores_match(Scorer(model, budget=120), build(name), sequences())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_generation_equals_one_prompt_at_a_time(name, device):
    prompts, reference = sequences(1, count=7), build(name)
    generate = Generator(
        LanguageModel(build(name).to(device)), 6, lambda tokens: tokens[-1] % 5 == 0, budget=64, cache_tokens=200
    )
    for index, tokens in sorted(generate(prompts)):
        expected = plain_greedy(reference, prompts[index], 6)
        assert tokens == expected[: next((i + 1 for i, token in enumerate(expected) if token % 5 == 0), 6)]


@pytest.fixture(scope="module")
def llama():
    return LanguageModel(build()), build()


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=12), min_size=1, max_size=8), st.integers(1, 40))
def test_any_forest_scores_each_sequence_as_if_alone(llama, lists, budget):
    assert_scores_match(Scorer(llama[0], budget), llama[1], [np.array(tokens) for tokens in lists])


def test_shared_prefixes_are_computed_once_and_rows_retire(llama, monkeypatch):
    model, passes = llama[0], []
    hidden = model.hidden
    monkeypatch.setattr(model, "hidden", lambda tokens, *rest: passes.append(len(tokens)) or hidden(tokens, *rest))
    prompts = [np.append(np.full(100, 5 + i // 20), [10 + i, 7]) for i in range(40)]
    results = dict(Generator(model, 5, lambda tokens: tokens[-1] % 3 == 0, cache_tokens=7 * 8)(prompts))
    assert sum(passes) == 2 * 100 + 40 * 2 + sum(len(tokens) - 1 for tokens in results.values())
    assert all(results[i] == plain_greedy(llama[1], prompts[i], len(results[i])) for i in range(40))


def test_a_long_example_needs_neither_all_logits_nor_all_masks(llama, monkeypatch):
    monkeypatch.setattr(attention, "_KEPT_MASK_CELLS", 40_000)
    monkeypatch.setattr("tokenkiln.inference.scoring._HEAD_CELLS", {"cpu": 20 * VOCAB})
    model, rows = llama[0], []
    head = model.head
    monkeypatch.setattr(model, "head", lambda hidden: rows.append(len(hidden)) or head(hidden))
    assert_scores_match(Scorer(model, budget=64), llama[1], [np.random.default_rng(0).integers(2, VOCAB, 500)])
    assert (max(rows), sum(rows)) == (20, 250)


def test_the_budget_shrinks_when_memory_runs_out(llama, monkeypatch):
    model, room = llama[0], 70
    hidden = model.hidden

    def limited(tokens, *rest):
        if len(tokens) > room:
            raise torch.OutOfMemoryError
        return hidden(tokens, *rest)

    monkeypatch.setattr(model, "hidden", limited)
    scorer = Scorer(model, budget=4096)
    assert_scores_match(scorer, llama[1], sequences())
    assert scorer.budget == 64
    room = 1
    with pytest.raises(KilnError, match="out of memory on a single example"):
        assert_scores_match(scorer, llama[1], sequences())


def test_a_model_that_cannot_be_split_still_gives_its_own_values():
    def odd():
        model = build()
        forward = model.forward

        def shifted(input_ids, **options):
            output = forward(input_ids=input_ids, **options)
            output.logits = output.logits * (1 + input_ids[..., None] / 50)
            return output

        model.forward = shifted
        return model

    model = LanguageModel(odd())
    assert model.route == "plain"
    assert_scores_match(Scorer(model), odd(), sequences())


def test_the_layout_given_to_the_flash_kernel(llama, monkeypatch):
    def kernel(query, key, value, queries, keys, longest_query, longest_key, scale):
        assert (queries.diff().max(), keys.diff().max(), queries.dtype) == (longest_query, longest_key, torch.int32)
        parts = []
        for (a, b), (c, d) in zip(pairwise(queries.tolist()), pairwise(keys.tolist()), strict=True):
            visible = torch.ones(b - a, d - c, dtype=torch.bool).tril((d - c) - (b - a))
            heads = (tensor.transpose(0, 1) for tensor in (query[a:b], key[c:d], value[c:d]))
            parts.append(
                torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
            )
        return torch.cat(parts, 1).transpose(0, 1)

    monkeypatch.setattr(attention.FlashAttention, "kernel", staticmethod(kernel))
    monkeypatch.setattr(llama[0], "attention", attention.FlashAttention)
    assert_scores_match(Scorer(llama[0]), llama[1], [*sequences(), sequences()[1][:6]])
    prompts = sequences()[1:3]
    assert dict(Generator(llama[0], 3, lambda _: False)(prompts)) == {
        i: plain_greedy(llama[1], prompts[i], 3) for i in range(2)
    }


@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_keeps_the_fast_route(device):
    model = LanguageModel(build(initializer_range=0.1).to(device, torch.bfloat16))
    assert (model.route, model.attention) == (
        "forest",
        attention.FlashAttention if device == "cuda" else attention.BlockAttention,
    )
    assert_scores_match(Scorer(model), build(initializer_range=0.1), sequences(), tolerance=0.08)


@pytest.mark.parametrize("device", DEVICES)
@given(
    seed=st.integers(0, 1000),
    width=st.sampled_from([7, 500, 3001]),
    k=st.integers(1, 7),
    levels=st.sampled_from([2, 50, 10**6]),
)
def test_top_k_is_a_stable_sort(device, seed, width, k, levels):
    logits = torch.tensor(np.random.default_rng(seed).integers(-levels, levels, (3, width)) / -7, dtype=torch.float32)
    expected = logits.sort(descending=True, stable=True)
    values, ids = top_k(logits.to(device), k)
    assert (values.tolist(), ids.tolist()) == (expected.values[:, :k].tolist(), expected.indices[:, :k].tolist())


def test_the_gpu_benchmark_needs_none_of_the_pipelines_packages():
    absent = [
        "dvc",
        "hydra",
        "omegaconf",
        "datasets",
        "pyarrow",
        "orjson",
        "fastokens",
        "tiktoken",
        "xxhash",
        "zstandard",
        "ruamel",
    ]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); from benchmarks.teacher_gpu import main; main()"
    output = subprocess.run(
        [sys.executable, "-c", code, "--smoke", "--rows", "20"], capture_output=True, text=True, check=True
    ).stdout
    assert "route forest" in output

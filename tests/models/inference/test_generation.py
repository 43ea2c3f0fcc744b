"""The cache and the scheduling of rows, against a plain forward pass for each new token."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.architectures import VOCAB, build, plain_greedy

from tokenkiln.models.inference import decoding as generation
from tokenkiln.models.inference import kv_cache as cache
from tokenkiln.models.inference import routes
from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.decoding import Generator
from tokenkiln.models.inference.kv_cache import UNUSED_TOKENS, KVCache, numbers_per_token
from tokenkiln.models.inference.routes import _missing_recurrent_kernels, fastest


def until_multiple(model, prompt, count, divisor):
    tokens = plain_greedy(model, prompt, count)
    return tokens[: next((place + 1 for place, token in enumerate(tokens) if token % divisor == 0), count)]


def random_prompts(lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(2, VOCAB, length) for length in lengths]


@pytest.fixture
def steps(monkeypatch):
    """For each step: its number of rows, the bytes of the cache's pages, and their dtypes."""
    seen, begin_step = [], KVCache.begin_step

    def watched(self):
        positions = begin_step(self)
        pairs = [pair for parts in self._parts.values() for pages in parts for pair in pages.tensors.values()]
        tensors = [tensor for pair in pairs for tensor in pair]
        n_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
        seen.append((len(positions), n_bytes, {tensor.dtype for tensor in tensors}))
        return positions

    monkeypatch.setattr(KVCache, "begin_step", watched)
    return seen


@pytest.fixture(scope="module", params=["llama", "gemma2", "gpt_oss", "llama4"])
def any_reach(request):
    return fastest(build(request.param)), build(request.param)


@settings(max_examples=12)
@given(
    prefix=st.integers(0, 12),
    prompts=st.lists(st.tuples(st.lists(st.integers(2, 5), min_size=1, max_size=14), st.integers(1, 3)), max_size=5),
    cache_tokens=st.integers(1, 150),
    batch_tokens=st.integers(1, 40),
)
@pytest.mark.slow
def test_any_rows_in_any_cache_generate_what_each_would_alone(any_reach, prefix, prompts, cache_tokens, batch_tokens):
    model, reference = any_reach
    rows, expected = [], []
    for tokens, samples in prompts:
        prompt = np.array([*range(10, 10 + prefix), *tokens])
        rows += [prompt] * samples
        expected += [until_multiple(reference, prompt, 14, 11)] * samples
    with pytest.MonkeyPatch.context() as patch:  # small enough that pages fill, and that rows must step aside
        for module, name, value in [
            (cache, "_PAGE_SIZE", 3),
            (cache, "_SPARE", 1),
            (generation, "UNUSED_TOKENS", 0),
            (generation, "_EXPECTED_TOKENS", 1),
        ]:
            patch.setattr(module, name, value)
        generator = Generator(model, 14, lambda tokens: tokens[-1] % 11 == 0, Budget(model, batch_tokens, cache_tokens))
        assert sorted(generator(rows)) == list(enumerate(expected))


def test_a_high_limit_costs_nothing_until_it_is_used(steps):
    model = fastest(build(max_position_embeddings=2**16, initializer_range=0.1).bfloat16())
    prompts, runs = random_prompts(range(5, 69)), []
    for limit in (256, 32_000):
        results = dict(Generator(model, limit, lambda tokens: len(tokens) == 6)(prompts))
        runs.append((results, list(steps)))
        steps.clear()
    assert runs[0] == runs[1]
    rows, n_bytes, dtypes = runs[1][1][-1]
    assert (rows, dtypes) == (64, {torch.bfloat16})
    assert n_bytes < 1.1 * (sum(map(len, prompts)) + 64 * UNUSED_TOKENS) * 2 * numbers_per_token(model.layers)


@pytest.mark.slow
def test_rows_that_outgrow_the_cache_step_aside_and_keep_their_tokens(steps):
    model, prompts, checked = fastest(build()), random_prompts([5, 6, 7]), []
    results = dict(Generator(model, 400, checked.append, Budget(model, None, 1000))(prompts))
    assert (steps[0][0], min(rows for rows, _, _ in steps)) == (3, 1)
    assert max(n_bytes for _, n_bytes, _ in steps) < 1.1 * 1000 * 4 * numbers_per_token(model.layers)
    assert len(checked) == 3 * 399  # no token was generated twice
    assert results == dict(Generator(model, 400, lambda _: False)(prompts))


def test_a_sliding_window_holds_only_what_it_sees(steps):
    model = fastest(build("sliding"))
    dict(Generator(model, 300, lambda _: False)(random_prompts([150])))
    assert max(n_bytes for _, n_bytes, _ in steps) <= 96 * 4 * numbers_per_token(model.layers)


def batch_sizes(monkeypatch, model):
    sizes, generate = [], model.model.generate

    def counted(ids, **options):
        sizes.append(len(ids))
        return generate(ids, **options)

    monkeypatch.setattr(model.model, "generate", counted)
    return sizes


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_next", "convolution", "recurrent", "alibi"])
def test_recurrent_models_batch_prompts_of_unequal_length_whatever_the_limit(name, monkeypatch):
    model, prompts = fastest(build(name, max_position_embeddings=2**16)), random_prompts(range(1, 13))
    sizes = batch_sizes(monkeypatch, model)
    results = dict(Generator(model, 4096, lambda tokens: len(tokens) == 8 or tokens[-1] % 3 == 0)(prompts))
    assert sizes[0] == 12
    assert sum(sizes[1:]) <= 3  # the last few go on without the finished ones
    reference = build(name)
    assert results == {i: until_multiple(reference, prompt, 8, 3) for i, prompt in enumerate(prompts)}


def test_a_model_that_padding_changes_is_never_padded(monkeypatch):
    def blind_to_masks():
        model = build("convolution")
        for layer in model.modules():
            if type(layer).__name__.endswith("ShortConv"):
                layer.register_forward_pre_hook(
                    lambda _, args, options: (args, options | {"attention_mask": None}), with_kwargs=True
                )
        torch.nn.init.normal_(model.get_input_embeddings().weight)
        return model

    model, prompts = fastest(blind_to_masks()), random_prompts([3, 3, 9])
    assert "only prompts of one length are generated together" in model.fallbacks[-1]
    sizes = batch_sizes(monkeypatch, model)
    results = dict(Generator(model, 4, lambda _: False)(prompts))
    assert sizes == [2, 1]
    assert results == {i: plain_greedy(blind_to_masks(), prompt, 4) for i, prompt in enumerate(prompts)}


def test_a_padded_batch_that_outgrows_the_cache_goes_on_in_smaller_ones(monkeypatch):
    monkeypatch.setattr(generation, "_EXPECTED_TOKENS", 1)
    monkeypatch.setattr(generation, "UNUSED_TOKENS", 0)
    model, prompts = fastest(build("convolution")), random_prompts([2, 3, 4, 5])
    sizes = batch_sizes(monkeypatch, model)
    results = dict(Generator(model, 20, lambda _: False, Budget(model, None, 40))(prompts))
    assert (sizes[0], sizes[-1]) == (4, 1)
    assert results == {i: plain_greedy(build("convolution"), prompt, 20) for i, prompt in enumerate(prompts)}


def test_rows_leave_the_forest_only_when_they_reach_the_ropes_switch(monkeypatch):
    model, prompts = fastest(build("longrope")), random_prompts([3, 20, 25, 31, 32, 33, 40])
    sizes = batch_sizes(monkeypatch, model)
    results = dict(Generator(model, 4096, lambda tokens: len(tokens) == 10)(prompts))
    assert sizes[0] == 5
    assert results == {i: plain_greedy(build("longrope"), prompt, 10) for i, prompt in enumerate(prompts)}


def test_the_packages_that_linear_attention_needs_on_a_gpu_are_named(monkeypatch):
    monkeypatch.setattr(routes, "find_spec", lambda name: name == "fla")
    assert _missing_recurrent_kernels(fastest(build("qwen3_5"))) == ["causal-conv1d"]
    assert _missing_recurrent_kernels(fastest(build())) == []

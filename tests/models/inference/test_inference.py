"""The inference core against a plain forward pass. Needs only torch, transformers, numpy and the test tools."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.architectures import ROUTES, VOCAB, WINDOW, build, plain_greedy, plain_logits
from support.scoring import DEVICES, assert_scores_match, sequences

from tokenkiln.core.errors import KilnError
from tokenkiln.models.inference import attention as blocks
from tokenkiln.models.inference import kernels
from tokenkiln.models.inference.attention import BlockAttention, Call
from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.decoding import Generator
from tokenkiln.models.inference.kv_cache import KVCache
from tokenkiln.models.inference.layers import Layer, Reach
from tokenkiln.models.inference.model import LanguageModel
from tokenkiln.models.inference.requests import Request
from tokenkiln.models.inference.routes import fastest
from tokenkiln.models.inference.sampler import top_k
from tokenkiln.models.inference.scoring import ScoringPass

WINDOWED = ["sliding", "gemma2", "gemma3", "gemma4", "gpt_oss", "llama4"]
OUT_OF_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
]


def spy(monkeypatch, model, name, limit=None, error=None):
    """The number of tokens in each call of one of the model's methods. Past `limit`, the call fails."""
    method, sizes = getattr(model, name), []

    def counted(first, *rest):
        size = len(first) * max(map(len, first)) if name == "hidden_padded" else len(first)
        if limit is not None and size > limit:
            raise error
        sizes.append(size)
        return method(first, *rest)

    monkeypatch.setattr(model, name, counted)
    return sizes


def greedy_until_multiple(model, prompt, count, divisor):
    """The plain continuation, through its first id that the divisor divides."""
    tokens = plain_greedy(model, prompt, count)
    ends = [place + 1 for place, token in enumerate(tokens) if token % divisor == 0]
    return tokens[: min(ends, default=count)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ROUTES)
def test_scores_and_generations_equal_a_plain_forward_pass(name, device):
    model, reference = fastest(build(name).to(device)), build(name)
    assert (model.route, bool(model.fallbacks)) == (ROUTES[name], ROUTES[name] != "forest" or device == "cuda")
    assert max(map(len, sequences())) > 6 * WINDOW
    assert_scores_match(
        ScoringPass(model, Budget(model, 120)), reference, sequences(), 3e-4 if "qwen3_" in name else 1e-4
    )

    prompts = sequences(1, count=7)
    results = dict(Generator(model, 6, lambda tokens: tokens[-1] % 5 == 0, Budget(model, 128, 400))(prompts))
    assert results == {i: greedy_until_multiple(reference, prompt, 6, 5) for i, prompt in enumerate(prompts)}


@pytest.mark.parametrize("name", [*WINDOWED, "deepseek_v3"])
def test_a_context_of_many_windows_is_computed_once_and_never_padded(name, monkeypatch):
    model, reference, rng = fastest(build(name)), build(name), np.random.default_rng(0)
    context = rng.integers(2, VOCAB, 250)
    inputs = [np.concatenate([context, [10 + i], rng.integers(2, VOCAB, 5 + 9 * i)]) for i in range(4)]
    passes, padded = spy(monkeypatch, model, "hidden"), spy(monkeypatch, model, "hidden_padded")
    assert_scores_match(ScoringPass(model), reference, inputs)
    assert passes == [250 + sum(len(tokens) - 251 for tokens in inputs)]

    # The window leaves the shared prefix while these are generated.
    prompts = [tokens[: 251 + i] for i, tokens in enumerate(inputs[:3])]
    assert dict(Generator(model, 27, lambda _: False)(prompts)) == {
        i: plain_greedy(reference, prompt, 27) for i, prompt in enumerate(prompts)
    }
    assert not padded


def test_generation_across_the_switch_of_a_long_rope():
    model, prompt = fastest(build("longrope")), sequences(3, count=1, shared=0)[0][:3].repeat(9)
    assert len(prompt) < model.rope_switch < len(prompt) + 12
    assert dict(Generator(model, 12, lambda _: False)([prompt])) == {0: plain_greedy(build("longrope"), prompt, 12)}
    assert_scores_match(ScoringPass(model), build("longrope"), [np.arange(2, 2 + length) for length in (32, 33, 34)])


@pytest.mark.parametrize("name", ["qwen3_5", "recurrent"])
def test_recurrent_layers_compute_at_most_a_tenth_more_than_the_real_tokens(name, monkeypatch):
    model, rng = fastest(build(name)), np.random.default_rng(0)
    inputs = [rng.integers(2, VOCAB, length) for length in rng.lognormal(3, 0.8, 40).astype(int) + 2]
    passes = spy(monkeypatch, model, "hidden_padded")
    ScoringPass(model).submit([Request(tokens, np.array([len(tokens) - 1])) for tokens in inputs], 1)()
    assert sum(passes) <= 1.1 * sum(len(tokens) - 1 for tokens in inputs)
    assert len(passes) < len(inputs) / 3


@pytest.fixture(scope="module", params=["llama", "gpt_oss", "llama4"])
def any_reach(request):
    short = {"gpt_oss": {"sliding_window": 3}, "llama4": {"attention_chunk_size": 3}}.get(request.param, {})
    return fastest(build(request.param, **short)), build(request.param, **short)


@pytest.fixture(scope="module")
def llama():
    return fastest(build()), build()


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=12), min_size=1, max_size=8), st.integers(1, 40))
@pytest.mark.slow
def test_any_forest_scores_each_sequence_as_if_alone(any_reach, lists, budget):
    model, reference = any_reach
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BlockAttention.block_tokens, "cpu", 5)
        assert_scores_match(
            ScoringPass(model, Budget(model, budget)), reference, [np.array(tokens) for tokens in lists]
        )


def test_shared_prefixes_are_computed_once_and_rows_retire(llama, monkeypatch):
    model, passes = llama[0], spy(monkeypatch, llama[0], "hidden")
    prompts = [np.append(np.full(100, 5 + i // 20), [10 + i, 7]) for i in range(40)]
    results = dict(Generator(model, 5, lambda tokens: tokens[-1] % 3 == 0, Budget(model, cache_tokens=400))(prompts))
    assert sum(passes) == 2 * 100 + 40 * 2 + sum(len(tokens) - 1 for tokens in results.values())
    assert results == {i: greedy_until_multiple(llama[1], prompt, 5, 3) for i, prompt in enumerate(prompts)}
    assert len({len(tokens) for tokens in results.values()}) > 2


def test_a_long_example_needs_neither_all_logits_nor_all_masks(llama, monkeypatch):
    monkeypatch.setattr(blocks, "_KEPT_MASK_CELLS", 40_000)
    monkeypatch.setattr("tokenkiln.models.inference.budget._HEAD_CELLS", {"cpu": 20 * VOCAB})
    model, rows = llama[0], spy(monkeypatch, llama[0], "head")
    assert_scores_match(
        ScoringPass(model, Budget(model, 64)), llama[1], [np.random.default_rng(0).integers(2, VOCAB, 500)]
    )
    assert (max(rows), sum(rows)) == (20, 250)


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
def test_the_budget_shrinks_when_memory_runs_out(llama, monkeypatch, error):
    model, said = llama[0], []
    spy(monkeypatch, model, "hidden", 70, error)
    scorer = ScoringPass(model, Budget(model, 4096, warn=said.append))
    assert_scores_match(scorer, llama[1], sequences())
    assert (scorer.budget.tokens, len(said)) == (64, 6)
    spy(monkeypatch, model, "hidden", 1, error)
    with pytest.raises(KilnError, match="out of memory on a single example"):
        assert_scores_match(scorer, llama[1], sequences())


def test_generation_goes_on_with_fewer_rows_when_memory_runs_out(llama, monkeypatch):
    model, begin_step, steps = llama[0], KVCache.begin_step, []

    def limited(cache):
        positions = begin_step(cache)
        steps.append(len(positions))
        if len(steps) > 2 and len(positions) > 3:  # by now some rows have finished
            raise torch.OutOfMemoryError
        return positions

    monkeypatch.setattr(KVCache, "begin_step", limited)
    prompts = sequences(count=20)
    results = list(Generator(model, 8, lambda tokens: tokens[-1] % 7 == 0)(prompts))
    assert steps[2] > 3
    assert sorted(index for index, _ in results) == list(range(20))
    assert dict(results) == {i: greedy_until_multiple(llama[1], prompt, 8, 7) for i, prompt in enumerate(prompts)}


def test_generation_through_transformers_is_retried_smaller(monkeypatch):
    model = fastest(build("convolution"))
    generate = model.model.generate

    def limited(ids, **options):
        if len(ids) > 2:
            raise torch.OutOfMemoryError
        return generate(ids, **options)

    monkeypatch.setattr(model.model, "generate", limited)
    prompts = list(np.random.default_rng(0).integers(2, VOCAB, (5, 9)))
    assert dict(Generator(model, 3, lambda _: False)(prompts)) == {
        i: plain_greedy(build("convolution"), prompt, 3) for i, prompt in enumerate(prompts)
    }


@pytest.mark.parametrize("error", OUT_OF_MEMORY)
@pytest.mark.parametrize("place", [(LanguageModel, "hidden"), (LanguageModel, "head"), (kernels, "fused_gelu")])
def test_a_lack_of_memory_never_picks_a_slower_route(monkeypatch, place, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(*place, fail)
    with pytest.raises(RuntimeError) as raised:
        fastest(build())
    assert raised.value is error


def test_a_missing_kernel_is_named(monkeypatch):
    def missing(*_):
        raise NotImplementedError("no kernel image is available")

    monkeypatch.setattr(blocks, "_fused", missing)
    model = fastest(build())
    assert (model.route, model.fallbacks) == (
        "padded",
        ["prefixes are not shared: NotImplementedError: no kernel image is available"],
    )


def test_decoding_scores_are_not_rounded_to_bfloat16():
    """Qwen2.5's key biases give scores in the hundreds, whose differences are what counts."""
    torch.manual_seed(0)
    query, key, value = torch.randn(4, 1, 64) + 6, torch.randn(2, 41, 64) * 0.3 + 6, torch.randn(2, 41, 64)
    query, key, value = (tensor.bfloat16() for tensor in (query, key, value))
    layer = Layer(Reach(), None, False, 4, 2, 64, 64)
    cache = KVCache([layer], [(key[:, :25], value[:, :25])])
    cache.admit([(key[:, 25:40], value[:, 25:40])], [np.arange(15)])
    cache.begin_step()
    output = cache(query, key[:, 40:], value[:, 40:], Call(0, layer, 0.125))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(t.double() for t in (query, key, value)), enable_gqa=True
    )
    assert (output[0] - exact[:, 0]).norm() < 0.01 * exact.norm()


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

    model = fastest(odd())
    assert model.route == "plain"
    assert "its head cannot run apart from its layers" in model.fallbacks[0]
    assert_scores_match(ScoringPass(model), odd(), sequences())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3", "deepseek_v3"])
def test_bfloat16_keeps_the_fast_route(name, device):
    # Without experts, since rounding can pick another one for a token.
    options = {"initializer_range": 0.1} | ({"first_k_dense_replace": 2} if name == "deepseek_v3" else {})
    model = fastest(build(name, **options).to(device, torch.bfloat16))
    flash = device == "cuda" and name != "gemma2"
    assert (model.route, model.attention.name) == ("forest", "FlashAttention" if flash else "attention in blocks")
    reference = build(name, **options).bfloat16().float()
    assert_scores_match(ScoringPass(model), reference, sequences(), tolerance=0.08)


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


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_long_sequence_on_its_own_needs_no_masks(name, monkeypatch):
    model, tokens = fastest(build(name)), np.arange(200) % VOCAB
    monkeypatch.setattr(blocks, "_LONG_TOKENS", 100)
    monkeypatch.setattr(blocks, "_runs", None)
    scores = ScoringPass(model).submit([Request(tokens, np.arange(1, 200))], 1)()
    expected = plain_logits(build(name), tokens).log_softmax(1)[range(199), tokens[1:]]
    assert scores.actual == pytest.approx(expected.numpy(), abs=1e-4)

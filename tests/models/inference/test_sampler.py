"""Samples follow transformers' distribution, and depend on their own seed alone."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.architectures import build, plain_logits
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.decoding import Generator
from tokenkiln.models.inference.model import LanguageModel
from tokenkiln.models.inference.requests import SamplingParams
from tokenkiln.models.inference.routes import fastest
from tokenkiln.models.inference.sampler import sample

DRAWS = 20_000


def warped(logits, temperature, top_p, top_k):
    scores = logits[None]
    for warper in (TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return scores.softmax(1)[0].double().numpy()


@pytest.mark.parametrize("over", ["seeds", "steps"])
@pytest.mark.parametrize(
    "options", [(1.0, 1.0, None), (0.6, 0.9, None), (1.5, 1.0, 40), (0.8, 0.5, 7), (2.0, 0.3, None)]
)
def test_the_distribution_is_that_of_transformers(options, over):
    logits = torch.randn(700, generator=torch.Generator().manual_seed(0)) * 2
    rising, zeros = np.arange(DRAWS), np.zeros(DRAWS, int)
    seeds, steps = (rising, zeros) if over == "seeds" else (zeros, rising)
    counts = np.bincount(sample(logits.expand(DRAWS, -1), SamplingParams(*options, seeds), steps), minlength=700)
    expected = warped(logits, *options) * DRAWS
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    common = expected > 5
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    assert chi_square < common.sum() + 4 * np.sqrt(2 * common.sum())


@settings(max_examples=40)
@given(st.integers(0, 2**60), st.integers(2, 600), st.floats(0.01, 5), st.floats(0.01, 1), st.integers(1, 700))
def test_a_draw_is_allowed_and_is_the_same_in_any_batch(seed, width, temperature, top_p, top_k):
    logits = torch.randn(5, width, generator=torch.Generator().manual_seed(seed)) * 4
    sampling_params, steps = SamplingParams(temperature, top_p, top_k, range(seed, seed + 5)), np.arange(5)
    for row, token in enumerate(sample(logits, sampling_params, steps).tolist()):
        assert warped(logits[row], temperature, top_p, top_k)[token] > 0
        assert sample(logits[row, None], sampling_params.of([row]), steps[row, None]).item() == token


@pytest.mark.parametrize(
    ("prepare", "cache_tokens"), [(fastest, None), (fastest, 90), (fastest, 1), (LanguageModel, None)]
)
@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_generation_equals_a_plain_loop_whatever_the_batch(architecture, prepare, cache_tokens):
    rng, weights = np.random.default_rng(0), build(architecture)
    prompts = [ids for length in (3, 9, 9, 40) for ids in [np.append([5, 6, 7], rng.integers(2, 99, length))] * 3]
    sampling_params, expected = SamplingParams(0.9, 0.95, 50, range(len(prompts))), {}

    def finished(tokens):
        return tokens[-1] % 7 == 0

    for row, prompt in enumerate(prompts):
        tokens = expected[row] = []
        while len(tokens) < 10 and not (tokens and finished(tokens)):
            logits = plain_logits(weights, [*prompt, *tokens])[-1:]
            tokens.append(sample(logits, sampling_params.of([row]), np.array([len(tokens)])).item())
    model = prepare(weights)
    assert (
        dict(Generator(model, 10, finished, Budget(model, None, cache_tokens), None, sampling_params)(prompts))
        == expected
    )
    assert len({tuple(tokens) for tokens in expected.values()}) > 9

"""Sequences to score, and the comparison with a plain forward pass."""

import numpy as np
import pytest
import torch

from support.architectures import VOCAB, plain_logits
from tokenkiln.models.inference.requests import Request

cuda = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
DEVICES = ["cpu", pytest.param("cuda", marks=cuda)]


def sequences(seed=0, count=9, shared=20):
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
    np.testing.assert_allclose(scores.logprobs, logits.log_softmax(1).topk(5).values, **close)
    np.testing.assert_allclose(
        scores.logprobs + scores.logsumexp[:, None], logits.gather(1, torch.tensor(scores.ids).long()), **close
    )
    np.testing.assert_allclose(scores.actual, logits.log_softmax(1).gather(1, actual)[:, 0], **close)

"""Draws each row's next token, with random numbers that come from the row's own seed and step, never from the batch.

A draw is a race: the token with the largest probability / exponential noise wins, which is exact, and which rounding in
another batch changes only at a near tie. It is run among blocks of tokens and then inside the winning block, so a row
needs a few hundred random numbers and not one for each token.

`top_p` needs no sorting. A token lies inside it if the more likely ones sum to less than `top_p`. If the drawn one does
not, neither does any that is less likely, so those are struck out and the row draws again.
"""

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.devices import upload
from tokenkiln.inference.ranking import top_k
from tokenkiln.inference.requests import Draws
from tokenkiln.util.hashing import scramble

_BLOCK = 256
_CPU_CELLS = 2**20  # at a time, so that the passes over them stay in the cache


def _noise(keys: np.ndarray, count: int, device: torch.device) -> Tensor:
    """[rows, count], exponentially distributed and never 0."""
    bits = scramble(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return upload(-np.log(((bits >> 12) + 0.5) / 2**52).astype(np.float32), device)


def _race(probs: Tensor, keys: np.ndarray) -> Tensor:
    blocks = probs.unflatten(1, (-1, _BLOCK))
    noise = _noise(keys, blocks.shape[1] + _BLOCK, probs.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    inside = blocks[torch.arange(len(probs), device=probs.device), block]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(1)


def sample(logits: Tensor, draws: Draws, steps: np.ndarray) -> Tensor:
    """`draws` has a seed for each row, and `steps` the number of tokens that it has so far."""
    keys = scramble(scramble(np.array(draws.seeds, np.uint64)) + steps.astype(np.uint64))
    rows = max(1, _CPU_CELLS // logits.shape[1]) if logits.is_cpu else len(logits)
    starts = range(0, len(logits), rows)
    return torch.cat([_sample(logits[at : at + rows], draws, keys[at : at + rows]) for at in starts])


def _sample(logits: Tensor, draws: Draws, keys: np.ndarray) -> Tensor:
    scaled = (logits - logits.amax(1, keepdim=True)).div_(draws.temperature)
    if draws.top_k and draws.top_k < logits.shape[1]:
        scaled.masked_fill_(logits < top_k(logits, draws.top_k)[0][:, -1:], -torch.inf)
    probs = scaled.softmax(1)
    if padding := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, padding))
    tokens = drawn = _race(probs, keys)
    waiting = torch.arange(len(probs), device=probs.device)
    while draws.top_p < 1:
        probs *= probs > probs.gather(1, drawn[:, None])
        outside = (probs.sum(1) >= draws.top_p).nonzero()[:, 0]
        if not len(outside):
            break
        probs, waiting, keys = probs[outside], waiting[outside], scramble(keys[outside.cpu().numpy()] + np.uint64(1))
        tokens[waiting] = drawn = _race(probs, keys)
    return tokens

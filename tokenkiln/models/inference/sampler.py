"""Choose tokens from logits: the exact top k, or a random draw.

A draw's random numbers come from its sequence's own seed and step, never from the batch. It is a race: the token with
the largest probability / exponential noise wins, which is exact, and which rounding in another batch changes only at a
near tie. The race is run among blocks of tokens and then inside the winning block, so a draw needs a few hundred random
numbers and not one for each token.

`top_p` needs no sorting. A token lies inside it if the more likely ones sum to less than `top_p`. If the drawn token
does not, neither does any that is less likely, so those are struck out and the draw is repeated.
"""

import numpy as np
import torch
from torch import Tensor

from tokenkiln.core.sampling import scramble
from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.requests import SamplingParams

_RANKING_BLOCK = 32

_BLOCK = 256
_CPU_CELLS = 2**20  # at a time, so that the passes over them stay in the cache


def _ranked(values: Tensor, ids: Tensor, k: int) -> Tensor:
    """Return the columns of the k largest values. torch.topk breaks ties at will, so value and id are ranked as one."""
    bits = (values + 0.0).view(torch.int32)  # -0.0 becomes 0.0
    # Read as integers, positive floats keep their order and negative ones reverse it. Flipping their bits mends that.
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    keys = (ordered.long() << 32) - ids
    if keys.device.type == "mps":  # before torch 2.13, its topk is wrong for int64
        return keys.cpu().topk(k).indices.to(keys.device)
    return keys.topk(k).indices


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the k largest logits of each distribution and their ids, best first, with ties going to the lower id.

    The k blocks of ids with the largest maxima hold them all, so only those blocks are ranked.
    """
    rows, width = logits.shape
    ids = torch.arange(width, device=logits.device).expand(rows, -1)
    blocks = width // _RANKING_BLOCK
    if blocks > 2 * k:
        maxima = logits[:, : blocks * _RANKING_BLOCK].unflatten(1, (blocks, _RANKING_BLOCK)).amax(2)
        best = _ranked(maxima, ids[:, :blocks], k)
        ids = torch.cat(
            [
                (best[:, :, None] * _RANKING_BLOCK + ids[0, :_RANKING_BLOCK]).flatten(1),
                ids[:, blocks * _RANKING_BLOCK :],
            ],
            1,
        )
        logits = logits.gather(1, ids)
    columns = _ranked(logits, ids, k)
    return logits.gather(1, columns), ids.gather(1, columns)


def _noise(keys: np.ndarray, count: int, device: torch.device) -> Tensor:
    """Return `count` exponentially distributed numbers for each key. None is 0."""
    bits = scramble(keys[:, None] + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return upload(-np.log(((bits >> 12) + 0.5) / 2**52).astype(np.float32), device)


def _race(probs: Tensor, keys: np.ndarray) -> Tensor:
    blocks = probs.unflatten(1, (-1, _BLOCK))
    noise = _noise(keys, blocks.shape[1] + _BLOCK, probs.device)
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1)
    inside = blocks[torch.arange(len(probs), device=probs.device), block]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(1)


def sample(logits: Tensor, sampling_params: SamplingParams, steps: np.ndarray) -> Tensor:
    """Draw one token for each sequence. `steps` has the number of tokens that each has generated so far."""
    keys = scramble(scramble(np.array(sampling_params.seeds, np.uint64)) + steps.astype(np.uint64))
    rows = max(1, _CPU_CELLS // logits.shape[1]) if logits.is_cpu else len(logits)
    starts = range(0, len(logits), rows)
    return torch.cat([_sample(logits[at : at + rows], sampling_params, keys[at : at + rows]) for at in starts])


def _sample(logits: Tensor, sampling_params: SamplingParams, keys: np.ndarray) -> Tensor:
    scaled = (logits - logits.amax(1, keepdim=True)).div_(sampling_params.temperature)
    if sampling_params.top_k and sampling_params.top_k < logits.shape[1]:
        scaled.masked_fill_(logits < top_k(logits, sampling_params.top_k)[0][:, -1:], -torch.inf)
    probs = scaled.softmax(1)
    if padding := -probs.shape[1] % _BLOCK:
        probs = torch.nn.functional.pad(probs, (0, padding))
    tokens = drawn = _race(probs, keys)
    waiting = torch.arange(len(probs), device=probs.device)
    while sampling_params.top_p < 1:
        probs *= probs > probs.gather(1, drawn[:, None])
        outside = (probs.sum(1) >= sampling_params.top_p).nonzero()[:, 0]
        if not len(outside):
            break
        probs, waiting, keys = probs[outside], waiting[outside], scramble(keys[outside.cpu().numpy()] + np.uint64(1))
        tokens[waiting] = drawn = _race(probs, keys)
    return tokens

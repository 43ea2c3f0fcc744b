"""Attention over a prefix forest, plugged into a model's own forward pass through transformers' interface.

`BlockAttention` runs on any device. It cuts the nodes into short runs, and gives each run only the keys it can see.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.forest import Forest
from tokenkiln.models.inference.layers import Layer, Reach, attention_named

KeysValues = list[tuple[Tensor, Tensor]]  # for each layer, two tensors of [key heads, tokens, head size]

_NAME = "tokenkiln"

_KEPT_MASK_CELLS = 2**24
_LONG_TOKENS = 2048  # past this, a sequence on its own is quicker without masks


@dataclass(frozen=True)
class Call:
    """What one layer asks of attention, beside its queries, keys and values."""

    number: int  # the layer's index
    layer: Layer
    scale: float
    sinks: Tensor | None = None  # [heads]
    dropout: float = 0.0  # of the weights, in training

    def capped(self, scores: Tensor) -> Tensor:
        """Apply the layer's soft cap, if it has one, to attention scores, which it may overwrite."""
        cap = self.layer.softcap
        return scores.div_(cap).tanh_().mul(cap) if cap else scores

    def softmax(self, scores: Tensor) -> Tensor:
        """Turn float32 scores of [..., key heads, heads for each, queries, keys] into weights, allowing for sinks."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(*scores.shape[-4:-2], 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


class Attention:
    """The attention of one forward pass, which each layer calls in turn."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Take queries, keys and values as [heads, tokens, size], and return [tokens, heads, size]."""
        raise NotImplementedError


class ForestAttention(Attention):
    """Attention in which each node sees itself and its ancestors. With `record`, it keeps the keys and values."""

    name = ""

    def __init__(self, forest: Forest, past: KeysValues | None = None, record: bool = False) -> None:
        self.forest, self._past, self._record = forest, past, record
        self.recorded: KeysValues = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Put the past's keys and values before the new ones, and attend."""
        if self._record:
            self.recorded.append((key, value))
        if self._past:
            past_key, past_value = self._past[call.number]
            key, value = torch.cat([past_key, key], 1), torch.cat([past_value, value], 1)
        return self.attend(query, key, value, call)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Attend from the queries of the new nodes to the keys and values of all nodes, past ones included."""
        raise NotImplementedError


@dataclass
class _Pass:
    attention: Attention
    layers: Iterator[tuple[int, Layer]]
    positions: Tensor
    query_scaling: Sequence[Any]


_active: ContextVar[_Pass] = ContextVar(_NAME)


def query_scaling_modules(body: Any) -> list[Any]:
    """Find Llama 4's layers that scale each query by its index, which in a forest is not its position."""
    return [part for part in body.modules() if getattr(part, "attn_temperature_tuning", False) and not part.use_rope]


def _scale_queries(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    steps = torch.floor((positions.to(query.device).float() + 1) / module.floor_scale)
    return (query * (torch.log1p(steps) * module.attn_scale + 1)[:, None]).to(query.dtype)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    active = _active.get()
    if module in active.query_scaling:
        query = _scale_queries(module, query, active.positions)
    number, layer = next(active.layers)
    call = Call(number, layer, options.get("scaling") or query.shape[-1] ** -0.5, options.get("s_aux"))
    return active.attention(query[0], key[0], value[0], call)[None], None


AttentionInterface.register(_NAME, _forward)


@contextmanager
def attending(
    config: Any, attention: Attention, layers: Sequence[Layer], positions: Tensor, query_scaling: Sequence[Any]
) -> Iterator[None]:
    """Make the model's layers call `attention` for one forward pass."""
    token = _active.set(_Pass(attention, enumerate(layers), positions, query_scaling))
    for module in query_scaling:
        module.attn_temperature_tuning = False
    try:
        with attention_named(config, _NAME):
            yield
    finally:
        for module in query_scaling:
            module.attn_temperature_tuning = True
        _active.reset(token)


@dataclass
class _Block:
    queries: slice  # the block's range among the new nodes
    nodes: Tensor  # its keys: some ancestors of its first node, then its own nodes
    span: slice | None  # the same nodes if they lie side by side, which saves a copy
    ends: Tensor
    positions: Tensor
    kept_mask: Tensor | None = None

    def keys_of(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.span] if self.span else tensor.index_select(1, self.nodes)

    def mask(self, reach: Reach, dtype: torch.dtype) -> Tensor:
        """Return a mask of [queries, keys], with 0 where the query sees the key and -inf elsewhere."""
        if self.kept_mask is not None:
            return self.kept_mask
        size = self.queries.stop - self.queries.start
        queries, first = self.nodes[-size:, None], reach.first(self.positions[-size:, None])
        hidden = (self.nodes > queries) | (queries >= self.ends) | (self.positions < first)
        return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class BlockAttention(ForestAttention):
    """Forest attention with torch's own operations, a short run of queries at a time."""

    name = "attention in blocks"
    block_tokens = {"cuda": 512, "cpu": 96}  # a GPU pays more for each call, and a CPU for each masked score

    def __init__(self, forest: Forest, past: KeysValues | None = None, record: bool = False) -> None:
        super().__init__(forest, past, record)
        self._blocks: dict[tuple[torch.device, Reach], list[_Block]] = {}  # a model may be spread over several cards

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Attend block by block. The blocks are cut once, and shared by all layers with the same reach."""
        reach = call.layer.reach
        is_plain = not (call.layer.softcap or call.sinks is not None)
        is_one_run = len(self.forest.paths) == 1 and not self.forest.past and reach == Reach()
        if query.is_cpu and is_plain and is_one_run and query.shape[1] > _LONG_TOKENS and value.shape == key.shape:
            return _fused(query, key, value, None, call).transpose(0, 1)
        if (query.device, reach) not in self._blocks:
            self._blocks[query.device, reach] = list(self._cut(reach, query))
        attend = _fused if is_plain else _written_out
        output = query.new_empty(query.shape[1], query.shape[0], value.shape[2])
        for block in self._blocks[query.device, reach]:
            mask = block.mask(reach, query.dtype)
            part = attend(query[:, block.queries], block.keys_of(key), block.keys_of(value), mask, call)
            output[block.queries] = part.transpose(0, 1)
        return output

    def _cut(self, reach: Reach, like: Tensor) -> Iterator[_Block]:
        forest = self.forest
        positions = np.concatenate([np.arange(forest.past), forest.positions])
        start, cells = forest.past, 0
        for ancestors, size in _runs(forest, self.block_tokens.get(like.device.type, self.block_tokens["cpu"])):
            own = np.arange(start, start + size)
            keys = np.concatenate([ancestors[reach.first(positions[own]).min() :], own])
            span = slice(int(keys[0]), start + size) if keys[0] + len(keys) == start + size else None
            nodes, ends, places = upload(np.stack([keys, forest.ends[keys], positions[keys]]), like.device)
            block = _Block(slice(start - forest.past, start - forest.past + size), nodes, span, ends, places)
            cells += size * len(keys)
            # All masks of a very long example would take memory that grows with the square of its length.
            if cells <= _KEPT_MASK_CELLS:
                block.kept_mask = block.mask(reach, like.dtype)
            yield block
            start += size


def _runs(forest: Forest, most: int) -> Iterator[tuple[np.ndarray, int]]:
    """Cut the new nodes into runs of at most `most`. Yield the ancestors of each run's first node, and its length."""
    ancestors, size = np.empty(0, np.int64), 0
    for path, added in zip(forest.paths, forest.added, strict=True):
        if not added:
            continue
        for piece in np.array_split(np.arange(len(path) - added, len(path)), math.ceil(added / most)):
            if size and size + len(piece) > most:
                yield ancestors, size
                size = 0
            if not size:
                ancestors = path[: piece[0]]
            size += len(piece)
    yield ancestors, size


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, call: Call) -> Tensor:
    """Call torch's fused attention, which is causal if there is no mask."""
    return torch.nn.functional.scaled_dot_product_attention(
        query[None],
        key[None],
        value[None],
        mask,
        dropout_p=call.dropout,
        is_causal=mask is None,
        scale=call.scale,
        enable_gqa=len(key) != len(query),
    )[0]


def _written_out(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, call: Call) -> Tensor:
    """Compute attention step by step, for soft caps and sinks, which torch's fused attention lacks."""
    heads, size, _ = query.shape
    grouped = (query.float() * call.scale).reshape(len(key), -1, query.shape[2])
    scores = call.capped(grouped @ key.float().transpose(1, 2)).unflatten(1, (-1, size)).add_(mask)
    weights = torch.nn.functional.dropout(call.softmax(scores), call.dropout).to(value.dtype)
    return (weights.flatten(1, 2) @ value).view(heads, size, -1)

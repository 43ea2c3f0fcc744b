"""Attention over a forest, plugged into the model's own forward pass through transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from tokenkiln.inference.forest import Forest

KeysValues = list[tuple[Tensor, Tensor]]  # for each layer, two tensors of [key heads, tokens, head size]

_NAME = "tokenkiln"
_CHANGES_SCORES = ("softcap", "s_aux", "sinks", "position_bias", "alibi", "head_mask", "indices")
_BLOCK_TOKENS = 192
_KEPT_MASK_CELLS = 2**24


class Unsupported(Exception):
    """The model's attention is more than a softmax over earlier tokens."""


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without making the host wait for the GPU's queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Attention:
    """Serves one forward pass, layer after layer. Takes [heads, tokens, size] and gives [tokens, heads, size]."""

    layer = 0

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        raise NotImplementedError


_active: ContextVar[Attention] = ContextVar(_NAME)


def _forward(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    if mask is not None or any(options.get(name) is not None for name in _CHANGES_SCORES):
        raise Unsupported
    attention = _active.get()
    output = attention(query[0], key[0], value[0], options.get("scaling") or query.shape[-1] ** -0.5)
    attention.layer += 1
    return output[None], None


AttentionInterface.register(_NAME, _forward)


@contextmanager
def attending(config: Any, attention: Attention) -> Iterator[None]:
    usual, token = config._attn_implementation, _active.set(attention)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
        _active.reset(token)


class ForestAttention(Attention):
    """Each node attends to its ancestors. With `record`, keeps the new nodes' keys and values."""

    def __init__(self, forest: Forest, past: KeysValues | None = None, record: bool = False) -> None:
        self.forest, self._past, self._record = forest, past, record
        self.recorded: KeysValues = []
        self._prepared: dict[torch.device, Any] = {}  # a model may be spread over several cards

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if self._record:
            self.recorded.append((key, value))
        if self._past:
            key, value = (torch.cat(pair, 1) for pair in zip(self._past[self.layer], (key, value), strict=True))
        if query.device not in self._prepared:
            self._prepared[query.device] = self._prepare(query)
        return self._attend(query, key, value, scale, self._prepared[query.device])

    def _prepare(self, like: Tensor) -> Any:
        raise NotImplementedError

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, prepared: Any) -> Tensor:
        raise NotImplementedError


class BlockAttention(ForestAttention):
    """Works anywhere: short runs of nodes, each against its first node's ancestors and itself."""

    def _blocks(self) -> Iterator[tuple[np.ndarray, int]]:
        """Each block's ancestors and its number of nodes."""
        ancestors, size = np.empty(0, np.int64), 0
        for path, added in zip(self.forest.paths, self.forest.added, strict=True):
            for piece in (
                np.array_split(np.arange(len(path) - added, len(path)), -(-added // _BLOCK_TOKENS)) if added else ()
            ):
                if size and size + len(piece) > _BLOCK_TOKENS:
                    yield ancestors, size
                    size = 0
                ancestors, size = ancestors if size else path[: piece[0]], size + len(piece)
        yield ancestors, size

    def _prepare(self, like: Tensor) -> Any:
        blocks, start, cells = [], self.forest.past, 0
        for ancestors, size in self._blocks():
            keys = np.concatenate([ancestors, np.arange(start, start + size)])
            nodes, ends = upload(keys, like.device), upload(self.forest.ends[keys], like.device)
            cells += size * len(keys)
            # All masks of a very long example would take memory that grows with the square of its length.
            mask = _mask(nodes, ends, size, like.dtype) if cells <= _KEPT_MASK_CELLS else None
            blocks.append((start - self.forest.past, size, nodes, ends, mask))
            start += size
        return blocks

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, prepared: Any) -> Tensor:
        output = query.new_empty(query.shape[1], query.shape[0], value.shape[2])
        for start, size, nodes, ends, mask in prepared:
            output[start : start + size] = torch.nn.functional.scaled_dot_product_attention(
                query[None, :, start : start + size],
                key.index_select(1, nodes)[None],
                value.index_select(1, nodes)[None],
                _mask(nodes, ends, size, query.dtype) if mask is None else mask,
                scale=scale,
                enable_gqa=len(key) != len(query),
            )[0].transpose(0, 1)
        return output


def _mask(nodes: Tensor, ends: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    queries = nodes[-size:, None]
    hidden = (nodes > queries) | (queries >= ends)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class FlashAttention(ForestAttention):
    """CUDA: one variable-length FlashAttention call a layer, each sequence's own nodes against its whole path."""

    def _prepare(self, like: Tensor) -> Any:
        paths = [path for path, added in zip(self.forest.paths, self.forest.added, strict=True) if added]
        queries, keys = [added for added in self.forest.added if added], [len(path) for path in paths]
        offsets = [upload(np.cumsum([0, *lengths], dtype=np.int32), like.device) for lengths in (queries, keys)]
        return upload(np.concatenate(paths), like.device), (*offsets, max(queries), max(keys))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, prepared: Any) -> Tensor:
        nodes, layout = prepared
        key, value = (tensor.transpose(0, 1).index_select(0, nodes) for tensor in (key, value))
        return self.kernel(query.transpose(0, 1), key, value, *layout, scale)

    @staticmethod
    def kernel(query: Tensor, key: Tensor, value: Tensor, *layout_and_scale: Any) -> Tensor:
        # Its causal mask is aligned to the last key, which is what a suffix of a path needs.
        *layout, scale = layout_and_scale
        return torch.ops.aten._flash_attention_forward(query, key, value, *layout, 0.0, True, False, scale=scale)[0]

"""Our attention, plugged into the model's own forward pass through transformers' attention interface."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tokenkiln.inference.forest import Forest
from tokenkiln.inference.layers import Layer, attention_named

KeysValues = list[tuple[Tensor, Tensor]]  # for each layer, two tensors of [key heads, tokens, head size]

_NAME = "tokenkiln"


@dataclass(frozen=True)
class Call:
    """One layer's request for attention, beside its queries, keys and values."""

    number: int  # of the layer
    layer: Layer
    scale: float
    sinks: Tensor | None = None  # [heads]

    def capped(self, scores: Tensor) -> Tensor:
        cap = self.layer.softcap
        return scores.div_(cap).tanh_().mul_(cap) if cap else scores

    def softmax(self, scores: Tensor) -> Tensor:
        """The weights for float32 scores of [..., key heads, heads for each, queries, keys]."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(*scores.shape[-4:-2], 1, 1).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


class Attention:
    """Serves one forward pass, layer after layer. Takes [heads, tokens, size] and gives [tokens, heads, size]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        raise NotImplementedError


class ForestAttention(Attention):
    """Each node attends to itself and its ancestors within reach. With `record`, keeps the new keys and values."""

    name = ""

    def __init__(self, forest: Forest, past: KeysValues | None = None, record: bool = False) -> None:
        self.forest, self._past, self._record = forest, past, record
        self.recorded: KeysValues = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        if self._record:
            self.recorded.append((key, value))
        if self._past:
            past_key, past_value = self._past[call.number]
            key, value = torch.cat([past_key, key], 1), torch.cat([past_value, value], 1)
        return self.attend(query, key, value, call)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """The keys and values are those of all nodes, and the queries those of the new ones."""
        raise NotImplementedError


@dataclass
class _Pass:
    attention: Attention
    layers: Iterator[tuple[int, Layer]]
    positions: Tensor
    heated: Sequence[Any]


_active: ContextVar[_Pass] = ContextVar(_NAME)


def heated_modules(body: Any) -> list[Any]:
    """Llama 4's layers that scale each query by its index in the batch, which in a forest is not its position."""
    return [part for part in body.modules() if getattr(part, "attn_temperature_tuning", False) and not part.use_rope]


def _heat(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    steps = torch.floor((positions.to(query.device).float() + 1) / module.floor_scale)
    return (query * (torch.log1p(steps) * module.attn_scale + 1)[:, None]).to(query.dtype)


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    active = _active.get()
    if module in active.heated:
        query = _heat(module, query, active.positions)
    number, layer = next(active.layers)
    call = Call(number, layer, options.get("scaling") or query.shape[-1] ** -0.5, options.get("s_aux"))
    return active.attention(query[0], key[0], value[0], call)[None], None


AttentionInterface.register(_NAME, _forward)


@contextmanager
def attending(
    config: Any, attention: Attention, layers: Sequence[Layer], positions: Tensor, heated: Sequence[Any]
) -> Iterator[None]:
    """For one forward pass, the model's attention is `attention`."""
    token = _active.set(_Pass(attention, enumerate(layers), positions, heated))
    for module in heated:
        module.attn_temperature_tuning = False
    try:
        with attention_named(config, _NAME):
            yield
    finally:
        for module in heated:
            module.attn_temperature_tuning = True
        _active.reset(token)

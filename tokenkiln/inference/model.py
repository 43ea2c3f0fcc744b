"""A causal model split into body and head, with the fastest route that reproduces its plain forward pass."""

import copy
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.attention import (
    Attention,
    BlockAttention,
    FlashAttention,
    ForestAttention,
    Unsupported,
    attending,
    upload,
)
from tokenkiln.inference.forest import Forest
from tokenkiln.inference.tuning import tune, untune

_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")
_CONTEXTS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


def _smallest(config: Any, names: Sequence[str]) -> int:
    values = (getattr(config, name, None) for name in names)
    return min((value for value in values if isinstance(value, int) and value > 0), default=sys.maxsize)


def context_length(config: Any) -> int:
    """sys.maxsize for a model with no limit."""
    config = config.get_text_config()
    length, rope = _smallest(config, _CONTEXTS), getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "yarn":
        length = max(length, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", length)))
    return length


class LanguageModel:
    """`route` is "forest" (shared prefixes, no padding), "padded" (right-padded batches) or "plain" (one at a time)."""

    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.device: torch.device = model.get_input_embeddings().weight.device
        self.vocab_size: int = model.get_input_embeddings().weight.shape[0]
        self.context = context_length(model.config)
        rope = getattr(self.config, "rope_parameters", None) or {}
        # Past this length the rotary frequencies change for a whole batch, so longer sequences never join shorter ones.
        self.rope_switch: int = (
            rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize
        )
        self.forest_limit = min(_smallest(self.config, _WINDOWS), self.rope_switch)
        self.attention: type[ForestAttention] = BlockAttention
        self.route = "plain"
        self.cache_bytes_per_token = 0
        with torch.inference_mode():
            self._choose_route()

    def hidden(self, tokens: np.ndarray, positions: np.ndarray, attention: Attention) -> Tensor:
        inputs = {"input_ids": upload(tokens[None], self.device), "position_ids": upload(positions[None], self.device)}
        with attending(self.model.config, attention):
            hidden = self._body(**inputs, use_cache=False)[0][0]
        if attention.layer != self.config.num_hidden_layers:
            raise Unsupported
        return hidden

    def hidden_padded(self, sequences: Sequence[np.ndarray]) -> Tensor:
        """[sequences, longest, width]. Padding on the right is invisible to any causal model, recurrent ones too."""
        real = np.arange(max(map(len, sequences))) < np.array([len(sequence) for sequence in sequences])[:, None]
        tokens = np.zeros(real.shape, np.int64)
        tokens[real] = np.concatenate(sequences)
        inputs = {
            "input_ids": upload(tokens, self.device),
            "attention_mask": upload(real.astype(np.int64), self.device),
        }
        return (
            self.model(**inputs, use_cache=False).logits
            if self.route == "plain"
            else self._body(**inputs, use_cache=False)[0]
        )

    def head(self, hidden: Tensor) -> Tensor:
        """float32 logits. The model's own forward runs around a stand-in body, so soft caps and logit scales apply."""
        if self.route == "plain":
            return hidden.float()
        output = copy.copy(self._body_output)
        output["last_hidden_state"] = hidden[None]
        own = vars(self._body).get("forward")
        self._body.forward = lambda *args, **kwargs: output
        try:
            tokens = torch.zeros((1, len(hidden)), dtype=torch.long, device=self.device)
            return self.model(input_ids=tokens, use_cache=False).logits[0].float()
        finally:
            del self._body.forward
            if own:
                self._body.forward = own

    def _choose_route(self) -> None:
        length = min(20, self.forest_limit, self.context)
        a, b = (np.arange(2 * length).reshape(2, length) * 7919 + 11) % self.vocab_size
        probes = [a, np.concatenate([a[: length // 3], b[: length // 2]]), b[1:]]
        expected = torch.cat([self.hidden_padded([probe])[0] for probe in probes]).float()

        forests: list[type[ForestAttention]] = [BlockAttention]
        if self.device.type == "cuda" and self.model.dtype != torch.float32:
            forests.insert(0, FlashAttention)
        # Recurrent state, and scaling by a token's index in the batch, can hide below any tolerance on a short probe.
        if getattr(self.model, "_is_stateful", False) or getattr(self.config, "attn_temperature_tuning", False):
            forests = []
        tuned = tune(self.model)
        self.route = "padded"
        if not self._reproduces(expected, probes, None):
            untune(tuned)
            if not self._reproduces(expected, probes, None):
                self.route = "plain"
                return
        for attention in forests:
            if self._reproduces(expected, probes, attention):
                self.route, self.attention = "forest", attention
                return

    def _reproduces(self, expected: Tensor, probes: list[np.ndarray], kind: type[ForestAttention] | None) -> bool:
        try:
            if kind is None:
                self._find_body()
                hidden = torch.cat(
                    [row[: len(probe)] for row, probe in zip(self.hidden_padded(probes), probes, strict=True)]
                )
            else:
                forest = Forest.grow(probes)
                attention = kind(forest, record=True)
                hidden = self.hidden(forest.tokens, forest.positions, attention)[np.concatenate(forest.paths)]
                self.cache_bytes_per_token = sum(
                    key[:, 0].nbytes + value[:, 0].nbytes for key, value in attention.recorded
                )
            error = (self.head(hidden).to(expected.device) - expected).abs()
        except Exception:  # whatever a model does when it is used in a way that it was not written for
            return False
        spread = expected.std(-1).mean()
        if self.model.dtype == torch.float32:
            return bool(error.max() <= 2e-4 * spread + 1e-5 * expected.abs().max())
        return bool(error.mean() <= 0.05 * spread + 0.005 * expected.abs().mean())

    def _find_body(self) -> None:
        base = self.model.base_model
        self._body: Any = getattr(base, "decoder", base)
        self._body_output = self._body(
            input_ids=torch.zeros((1, 1), dtype=torch.long, device=self.device), use_cache=False
        )

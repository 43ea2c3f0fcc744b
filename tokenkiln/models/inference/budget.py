"""Limit how much work one forward pass may take, and lower that limit when memory runs out."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tokenkiln.core.errors import KilnError
from tokenkiln.models.inference.devices import is_out_of_memory, release_memory
from tokenkiln.models.inference.kv_cache import numbers_per_token
from tokenkiln.models.inference.model import LanguageModel

_BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
_HEAD_CELLS = {"cuda": 2**27, "cpu": 7 * 2**20}  # on a CPU, small enough for the allocator to reuse its memory
_MOST_SEQUENCES = 256
_CPU_CACHE_BYTES = 2**31
_SHARE_OF_FREE_MEMORY = 0.75  # the GPU memory for the cache. The rest is for the forward passes


def _estimated_numbers_per_token(config: Any) -> int:
    """Estimate a token's keys and values from the config, off the forest route. Recurrent layers hold none."""
    heads = getattr(config, "num_attention_heads", 0)
    if not heads:
        return 0
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    layers = sum(kind not in ("linear_attention", "conv", "mamba") for kind in kinds)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return layers * (getattr(config, "num_key_value_heads", None) or heads) * 2 * head_size


class Budget:
    """The sizes of a model's batches. They only ever shrink."""

    def __init__(
        self,
        model: LanguageModel,
        tokens: int | None = None,
        cache_tokens: int | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        kind = "cuda" if model.device.type == "cuda" else "cpu"
        self.tokens = tokens or _BATCH_TOKENS[kind]  # in one forward pass
        self.head_positions = max(1, _HEAD_CELLS[kind] // model.vocab_size)
        self.sequences = _MOST_SEQUENCES  # how many sequences are generated side by side
        self._model, self._cache_tokens, self._warn = model, cache_tokens, warn
        self.sequences_in_use = 1  # generation keeps this current, so that `shrinking` knows what to halve

    def cache_tokens(self) -> int:
        """Return how many tokens' keys and values generation may hold from now on."""
        model = self._model
        if self._cache_tokens:
            return self._cache_tokens
        n_bytes = _CPU_CACHE_BYTES
        if model.device.type == "cuda":
            release_memory(model.device)  # what torch has cached would count as used
            n_bytes = int(torch.cuda.mem_get_info(model.device)[0] * _SHARE_OF_FREE_MEMORY)
        numbers = numbers_per_token(model.layers) or _estimated_numbers_per_token(model.body.config)
        return n_bytes // (model.model.dtype.itemsize * max(1, numbers))

    @contextmanager
    def shrinking(self) -> Iterator[None]:
        """Catch an out-of-memory error from the block and halve the budget, so that the caller's loop can retry."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.tokens == self.head_positions == self.sequences_in_use == 1:
                raise KilnError(
                    f"{self._model.device} runs out of memory on a single example. Set runtime.device_map: auto to use "
                    "several cards, or shorten the examples (format.max_tokens, or the task's max_new_tokens)."
                ) from None
            traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            release_memory(self._model.device)
            self.tokens, self.head_positions = max(1, self.tokens // 2), max(1, self.head_positions // 2)
            if self.sequences_in_use > 1:
                self.sequences = self.sequences_in_use = self.sequences_in_use // 2
            self._warn(f"out of memory, so trying again with at most {self.tokens:,} tokens a pass.")

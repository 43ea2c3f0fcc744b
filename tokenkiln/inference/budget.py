"""How much work one step may take. It shrinks when memory runs out, and stays smaller."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from tokenkiln.inference.devices import is_out_of_memory, release_memory
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.slots import bytes_per_token
from tokenkiln.util.errors import KilnError

_BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
_HEAD_CELLS = {"cuda": 2**27, "cpu": 7 * 2**20}  # on a CPU, small enough for the allocator to reuse its memory
_MOST_ROWS = 256
_CPU_CACHE_BYTES = 2**31


class Budget:
    def __init__(
        self,
        model: LanguageModel,
        tokens: int | None = None,
        cache_tokens: int | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        kind = "cuda" if model.device.type == "cuda" else "cpu"
        self.tokens = tokens or _BATCH_TOKENS[kind]  # in one forward pass
        self.head_rows = max(1, _HEAD_CELLS[kind] // model.vocab_size)
        self.rows = _MOST_ROWS  # that are generated side by side
        self._model, self._cache_tokens, self._warn = model, cache_tokens, warn
        self._rows_in_use = 1

    def slots(self, wanted: int, length: int) -> int:
        """How many of `wanted` sequences may hold their keys and values at once."""
        model, cache_tokens = self._model, self._cache_tokens
        if not cache_tokens:
            on_cuda = model.device.type == "cuda"
            if on_cuda:
                release_memory(model.device)  # what torch has cached would count as used
            n_bytes = torch.cuda.mem_get_info(model.device)[0] // 2 if on_cuda else _CPU_CACHE_BYTES
            cache_tokens = n_bytes // bytes_per_token(model.layers, model.model.dtype)
        self._rows_in_use = max(1, min(wanted, self.rows, cache_tokens // length))
        return self._rows_in_use

    @contextmanager
    def shrinking(self) -> Iterator[None]:
        """If memory runs out inside, halves the budget and returns, so that the caller's loop tries again."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if self.tokens == self.head_rows == self._rows_in_use == 1:
                raise KilnError(
                    f"{self._model.device} runs out of memory on a single example. Set runtime.device_map: auto to use "
                    "several cards, or shorten the examples (format.max_tokens, or the task's max_new_tokens)."
                ) from None
            traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
            release_memory(self._model.device)
            self.tokens, self.head_rows = max(1, self.tokens // 2), max(1, self.head_rows // 2)
            if self._rows_in_use > 1:
                self.rows = self._rows_in_use = self._rows_in_use // 2
            self._warn(f"out of memory, so trying again with at most {self.tokens:,} tokens a pass.")

"""Greedy generation. Shared prefixes are computed once, finished rows retire, and waiting ones take their place."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenkiln.errors import KilnError
from tokenkiln.inference.attention import KeysValues, upload
from tokenkiln.inference.forest import Forest, batches, lexical_order, shared_length
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.scoring import default_budget
from tokenkiln.inference.slots import Slots
from tokenkiln.sampling import equal_lengths

Finished = Callable[[list[int]], bool]  # given the tokens generated so far
_MAX_SLOTS = 256
_CPU_CACHE_BYTES = 2**31
_OWN_GROUP_ROWS, _OWN_GROUP_TOKENS = 16, 64  # this many prompts that share this much more get their own prefix


@dataclass
class _Row:
    index: int
    stored: int  # tokens in its slot
    tokens: list[int]


class Generator:
    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int,
        finished: Finished,
        budget: int | None = None,
        cache_tokens: int | None = None,
        vocab_size: int | None = None,
    ) -> None:
        self._model, self._max_new, self._finished, self._vocab_size = model, max_new_tokens, finished, vocab_size
        self._budget, self._cache_tokens = budget or default_budget(model), cache_tokens

    @torch.inference_mode()
    def __call__(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index and new tokens, as it finishes."""
        limit = self._model.forest_limit if self._model.route == "forest" else 0
        fast = [len(prompt) + self._room(prompt) <= limit for prompt in prompts]
        for prefix, group in _prefix_groups(prompts, [i for i in lexical_order(prompts) if fast[i]]):
            yield from self._continuous(prompts, prefix, group)
        rest = [i for i in range(len(prompts)) if not fast[i]]
        for batch in equal_lengths([*map(len, prompts)], rest, lambda n: max(1, self._budget // (n + self._max_new))):
            yield from zip(batch, self._with_transformers(np.stack([prompts[i] for i in batch])), strict=True)

    def _room(self, prompt: np.ndarray) -> int:
        return min(self._max_new, self._model.context - len(prompt) + 1)

    def _pick(self, hidden: Tensor) -> list[int]:
        best = self._model.head(hidden)[:, : self._vocab_size].max(1)
        if not best.values.isfinite().all():
            raise KilnError("the model gave logits that are not finite. Try dtype: float32.")
        return best.indices.tolist()

    def _slot_count(self, length: int) -> int:
        device = self._model.device
        n_bytes = torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else _CPU_CACHE_BYTES
        return max(1, min(_MAX_SLOTS, (self._cache_tokens or n_bytes // self._model.cache_bytes_per_token) // length))

    def _prefill(
        self, sequences: list[np.ndarray], past: KeysValues | None
    ) -> tuple[list[np.ndarray], Tensor, KeysValues]:
        forest = Forest.grow(sequences, past[0][0].shape[1] if past else 0)
        attention = self._model.attention(forest, past, record=True)
        hidden = self._model.hidden(forest.tokens, forest.positions, attention)
        return [path[forest.past :] - forest.past for path in forest.paths], hidden, attention.recorded

    def _continuous(
        self, prompts: Sequence[np.ndarray], prefix: int, group: list[int]
    ) -> Iterator[tuple[int, list[int]]]:
        past = None
        if prefix:
            past = [
                (key.contiguous(), value.contiguous())
                for key, value in self._prefill([prompts[group[0]][:prefix]], None)[2]
            ]
        suffixes = [prompt[prefix:] for prompt in prompts]
        length = max(len(suffixes[i]) + self._room(prompts[i]) for i in group)
        capacity = min(len(group), self._slot_count(length))
        slots, waiting = Slots(past, capacity, length), deque(group)
        live: list[_Row] = []
        while waiting or live:
            free = capacity - len(live)
            if waiting and free >= min(
                len(waiting), max(1, capacity // 8)
            ):  # admitting costs a pass, so wait for a few
                admitted = [waiting.popleft() for _ in range(min(free, len(waiting)))]
                for batch in batches(suffixes, admitted, self._budget):
                    paths, hidden, recorded = self._prefill([suffixes[i] for i in batch], past)
                    slots.admit(len(live), recorded, paths)
                    firsts = self._pick(hidden[upload(np.array([path[-1] for path in paths]), hidden.device)])
                    live += [_Row(i, len(suffixes[i]), [token]) for i, token in zip(batch, firsts, strict=True)]
            else:
                stored = np.array([row.stored for row in live])
                slots.begin_step(stored)
                hidden = self._model.hidden(np.array([row.tokens[-1] for row in live]), prefix + stored, slots)
                for row, token in zip(live, self._pick(hidden), strict=True):
                    row.stored += 1
                    row.tokens.append(token)
            for slot in reversed(range(len(live))):
                row = live[slot]
                if len(row.tokens) >= self._room(prompts[row.index]) or self._finished(row.tokens):
                    yield row.index, row.tokens
                    last = live.pop()
                    if last is not row:
                        slots.move(len(live), slot, last.stored)
                        live[slot] = last

    def _with_transformers(self, batch: np.ndarray) -> list[list[int]]:
        """For windows and recurrent layers. Prompts of one length need no padding, which not every model ignores."""
        from transformers import GenerationConfig, StoppingCriteriaList

        model, start = self._model.model, batch.shape[1]
        ended: dict[int, list[int]] = {}

        def stop(ids: Tensor, scores: Any, **_: Any) -> Tensor:
            for row, tokens in enumerate(ids[:, start:].tolist()):
                if row not in ended and self._finished(tokens):
                    ended[row] = tokens
            return torch.tensor([row in ended for row in range(len(ids))], device=ids.device)

        padding = list(range(self._vocab_size or self._model.vocab_size, self._model.vocab_size)) or None
        usual = model.generation_config  # it may ask for sampling or a repetition penalty
        model.generation_config = GenerationConfig(
            max_new_tokens=self._room(batch[0]), pad_token_id=0, suppress_tokens=padding
        )
        try:
            ids = upload(batch.astype(np.int64), self._model.device)
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), stopping_criteria=StoppingCriteriaList([stop])
            )
        finally:
            model.generation_config = usual
        return [ended.get(row, tokens) for row, tokens in enumerate(output[:, start:].tolist())]


def _prefix_groups(prompts: Sequence[np.ndarray], order: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Groups of prompts, each with the length of the prefix that all of them share."""

    def common(group: list[int]) -> int:
        shared = shared_length(prompts[group[0]], prompts[group[-1]])
        return min(shared, min(len(prompts[i]) for i in group) - 1) if len(group) > 1 else 0

    if not order:
        return
    enough = common(order) + _OWN_GROUP_TOKENS
    cuts = [n for n, (a, b) in enumerate(pairwise(order), 1) if shared_length(prompts[a], prompts[b]) < enough]
    runs = [order[start:end] for start, end in pairwise([0, *cuts, len(order)])]
    rest = [i for run in runs if len(run) < _OWN_GROUP_ROWS for i in run]
    yield from (
        (common(group), group) for group in [*(run for run in runs if len(run) >= _OWN_GROUP_ROWS), rest] if group
    )

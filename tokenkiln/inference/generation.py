"""Generation. Shared prefixes are computed once, finished rows retire, and waiting ones take their place."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.attention import KeysValues
from tokenkiln.inference.budget import Budget
from tokenkiln.inference.devices import upload
from tokenkiln.inference.forest import Forest, batches, lexical_order, shared_length
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.requests import NOT_FINITE, Draws
from tokenkiln.inference.sampler import sample
from tokenkiln.inference.slots import Slots
from tokenkiln.util.errors import KilnError
from tokenkiln.util.sampling import equal_lengths

Finished = Callable[[list[int]], bool]  # given the tokens generated so far
_OWN_GROUP_ROWS, _OWN_GROUP_TOKENS = 16, 64  # this many prompts that share this much more get their own prefix


@dataclass
class _Row:
    index: int
    tokens: list[int]  # its slot holds all but the last


class Generator:
    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int,
        finished: Finished,
        budget: Budget | None = None,
        vocab_size: int | None = None,
        draws: Draws | None = None,
    ) -> None:
        """Greedy without `draws`. For several samples of a prompt, give it several times: it is computed once."""
        self._draws = draws
        self._model, self._max_new, self._finished, self._vocab_size = model, max_new_tokens, finished, vocab_size
        self._budget = budget or Budget(model)

    def __call__(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index and new tokens, as it finishes. If memory runs out, unfinished rows start again."""
        waiting = dict.fromkeys(lexical_order(prompts))
        while waiting:
            with self._budget.shrinking():
                for index, tokens in self._generate(prompts, list(waiting)):
                    del waiting[index]
                    yield index, tokens

    @torch.inference_mode()
    def _generate(self, prompts: Sequence[np.ndarray], order: list[int]) -> Iterator[tuple[int, list[int]]]:
        model = self._model
        limit = min(model.forest_limit, model.rope_switch) if model.route == "forest" else 0
        fast = [len(prompt) + self._room(prompt) <= limit for prompt in prompts]
        for prefix, group in _prefix_groups(prompts, [i for i in order if fast[i]]):
            yield from self._continuous(prompts, prefix, group)
        rest, lengths = [i for i in order if not fast[i]], [len(prompt) for prompt in prompts]
        for batch in equal_lengths(lengths, rest, lambda n: max(1, self._budget.tokens // (n + self._max_new))):
            yield from zip(batch, self._with_transformers(np.stack([prompts[i] for i in batch]), batch), strict=True)

    def _room(self, prompt: np.ndarray) -> int:
        return min(self._max_new, self._model.context - len(prompt) + 1)

    def _pick(self, hidden: Tensor, rows: list[_Row]) -> None:
        steps = [len(row.tokens) for row in rows]
        tokens = self._choose(self._model.head(hidden), [row.index for row in rows], steps)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            row.tokens.append(token)

    def _choose(self, logits: Tensor, indices: list[int], steps: list[int]) -> Tensor:
        if self._vocab_size:
            logits[:, self._vocab_size :] = -torch.inf
        if not logits.amax(1).isfinite().all():
            raise KilnError(NOT_FINITE)
        return sample(logits, self._draws.of(indices), np.array(steps)) if self._draws else logits.argmax(1)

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
        longest, room = max(len(suffixes[i]) for i in group), max(self._room(prompts[i]) for i in group)
        capacity = self._budget.slots(len(group), longest + room)
        slots, waiting = Slots(past, capacity, longest, room), deque(group)
        live: list[_Row] = []
        while waiting or live:
            free = capacity - len(live)
            # Admitting rows costs a pass of its own, so wait until a few slots are free.
            enough = waiting and free >= min(len(waiting), max(1, capacity // 8))
            if admitted := _next_prompts(waiting, suffixes, free, may_split=not live) if enough else []:
                for batch in batches(suffixes, admitted, self._budget.tokens):
                    paths, hidden, recorded = self._prefill([suffixes[i] for i in batch], past)
                    slots.admit(recorded, paths)
                    rows = [_Row(i, []) for i in batch]
                    self._pick(hidden[upload(np.array([path[-1] for path in paths]), hidden.device)], rows)
                    live += rows
            else:
                positions = slots.begin_step(np.array([len(row.tokens) - 1 for row in live]))
                self._pick(self._model.hidden(np.array([row.tokens[-1] for row in live]), positions, slots), live)
            for slot in reversed(range(len(live))):
                row = live[slot]
                if len(row.tokens) >= self._room(prompts[row.index]) or self._finished(row.tokens):
                    yield row.index, row.tokens
                    slots.retire(slot, len(live[-1].tokens) - 1)
                    live[slot] = live[-1]
                    live.pop()

    def _with_transformers(self, batch: np.ndarray, indices: list[int]) -> list[list[int]]:
        """Off the forest route. Prompts of one length need no padding, which not every model ignores."""
        from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

        model, start = self._model.model, batch.shape[1]
        ended: dict[int, list[int]] = {}

        def stop(ids: Tensor, scores: Tensor, **_: object) -> Tensor:
            for row, tokens in enumerate(ids[:, start:].tolist()):
                if row not in ended and self._finished(tokens):
                    ended[row] = tokens
            return torch.tensor([row in ended for row in range(len(ids))], device=ids.device)

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            tokens = self._choose(logits, indices, [ids.shape[1] - start] * len(indices))
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        # Keys computed below the rope's switch do not hold past it, so generation starts again from there.
        end, switch = start + self._room(batch[0]), self._model.rope_switch + 1
        ids = upload(batch.astype(np.int64), self._model.device)
        usual = model.generation_config  # it may ask for sampling or a repetition penalty
        try:
            for length in [switch, end] if start < switch < end else [end]:
                model.generation_config = GenerationConfig(max_new_tokens=length - ids.shape[1], pad_token_id=0)
                ids = model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    logits_processor=LogitsProcessorList([force]),
                    stopping_criteria=StoppingCriteriaList([stop]),
                )
        finally:
            model.generation_config = usual
        return [ended.get(row, tokens) for row, tokens in enumerate(ids[:, start:].tolist())]


def _next_prompts(waiting: deque[int], prompts: Sequence[np.ndarray], free: int, may_split: bool) -> list[int]:
    """Up to `free` rows. The samples of one prompt go in together if they can, so that it is computed once."""
    first = list(islice(waiting, free + 1))
    count = min(free, len(first))
    while 0 < count < len(first) and np.array_equal(prompts[first[count - 1]], prompts[first[count]]):
        count -= 1
    return [waiting.popleft() for _ in range(count or (free if may_split else 0))]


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
    rest = []
    for run in runs:
        if len({prompts[i].tobytes() for i in run}) >= _OWN_GROUP_ROWS:
            yield common(run), run
        else:
            rest += run
    if rest:
        yield common(rest), rest

"""Generation. Shared prefixes are computed once, finished rows retire, and waiting ones take their place.

Nothing is reserved for `max_new_tokens`. If the rows outgrow the cache, the newest ones step aside and keep their
tokens, and later go on with those tokens as part of their prompt.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from tokenkiln.core.errors import KilnError
from tokenkiln.models.inference.attention import KeysValues
from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.flash import FlashAttention
from tokenkiln.models.inference.forest import Forest, batches, lexical_order, shared_length
from tokenkiln.models.inference.kv_cache import UNUSED_TOKENS, KVCache
from tokenkiln.models.inference.model import LanguageModel, generate_padded
from tokenkiln.models.inference.requests import NOT_FINITE, SamplingParams
from tokenkiln.models.inference.sampler import sample

Finished = Callable[[list[int]], bool]  # given the tokens generated so far
_OWN_GROUP_ROWS, _OWN_GROUP_TOKENS = 16, 64  # this many prompts that share this much more get their own prefix
_EXPECTED_TOKENS = 256  # rows are admitted only while the cache could hold so many more of each row


@dataclass(eq=False)
class _Sequence:
    index: int
    prompt: np.ndarray
    room: int  # the most tokens that it may generate
    tokens: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def sequence(self) -> np.ndarray:
        return np.append(self.prompt, self.tokens) if self.tokens else self.prompt

    @property
    def expected_growth(self) -> int:
        return min(self.room - len(self.tokens), _EXPECTED_TOKENS) + UNUSED_TOKENS


class Generator:
    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int,
        finished: Finished,
        budget: Budget | None = None,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> None:
        """Greedy without `draws`. For several samples of a prompt, give it several times: it is computed once."""
        self._draws = sampling_params
        self._model, self._max_new, self._finished, self._vocab_size = model, max_new_tokens, finished, vocab_size
        self._budget = budget or Budget(model)
        self._forest_limit = min(model.forest_limit, model.rope_switch) if model.route == "forest" else 0

    def __call__(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and new tokens as it finishes. Running out of memory loses no token."""
        rooms = [min(self._max_new, self._model.context - len(prompt) + 1) for prompt in prompts]
        unfinished = dict.fromkeys(_Sequence(i, prompts[i], rooms[i]) for i in lexical_order(prompts))
        while unfinished:
            with self._budget.shrinking():
                for row in self._generate(list(unfinished)):
                    del unfinished[row]
                    yield row.index, row.tokens

    @torch.inference_mode()
    def _generate(self, rows: list[_Sequence]) -> Iterator[_Sequence]:
        yield from (row for row in rows if row.is_done)  # just before memory ran out
        in_forest = [row for row in rows if not row.is_done and row.length <= self._forest_limit]
        for prefix, group in _prefix_groups([row.prompt for row in in_forest]):
            yield from self._continuously([in_forest[i] for i in group], prefix)
        while rest := sorted((row for row in rows if not row.is_done), key=lambda row: row.length):
            for batch in self._padded_batches(rest):
                self._run_padded(batch)
                yield from (row for row in batch if row.is_done)

    def _extend(self, rows: list[_Sequence], logits: Tensor) -> None:
        """Give each row its next token."""
        if self._vocab_size:
            logits[:, self._vocab_size :] = -torch.inf
        if not logits.amax(1).isfinite().all():
            raise KilnError(NOT_FINITE)
        if self._draws:
            steps = np.array([len(row.tokens) for row in rows])
            tokens = sample(logits, self._draws.of(row.index for row in rows), steps)
        else:
            tokens = logits.argmax(1)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            row.tokens.append(token)
            row.is_done = len(row.tokens) >= row.room or self._finished(row.tokens)

    def _prefill(
        self, sequences: list[np.ndarray], past: KeysValues | None
    ) -> tuple[list[np.ndarray], Tensor, KeysValues]:
        forest = Forest.grow(sequences, past[0][0].shape[1] if past else 0)
        attention = self._model.attention(forest, past, record=True)
        hidden = self._model.hidden(forest.tokens, forest.positions, attention)
        return [path[forest.past :] - forest.past for path in forest.paths], hidden, attention.recorded

    def _continuously(self, rows: list[_Sequence], prefix: int) -> Iterator[_Sequence]:
        """Yield the rows that finish on the forest route. All share their first `prefix` tokens."""
        model = self._model
        past = self._prefill([rows[0].prompt[:prefix]], None)[2] if prefix else None
        cache = KVCache(model.layers, past, use_flash=model.attention is FlashAttention)
        limit, waiting = self._budget.cache_tokens(), deque(rows)
        live: list[_Sequence] = []
        while waiting or live:
            free = limit - cache.tokens() - sum(row.expected_growth for row in live) if waiting else 0
            if admitted := self._next_rows(waiting, len(live), free, prefix):
                self._admit(admitted, live, cache, past, prefix)
            else:
                hidden = model.hidden(np.array([row.tokens[-1] for row in live]), cache.begin_step(), cache)
                self._extend(live, model.head(hidden))
            yield from (row for row in live if row.is_done)
            stays = [not row.is_done and row.length <= self._forest_limit for row in live]
            cache.keep(stays)
            live = list(compress(live, stays))
            while len(live) > 1 and cache.tokens() + UNUSED_TOKENS * len(live) > limit:
                waiting.appendleft(live.pop())
                cache.keep([True] * len(live) + [False])

    def _next_rows(self, waiting: deque[_Sequence], n_live: int, free: float, prefix: int) -> list[_Sequence]:
        """Take the waiting rows that fit into `free` tokens of the cache, or none if they are not worth a pass yet."""
        count = whole_prompts = 0
        previous = None
        for row in islice(waiting, self._budget.rows - n_live + 1):
            if not (previous and previous.tokens == row.tokens and np.array_equal(previous.prompt, row.prompt)):
                whole_prompts = count  # the samples of one prompt go in together, so that it is computed once
                free -= row.length - prefix
            free -= row.expected_growth
            if free < 0 or n_live + count == self._budget.rows:
                count = whole_prompts if whole_prompts or n_live else max(1, count)
                break
            count, previous = count + 1, row
        is_worth_a_pass = count >= min(len(waiting), n_live // 8)
        return [waiting.popleft() for _ in range(count)] if is_worth_a_pass else []

    def _admit(
        self, rows: list[_Sequence], live: list[_Sequence], cache: KVCache, past: KeysValues | None, prefix: int
    ) -> None:
        """Add the rows to the cache and to `live`, each with one more token."""
        sequences = [row.sequence[prefix:] for row in rows]
        for batch in batches(sequences, range(len(rows)), self._budget.tokens):
            live += [rows[i] for i in batch]
            self._budget.rows_in_use = len(live)
            paths, hidden, recorded = self._prefill([sequences[i] for i in batch], past)
            cache.admit(recorded, paths)
            last = hidden[upload(np.array([path[-1] for path in paths]), hidden.device)]
            del hidden, recorded  # before the next pass needs their memory
            self._extend(live[-len(batch) :], self._model.head(last))

    def _padded_batches(self, rows: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Cut rows that are sorted by length into batches. None has rows on both sides of the rope's switch."""
        model, limit = self._model, self._budget.cache_tokens()
        batch: list[_Sequence] = []
        for row in rows:
            size = len(batch) + 1
            fits = size <= self._budget.rows and size * row.length <= self._budget.tokens
            fits &= size * (row.length + row.expected_growth) <= limit
            shortest = batch[0].length if batch else row.length
            may_join = shortest == row.length or (model.pads_left and not shortest <= model.rope_switch < row.length)
            if batch and not (fits and may_join):
                yield batch
                batch = []
            batch.append(row)
        yield batch

    def _run_padded(self, batch: list[_Sequence]) -> None:
        """Generate until the batch is finished, or until its unfinished rows are better off in new batches."""
        model, longest = self._model, batch[-1].length
        self._budget.rows_in_use = len(batch)
        # Keys that were computed below the rope's switch do not hold past it.
        end = min(model.context, model.rope_switch) if longest <= model.rope_switch else model.context
        if len(batch) > 1:
            end = max(longest, min(end, self._budget.cache_tokens() // len(batch)))

        def step(logits: Tensor) -> list[int] | None:
            places = [place for place, row in enumerate(batch) if not row.is_done]
            self._extend([batch[place] for place in places], logits[places])
            lengths = [row.length for row in batch if not row.is_done]
            fit_one_pass = len(lengths) <= 1 or len(lengths) * max(lengths) <= self._budget.tokens
            if len(lengths) <= len(batch) // 4 and fit_one_pass:  # transformers computes finished rows too
                return None
            return [row.tokens[-1] for row in batch]

        most_steps = min(end - longest + 1, max(row.room - len(row.tokens) for row in batch))
        generate_padded(model, [row.sequence for row in batch], most_steps, step)


def _prefix_groups(prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
    """Group prompts that are in lexical order. Yield the length of the prefix that a group shares, and its indices."""

    def common(group: list[int]) -> int:
        shared = shared_length(prompts[group[0]], prompts[group[-1]])
        return min(shared, min(len(prompts[i]) for i in group) - 1) if len(group) > 1 else 0

    if not prompts:
        return
    order = list(range(len(prompts)))
    enough = common(order) + _OWN_GROUP_TOKENS
    cuts = [n for n, (a, b) in enumerate(pairwise(prompts), 1) if shared_length(a, b) < enough]
    runs = [order[start:end] for start, end in pairwise([0, *cuts, len(order)])]
    rest = []
    for run in runs:
        if len({prompts[i].tobytes() for i in run}) >= _OWN_GROUP_ROWS:
            yield common(run), run
        else:
            rest += run
    if rest:
        yield common(rest), rest

"""Generate with continuous batching: waiting sequences take the place of finished ones.

A prefix that prompts share is computed once. Nothing is reserved for `max_new_tokens`. If the sequences outgrow the
cache, the newest ones step aside and keep their tokens, and later go on with those tokens as part of their prompt.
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
_OWN_GROUP_PROMPTS, _OWN_GROUP_TOKENS = 16, 64  # this many prompts that share this much more get their own prefix
_EXPECTED_TOKENS = 256  # sequences are admitted only while the cache could hold so many more of each sequence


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
    """A function that completes prompts. `finished` says whether the tokens generated so far are the end."""

    def __init__(
        self,
        model: LanguageModel,
        max_new_tokens: int,
        finished: Finished,
        budget: Budget | None = None,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> None:
        """Set up generation, which is greedy without `sampling_params`. Ids from `vocab_size` on are never drawn."""
        self._sampling = sampling_params
        self._model, self._max_new, self._finished, self._vocab_size = model, max_new_tokens, finished, vocab_size
        self._budget = budget or Budget(model)
        self._forest_limit = min(model.forest_limit, model.rope_switch) if model.route == "forest" else 0

    def __call__(self, prompts: Sequence[np.ndarray]) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and new tokens as it finishes. A prompt given several times is computed once."""
        rooms = [min(self._max_new, self._model.context - len(prompt) + 1) for prompt in prompts]
        unfinished = dict.fromkeys(_Sequence(i, prompts[i], rooms[i]) for i in lexical_order(prompts))
        while unfinished:
            with self._budget.shrinking():
                for seq in self._generate(list(unfinished)):
                    del unfinished[seq]
                    yield seq.index, seq.tokens

    @torch.inference_mode()
    def _generate(self, seqs: list[_Sequence]) -> Iterator[_Sequence]:
        yield from (seq for seq in seqs if seq.is_done)  # just before memory ran out
        in_forest = [seq for seq in seqs if not seq.is_done and seq.length <= self._forest_limit]
        for prefix, group in _prefix_groups([seq.prompt for seq in in_forest]):
            yield from self._continuously([in_forest[i] for i in group], prefix)
        while rest := sorted((seq for seq in seqs if not seq.is_done), key=lambda seq: seq.length):
            for batch in self._padded_batches(rest):
                self._run_padded(batch)
                yield from (seq for seq in batch if seq.is_done)

    def _extend(self, seqs: list[_Sequence], logits: Tensor) -> None:
        """Give each sequence its next token."""
        if self._vocab_size:
            logits[:, self._vocab_size :] = -torch.inf
        if not logits.amax(1).isfinite().all():
            raise KilnError(NOT_FINITE)
        if self._sampling:
            steps = np.array([len(seq.tokens) for seq in seqs])
            tokens = sample(logits, self._sampling.of(seq.index for seq in seqs), steps)
        else:
            tokens = logits.argmax(1)
        for seq, token in zip(seqs, tokens.tolist(), strict=True):
            seq.tokens.append(token)
            seq.is_done = len(seq.tokens) >= seq.room or self._finished(seq.tokens)

    def _prefill(
        self, sequences: list[np.ndarray], past: KeysValues | None
    ) -> tuple[list[np.ndarray], Tensor, KeysValues]:
        forest = Forest.grow(sequences, past[0][0].shape[1] if past else 0)
        attention = self._model.attention(forest, past, record=True)
        hidden = self._model.hidden(forest.tokens, forest.positions, attention)
        return [path[forest.past :] - forest.past for path in forest.paths], hidden, attention.recorded

    def _continuously(self, seqs: list[_Sequence], prefix: int) -> Iterator[_Sequence]:
        """Yield the sequences that finish on the forest route. All share their first `prefix` tokens."""
        model = self._model
        past = self._prefill([seqs[0].prompt[:prefix]], None)[2] if prefix else None
        cache = KVCache(model.layers, past, use_flash=model.attention is FlashAttention)
        limit, waiting = self._budget.cache_tokens(), deque(seqs)
        live: list[_Sequence] = []
        while waiting or live:
            free = limit - cache.tokens() - sum(seq.expected_growth for seq in live) if waiting else 0
            if admitted := self._next_to_admit(waiting, len(live), free, prefix):
                self._admit(admitted, live, cache, past, prefix)
            else:
                hidden = model.hidden(np.array([seq.tokens[-1] for seq in live]), cache.begin_step(), cache)
                self._extend(live, model.head(hidden))
            yield from (seq for seq in live if seq.is_done)
            stays = [not seq.is_done and seq.length <= self._forest_limit for seq in live]
            cache.keep(stays)
            live = list(compress(live, stays))
            while len(live) > 1 and cache.tokens() + UNUSED_TOKENS * len(live) > limit:
                waiting.appendleft(live.pop())
                cache.keep([True] * len(live) + [False])

    def _next_to_admit(self, waiting: deque[_Sequence], n_live: int, free: float, prefix: int) -> list[_Sequence]:
        """Take the waiting sequences that fit into `free` tokens of cache, or none if too few are worth a pass."""
        count = whole_prompts = 0
        previous = None
        for seq in islice(waiting, self._budget.sequences - n_live + 1):
            if not (previous and previous.tokens == seq.tokens and np.array_equal(previous.prompt, seq.prompt)):
                whole_prompts = count  # the samples of one prompt go in together, so that it is computed once
                free -= seq.length - prefix
            free -= seq.expected_growth
            if free < 0 or n_live + count == self._budget.sequences:
                count = whole_prompts if whole_prompts or n_live else max(1, count)
                break
            count, previous = count + 1, seq
        is_worth_a_pass = count >= min(len(waiting), n_live // 8)
        return [waiting.popleft() for _ in range(count)] if is_worth_a_pass else []

    def _admit(
        self, seqs: list[_Sequence], live: list[_Sequence], cache: KVCache, past: KeysValues | None, prefix: int
    ) -> None:
        """Add the sequences to the cache and to `live`, each with one more token."""
        sequences = [seq.sequence[prefix:] for seq in seqs]
        for batch in batches(sequences, range(len(seqs)), self._budget.tokens):
            live += [seqs[i] for i in batch]
            self._budget.sequences_in_use = len(live)
            paths, hidden, recorded = self._prefill([sequences[i] for i in batch], past)
            cache.admit(recorded, paths)
            last = hidden[upload(np.array([path[-1] for path in paths]), hidden.device)]
            del hidden, recorded  # before the next pass needs their memory
            self._extend(live[-len(batch) :], self._model.head(last))

    def _padded_batches(self, seqs: list[_Sequence]) -> Iterator[list[_Sequence]]:
        """Batch sequences that are sorted by length. No batch has lengths on both sides of `rope_switch`."""
        model, limit = self._model, self._budget.cache_tokens()
        batch: list[_Sequence] = []
        for seq in seqs:
            size = len(batch) + 1
            fits = size <= self._budget.sequences and size * seq.length <= self._budget.tokens
            fits &= size * (seq.length + seq.expected_growth) <= limit
            shortest = batch[0].length if batch else seq.length
            may_join = shortest == seq.length or (model.pads_left and not shortest <= model.rope_switch < seq.length)
            if batch and not (fits and may_join):
                yield batch
                batch = []
            batch.append(seq)
        yield batch

    def _run_padded(self, batch: list[_Sequence]) -> None:
        """Generate until the batch is finished, or until the unfinished part is better off in new batches."""
        model, longest = self._model, batch[-1].length
        self._budget.sequences_in_use = len(batch)
        # Keys that were computed below the rope's switch do not hold past it.
        end = min(model.context, model.rope_switch) if longest <= model.rope_switch else model.context
        if len(batch) > 1:
            end = max(longest, min(end, self._budget.cache_tokens() // len(batch)))

        def step(logits: Tensor) -> list[int] | None:
            places = [place for place, seq in enumerate(batch) if not seq.is_done]
            self._extend([batch[place] for place in places], logits[places])
            lengths = [seq.length for seq in batch if not seq.is_done]
            fit_one_pass = len(lengths) <= 1 or len(lengths) * max(lengths) <= self._budget.tokens
            if len(lengths) <= len(batch) // 4 and fit_one_pass:  # transformers computes finished sequences too
                return None
            return [seq.tokens[-1] for seq in batch]

        most_steps = min(end - longest + 1, max(seq.room - len(seq.tokens) for seq in batch))
        generate_padded(model, [seq.sequence for seq in batch], most_steps, step)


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
        if len({prompts[i].tobytes() for i in run}) >= _OWN_GROUP_PROMPTS:
            yield common(run), run
        else:
            rest += run
    if rest:
        yield common(rest), rest

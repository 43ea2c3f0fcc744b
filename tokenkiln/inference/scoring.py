"""Distributions over chosen tokens of many sequences. The head sees only those positions, a bounded chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenkiln.errors import KilnError
from tokenkiln.inference.attention import upload
from tokenkiln.inference.forest import Forest, batches, lexical_order
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.ranking import top_k

_BATCH_TOKENS = {"cuda": 32768, "cpu": 2048}
_HEAD_CELLS = {"cuda": 2**27, "cpu": 7 * 2**20}  # on a CPU, small enough for the allocator to reuse its memory


class Request(NamedTuple):
    tokens: np.ndarray
    at: np.ndarray  # the tokens to predict: rising, and never 0


@dataclass(frozen=True)
class Scores:
    """One row for each entry of each request's `at`, in order."""

    ids: Tensor  # [rows, k]
    logprobs: Tensor  # [rows, k], at the temperature
    logsumexp: Tensor  # of the logits over the temperature
    actual: Tensor  # the log-probability of the token that is there, at temperature 1


def default_budget(model: LanguageModel) -> int:
    return _BATCH_TOKENS.get(model.device.type, _BATCH_TOKENS["cpu"])


class Scorer:
    def __init__(self, model: LanguageModel, budget: int | None = None, vocab_size: int | None = None) -> None:
        """Ids from `vocab_size` on are a head's padding, and get no probability."""
        self.model, self.budget, self._vocab_size = model, budget or default_budget(model), vocab_size
        self._head_rows = max(1, _HEAD_CELLS.get(model.device.type, _HEAD_CELLS["cpu"]) // model.vocab_size)

    def submit(self, requests: Sequence[Request], k: int, temperature: float = 1.0) -> Callable[[], Scores]:
        """Queue the work, and return a function that waits for its results. Meanwhile the GPU can take more."""
        while True:
            try:
                with torch.inference_mode():
                    return _download(self._score(requests, k, temperature))
            except torch.OutOfMemoryError:
                if self.budget <= 64 and self._head_rows == 1:
                    raise KilnError(
                        "the GPU runs out of memory on a single example. "
                        "Set runtime.device_map: auto to use several cards, or lower format.max_tokens."
                    ) from None
            self.budget, self._head_rows = max(1, self.budget // 2), max(1, self._head_rows // 2)
            torch.cuda.empty_cache()

    def _score(self, requests: Sequence[Request], k: int, temperature: float) -> list[Tensor]:
        tokens = np.concatenate([request.tokens[request.at] for request in requests]).astype(np.int64)
        results: list[Tensor] = []
        for rows, hidden in self._hidden(requests):
            placed = upload(np.stack([rows, tokens[rows]]), hidden.device)
            for start in range(0, len(rows), self._head_rows):
                logits = self.model.head(hidden[start : start + self._head_rows])
                places, actual = placed[:, start : start + self._head_rows].to(logits.device)
                parts = self._reduce(logits, actual, k, temperature)
                results = results or [part.new_empty(len(tokens), *part.shape[1:]) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result.index_copy_(0, places, part)
        return results

    def _reduce(self, logits: Tensor, actual: Tensor, k: int, temperature: float) -> list[Tensor]:
        width = min(logits.shape[1], self._vocab_size or logits.shape[1])
        logits[:, width:] = -torch.inf
        values, ids = top_k(logits, min(k, width))
        # Normalise before rounding: bfloat16 cannot tell 20.0 from 20.06.
        plain = logits.log_softmax(1)
        logprobs = (plain if temperature == 1 else logits.div_(temperature).log_softmax(1)).gather(1, ids)
        return [
            ids.int(),
            logprobs,
            values[:, 0] / temperature - logprobs[:, 0],
            plain.gather(1, actual[:, None])[:, 0],
        ]

    def _hidden(self, requests: Sequence[Request]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Row numbers and their hidden states, batch by batch. A row comes from the position before its token."""
        model = self.model
        inputs = [request.tokens[: request.at[-1]] for request in requests]
        firsts = np.cumsum([0, *(len(request.at) for request in requests)])
        limit = model.forest_limit if model.route == "forest" else 0

        def rows(batch: list[int]) -> np.ndarray:
            return np.concatenate([np.arange(firsts[i], firsts[i + 1]) for i in batch])

        for batch in batches(inputs, [i for i in lexical_order(inputs) if len(inputs[i]) <= limit], self.budget):
            forest = Forest.grow([inputs[i] for i in batch])
            hidden = model.hidden(forest.tokens, forest.positions, model.attention(forest))
            nodes = np.concatenate([path[requests[i].at - 1] for i, path in zip(batch, forest.paths, strict=True)])
            yield rows(batch), hidden[upload(nodes, hidden.device)]

        for batch in self._padded_batches(inputs, [i for i in range(len(inputs)) if len(inputs[i]) > limit]):
            hidden = model.hidden_padded([inputs[i] for i in batch])
            cells = np.concatenate([row * hidden.shape[1] + requests[i].at - 1 for row, i in enumerate(batch)])
            yield rows(batch), hidden.flatten(0, 1)[upload(cells, hidden.device)]

    def _padded_batches(self, inputs: list[np.ndarray], chosen: list[int]) -> Iterator[list[int]]:
        longest_first = sorted(chosen, key=lambda i: -len(inputs[i]))
        for _, group in groupby(longest_first, key=lambda i: len(inputs[i]) > self.model.rope_switch):
            rest = list(group)
            while rest:
                size = 1 if self.model.route == "plain" else max(1, self.budget // len(inputs[rest[0]]))
                yield rest[:size]
                rest = rest[size:]


def _download(results: list[Tensor]) -> Callable[[], Scores]:
    if not results[0].is_cuda:
        return lambda: Scores(*(result.cpu() for result in results))
    copies = [torch.empty(r.shape, dtype=r.dtype, pin_memory=True).copy_(r, non_blocking=True) for r in results]
    done = torch.cuda.current_stream(results[0].device).record_event()

    def wait() -> Scores:
        done.synchronize()
        return Scores(*copies)

    return wait

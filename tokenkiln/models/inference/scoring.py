"""Compute a model's distributions at chosen positions. The head runs only there, a bounded chunk at a time."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.forest import Forest, batches, lexical_order
from tokenkiln.models.inference.model import LanguageModel
from tokenkiln.models.inference.requests import Request, Scores
from tokenkiln.models.inference.sampler import top_k
from tokenkiln.models.inference.trunk import LastTrunk, with_trunks

_MOST_PADDED = 1.1  # tokens computed in a padded batch, for each real one


class ScoringPass:
    """A scorer of requests on one model, which batches them within its budget."""

    def __init__(
        self,
        model: LanguageModel,
        budget: Budget | None = None,
        vocab_size: int | None = None,
        trunk: LastTrunk | None = None,
        wanted: Sequence[int] = (),
    ) -> None:
        """Set up scoring. Ids from `vocab_size` on are the head's padding, and get no probability.

        The `wanted` ids follow the top k in each distribution, however unlikely they are.
        """
        self.model, self.budget, self._vocab_size = model, budget or Budget(model), vocab_size
        self._trunk, self._wanted = trunk or LastTrunk(), wanted

    def submit(self, requests: Sequence[Request], k: int, temperature: float = 1.0) -> Callable[[], Scores]:
        """Queue the work, and return a function that waits for its results. Meanwhile the GPU can take more."""
        while True:
            with self.budget.shrinking(), torch.inference_mode():
                return _download(self._score(requests, k, temperature))

    def _score(self, requests: Sequence[Request], k: int, temperature: float) -> list[Tensor]:
        tokens = np.concatenate([request.tokens[request.at] for request in requests]).astype(np.int64)
        results: list[Tensor] = []
        for rows, hidden in self._hidden(requests):
            placed = upload(np.stack([rows, tokens[rows]]), hidden.device)
            for start in range(0, len(rows), self.budget.head_positions):
                chunk = slice(start, start + self.budget.head_positions)
                logits = self.model.head(hidden[chunk])
                places, actual = placed[:, chunk].to(logits.device)
                parts = self._reduce(logits, actual, k, temperature)
                results = results or [part.new_empty(len(tokens), *part.shape[1:]) for part in parts]
                for result, part in zip(results, parts, strict=True):
                    result.index_copy_(0, places, part)
        return results

    def _reduce(self, logits: Tensor, actual: Tensor, k: int, temperature: float) -> list[Tensor]:
        width = min(logits.shape[1], self._vocab_size or logits.shape[1])
        logits[:, width:] = -torch.inf
        values, ids = top_k(logits, min(k, width))
        if self._wanted:
            ids = torch.cat([ids, ids.new_tensor(self._wanted).expand(len(ids), -1)], 1)
        # Normalise before rounding: bfloat16 cannot tell 20.0 from 20.06.
        # It is done in place, since a CPU takes longer to get a second matrix's memory than to fill it.
        tempered = logits if temperature == 1 else (logits / temperature).log_softmax(1)
        plain = torch.log_softmax(logits, 1, out=logits)
        logprobs = tempered.gather(1, ids)
        return [
            ids.int(),
            logprobs,
            values[:, 0] / temperature - logprobs[:, 0],
            plain.gather(1, actual[:, None])[:, 0],
        ]

    def _hidden(self, requests: Sequence[Request]) -> Iterator[tuple[np.ndarray, Tensor]]:
        """Yield, batch by batch, the indices of some results and the hidden states that predict their tokens."""
        model, switch = self.model, self.model.rope_switch
        # Tokens after the last position are not needed, unless they are what takes a sequence past the switch.
        inputs = [tokens[: max(at[-1], switch + 1) if len(tokens) > switch else at[-1]] for tokens, at in requests]
        firsts = np.cumsum([0, *(len(request.at) for request in requests)])
        limit = model.forest_limit if model.route == "forest" else 0
        order = lexical_order(inputs)

        def rows(batch: list[int]) -> np.ndarray:
            return np.concatenate([np.arange(firsts[i], firsts[i + 1]) for i in batch])

        for past_switch in (False, True):
            group = [i for i in order if (len(inputs[i]) > switch) == past_switch]
            in_forest = [i for i in group if len(inputs[i]) <= limit]
            # Past the switch, a prefix has other keys than it has alone.
            unneeded = [0 if past_switch else int(request.at[0]) - 1 for request in requests]
            for length, family in with_trunks(inputs, in_forest, unneeded, self.budget.tokens):
                past = self._trunk.past_for(model, inputs[family[0]][:length]) if length else None
                for batch in batches(inputs, family, self.budget.tokens, length):
                    forest = Forest.grow([inputs[i][length:] for i in batch], length)
                    hidden = model.hidden(forest.tokens, forest.positions, model.attention(forest, past))
                    nodes = [path[requests[i].at - 1] - length for i, path in zip(batch, forest.paths, strict=True)]
                    yield rows(batch), hidden[upload(np.concatenate(nodes), hidden.device)]

            for batch in self._padded_batches(inputs, [i for i in group if len(inputs[i]) > limit]):
                hidden = model.hidden_padded([inputs[i] for i in batch])
                cells = np.concatenate([row * hidden.shape[1] + requests[i].at - 1 for row, i in enumerate(batch)])
                yield rows(batch), hidden.flatten(0, 1)[upload(cells, hidden.device)]

    def _padded_batches(self, inputs: list[np.ndarray], chosen: list[int]) -> Iterator[list[int]]:
        """Batch sequences, longest first, within the budget and with little padding."""
        most = 0 if self.model.route == "plain" else self.budget.tokens
        batch: list[int] = []
        real = 0
        for i in sorted(chosen, key=lambda i: -len(inputs[i])):
            if batch and (len(batch) + 1) * len(inputs[batch[0]]) > min(most, _MOST_PADDED * (real + len(inputs[i]))):
                yield batch
                batch, real = [], 0
            batch.append(i)
            real += len(inputs[i])
        if batch:
            yield batch


def _download(results: list[Tensor]) -> Callable[[], Scores]:
    if not results[0].is_cuda:
        return lambda: Scores(*(result.cpu().numpy() for result in results))
    copies = [torch.empty(r.shape, dtype=r.dtype, pin_memory=True).copy_(r, non_blocking=True) for r in results]
    done = torch.cuda.current_stream(results[0].device).record_event()

    def wait() -> Scores:
        done.synchronize()
        return Scores(*(copy.numpy() for copy in copies))

    return wait

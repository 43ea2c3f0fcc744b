"""A plain forward pass for each sequence, to check the other engines by. It computes with none of their code."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from tokenkiln.engines.base import Stopping
from tokenkiln.engines.local import LocalEngine
from tokenkiln.inference.model import LanguageModel
from tokenkiln.inference.requests import Draws, Request, Scores


class ReferenceEngine(LocalEngine):
    def _prepare(self, weights: Any) -> LanguageModel:
        return LanguageModel(weights)

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int] | np.ndarray) -> torch.Tensor:
        ids = torch.tensor(np.asarray(tokens, np.int64), device=self.model.device)
        return self.model.model(input_ids=ids[None], use_cache=False).logits[0]

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        parts = []
        for tokens, at in requests:
            logits = self.logits(tokens)[at - 1, :vocab_size].float().cpu()
            best = (logits / temperature).log_softmax(1).topk(min(k, logits.shape[1]))
            actual = logits.log_softmax(1)[np.arange(len(at)), tokens[at].astype(np.int64)]
            parts.append((best.indices, best.values, (logits / temperature).logsumexp(1), actual))
        return lambda: Scores(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        draws: Draws | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        assert not draws, "it is only ever greedy"
        for index, prompt in enumerate(prompts):
            tokens: list[int] = []
            while len(tokens) < min(stopping.max_new_tokens, self.context - len(prompt) + 1):
                tokens.append(int(self.logits([*prompt, *tokens])[-1, :vocab_size].argmax()))
                if stopping.finished(tokens):
                    break
            yield index, tokens

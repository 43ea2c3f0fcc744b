"""The inputs and results of scoring and sampling, which all engines share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

NOT_FINITE = "the model gave logits that are not finite. Try dtype: float32."


class Request(NamedTuple):
    """A sequence to score, and the positions of the tokens whose distributions are wanted."""

    tokens: np.ndarray
    at: np.ndarray  # the tokens to predict: rising, and never 0

    @classmethod
    def after(cls, prompt: np.ndarray, token: int) -> "Request":
        """Return the request for one token that follows a prompt."""
        return cls(np.append(prompt, token), np.array([len(prompt)]))


@dataclass(frozen=True)
class Scores:
    """A model's top-k distribution for each position in each request's `at`, in order."""

    ids: np.ndarray  # [positions, k], most likely first. -1 fills a distribution that has fewer
    logprobs: np.ndarray  # [positions, k], at the temperature
    logsumexp: np.ndarray | None  # logsumexp(logits / temperature). None from a server
    actual: np.ndarray  # the log-probability of the token that is there, at temperature 1


@dataclass(frozen=True)
class SamplingParams:
    """How to sample. As in transformers, the temperature acts first, then `top_k`, then `top_p`."""

    temperature: float
    top_p: float
    top_k: int | None
    seeds: Sequence[int]  # one for each prompt, below 2**63. It alone decides that prompt's random numbers

    def of(self, chosen: Iterable[int]) -> "SamplingParams":
        """Return a copy with the seeds of the chosen prompts."""
        return replace(self, seeds=[self.seeds[i] for i in chosen])

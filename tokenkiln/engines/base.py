"""The interface that stages use: score given tokens, or generate new ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokenkiln.artifacts.probe import Probe
from tokenkiln.config.schema import Sampling
from tokenkiln.inference.requests import Draws, Request, Scores
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say, warn


@dataclass(frozen=True)
class Stopping:
    """When a generation ends. `finished` decides; the ids and strings let a server stop early by itself."""

    max_new_tokens: int
    finished: Callable[[list[int]], bool]  # given the tokens generated so far
    end_ids: frozenset[int] = frozenset()
    strings: Sequence[str] = ()


def draws_for(sampling: Sampling, seeds: Sequence[int]) -> Draws | None:
    """None for greedy decoding."""
    return Draws(sampling.temperature, sampling.top_p, sampling.top_k, seeds) if sampling.temperature else None


@dataclass(frozen=True)
class Setup:
    """How an engine computes, for the user and the manifest."""

    engine: str
    route: str
    dtype: str  # "unknown" for a server
    description: str
    fallbacks: Sequence[str] = ()  # why faster ways are not used
    probe: Probe | None = None

    def report(self, label: str) -> None:
        say(f"{label}: {self.description}")
        for reason in self.fallbacks:
            warn(f"{label}: {reason}.")


class Engine(ABC):
    """Making one is cheap, so that a stage can check its input against `context` before it calls `start`."""

    key: str  # of its entry in params.yaml
    context: int  # the most tokens in a sequence
    vocab_size: int
    setup: Setup  # once started
    longer_context = ""  # how a user can raise `context`
    tokens_ahead = 0  # how many more tokens to submit before waiting for a result, so that it never idles

    @abstractmethod
    def start(self, k: int = 1, earlier: Sequence[Probe] = ()) -> Setup:
        """Gets ready for rows of k entries. A server must agree with the probes stored with earlier results."""

    @abstractmethod
    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        """Queues the work, and returns a function that waits for it. Ids from `vocab_size` on get no probability."""

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        draws: Draws | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        """Each prompt's index and its continuation, in any order. It is greedy without `draws`."""

    def positions_for(self, length: int) -> int:
        """How much of the context it takes to score the last of `length` tokens."""
        return length - 1

    def require_known_ids(self, largest: int) -> None:
        if largest >= self.vocab_size:
            raise KilnError(
                f"{self.key}: the data holds id {largest}, but the model has only {self.vocab_size} tokens."
            )

    def close(self) -> None:  # noqa: B027 - most engines hold nothing that needs it
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""The interface through which stages use any model: score given tokens, or complete prompts.

`open.py` picks the engine for an entry of params.yaml: `LocalEngine`, `VllmEngine`, `OpenAIEngine` or `RayEngine`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import numpy as np

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import say, warn
from tokenkiln.models.config import SamplingConfig
from tokenkiln.models.inference.requests import Request, SamplingParams, Scores

if TYPE_CHECKING:
    from tokenkiln.chat.messages import Chat

Ended = Literal["end_token", "stop", "max_new_tokens", "context", "too_long", "generator", "filtered", "malformed"]


@dataclass(frozen=True)
class Probe:
    """A served model's log-probabilities for a fixed text. It is stored with results, to recognise the model later."""

    model: str  # the same for all results that should have come from the same weights
    tokens: list[int]
    logprobs: list[float]  # the log-probability of each token but the first


@dataclass(frozen=True)
class Stopping:
    """When a generation ends. `finished` decides; the ids and strings let a server stop early by itself."""

    max_new_tokens: int
    finished: Callable[[list[int]], bool]  # given the tokens generated so far
    end_ids: frozenset[int] = frozenset()
    strings: Sequence[str] = ()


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
        """Print how the engine computes, with a warning for each faster way that it cannot use."""
        say(f"{label}: {self.description}")
        for reason in self.fallbacks:
            warn(f"{label}: {reason}.")


@dataclass(frozen=True)
class GenerationPrompt:
    """A prompt to complete, and the seed of its random numbers."""

    ids: np.ndarray | None  # None for a hosted model, which takes the chat
    chat: "Chat | None"
    seed: int


@dataclass(frozen=True)
class Completion:
    """What a model wrote after one prompt, and why it stopped."""

    text: str
    ended: Ended
    tokens: int = 0
    message: dict[str, Any] | None = None  # with its reasoning and calls, if a server has taken those out of the text


class TokenReader(Protocol):
    """A tokenizer's rules for generated ids: where they end, and what text they spell."""

    stopping: Stopping
    vocab_size: int

    def read(self, tokens: list[int]) -> Completion:
        """Cut the ids at their end token or stop string, and decode them."""


@dataclass(frozen=True)
class GenerationSettings:
    """How a set of prompts is completed."""

    sampling: SamplingConfig
    max_new_tokens: int
    stop: Sequence[str]
    reader: TokenReader | None  # None for a hosted model, which answers in text


class Engine(ABC):
    """Something that computes a model. Making one is cheap, so a stage can check its input before `start`."""

    key: str  # the model's key in params.yaml, for messages
    context: int  # the most tokens in a sequence
    vocab_size: int
    setup: Setup  # once started
    max_length = 0  # the tokens that a server allows for a prompt and its answer together, where it says so
    longer_context = ""  # how a user can raise `context`
    tokens_ahead = 0  # how many more tokens to submit before waiting for a result, so that it never idles

    @abstractmethod
    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Load or reach the model, ready to give its top k tokens.

        `stored_probes` are the answers that the model gave to a test prompt when results were stored. A server
        must give the same ones, which shows that it still holds the same weights.
        """

    @abstractmethod
    def complete(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        """Yield each prompt's index and its completion, as they finish."""

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        """Queue the requests, and return a function that waits for their scores.

        Ids from `vocab_size` on get no probability.
        """
        raise KilnError(f"{self.key}: its engine gives no log-probabilities for given text.")

    def positions_for(self, length: int) -> int:
        """Return how many positions of the context are needed to score the last of `length` tokens."""
        return length - 1

    def require_known_ids(self, largest: int) -> None:
        """Refuse data whose largest id lies outside the model's vocabulary."""
        if largest >= self.vocab_size:
            raise KilnError(
                f"{self.key}: the data holds id {largest}, but the model has only {self.vocab_size} tokens."
            )

    def close(self) -> None:  # noqa: B027 - not every engine holds something
        """Let go of the model or the connections."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TokenEngine(Engine):
    """An engine that reads and writes token ids."""

    @abstractmethod
    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and its new tokens, in any order. Without `sampling_params` it is greedy."""

    def complete(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        """Generate ids for each prompt, and yield the prompt's index and their text."""
        reader, sampling, ids = settings.reader, settings.sampling, [np.asarray(prompt.ids) for prompt in prompts]
        assert reader
        self.require_known_ids(max(int(each.max()) for each in ids))
        sampling_params = None
        if sampling.temperature:
            sampling_params = SamplingParams(
                sampling.temperature, sampling.top_p, sampling.top_k, [prompt.seed for prompt in prompts]
            )
        for index, tokens in self.generate(ids, reader.stopping, reader.vocab_size, sampling_params):
            yield index, reader.read(tokens)

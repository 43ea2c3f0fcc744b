"""The interface through which stages use any model: score given tokens, or complete prompts.

`open.py` picks the engine for an entry of params.yaml: `LocalEngine`, `VllmEngine`, `OpenAIEngine` or `RayEngine`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import say, warn
from tokenkiln.models.completions import Completion, GenerationPrompt
from tokenkiln.models.config import SamplingConfig, TokenLimit
from tokenkiln.models.inference.requests import Request, SamplingParams, Scores
from tokenkiln.models.ledger import Ledger
from tokenkiln.models.versions import Versions, installed_versions

if TYPE_CHECKING:
    from tokenkiln.chat.notation import ThoughtMarks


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
    # An output that does not reason also ends at these. One that reasons goes on past them.
    plain_tokens: int | None = None
    plain_strings: Sequence[str] = ()


@dataclass(frozen=True)
class Setup:
    """How an engine computes, for the user and the manifest."""

    engine: str
    route: str
    dtype: str  # "unknown" for a server
    description: str
    fallbacks: Sequence[str] = ()  # why faster ways are not used
    probe: Probe | None = None
    libraries: Versions = field(default_factory=installed_versions)

    def report(self, label: str) -> None:
        """Print how the engine computes, with a warning for each faster way that it cannot use."""
        say(f"{label}: {self.description}")
        for reason in self.fallbacks:
            warn(f"{label}: {reason}.")


class TokenReader(Protocol):
    """A tokenizer's rules for generated ids: where they end, and what they say."""

    vocab_size: int

    def opened_by(self, prompt: np.ndarray) -> "ThoughtMarks | None":
        """Return the marks of the thought that a prompt leaves open, or None."""

    def stopping(self, opened: "ThoughtMarks | None") -> Stopping:
        """Return when to end the generation after a prompt that opens this thought, or none."""

    def read(self, prompt: GenerationPrompt, tokens: list[int]) -> Completion:
        """Cut the ids where they end, and read them."""


@dataclass(frozen=True)
class GenerationSettings:
    """How a set of prompts is completed."""

    sampling: SamplingConfig
    limit: TokenLimit
    stop: Sequence[str]
    reader: TokenReader | None  # None for a hosted model, which answers in text
    own_keys: dict[str, str] = field(default_factory=dict)  # a field that the user has set → its key in params.yaml
    ledger: Ledger | None = None  # an engine asks for no more than it allows, and may so leave prompts unanswered
    alternatives: int = 0  # how many to ask a hosted model for, in the place of each token that it writes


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

    def next_tokens(self, prompts: Sequence[np.ndarray], wanted: Sequence[int]) -> list[dict[int, float]]:
        """Return the log-probabilities of the token after each prompt, for the `wanted` ids and the likeliest."""
        raise KilnError(f"{self.key}: its engine gives no log-probabilities for given tokens.")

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
    ) -> Iterator[tuple[int, list[int] | Completion]]:
        """Yield each prompt's index and its new tokens, in any order. Without `sampling_params` it is greedy.

        A server's engine gives a failed completion in place of the tokens of a prompt that it gets no answer to.
        """

    def complete(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        """Generate ids for each prompt, and yield the prompt's index and what they say."""
        for wave in settings.ledger.waves(prompts, settings.limit) if settings.ledger else [range(len(prompts))]:
            for number, completion in self._complete_at_once([prompts[index] for index in wave], settings):
                yield wave[number], completion

    def _complete_at_once(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        reader, sampling, ids = settings.reader, settings.sampling, [np.asarray(prompt.ids) for prompt in prompts]
        assert reader
        self.require_known_ids(max(int(each.max()) for each in ids))
        sampling_params = None
        if sampling.temperature:
            sampling_params = SamplingParams(
                sampling.temperature, sampling.top_p, sampling.top_k, [prompt.seed for prompt in prompts]
            )
        groups: dict[ThoughtMarks | None, list[int]] = {}  # nearly always one
        for index, prompt in enumerate(ids):
            groups.setdefault(reader.opened_by(prompt), []).append(index)
        for opened, group in groups.items():
            own, params = [ids[i] for i in group], sampling_params and sampling_params.of(group)
            for number, tokens in self.generate(own, reader.stopping(opened), reader.vocab_size, params):
                index = group[number]
                if isinstance(tokens, Completion):
                    yield index, tokens
                else:
                    yield index, replace(reader.read(prompts[index], tokens), prompt_tokens=len(ids[index]))

"""What is stored of a judge's work: a line for each question, and a summary in the artifact's manifest."""

import msgspec

from tokenkiln.evaluation.judges.config import RubricConfig
from tokenkiln.models.engine import Probe
from tokenkiln.models.journal import Keyed

VERDICTS = "verdicts.jsonl"  # in data/formatted/S and data/eval/M/K


class Judgement(Keyed, kw_only=True, omit_defaults=True):
    """What a judge made of one question. Its key is a hash of the judge and the question."""

    probs: dict[str, float] = {}  # of each option. Empty if no verdict could be read
    said: str = ""  # its likeliest token, or the start of its reply
    is_from_reply: bool = False  # its server gave no probabilities
    is_final: bool = True  # otherwise a later run asks again
    limit: int = 0  # the max_new_tokens that cut its reply off before a verdict
    # As in `Completion`.
    prompt_tokens: int = 0
    tokens: int = 0
    extra_tokens: int = 0
    cause: str = ""
    left_out: tuple[str, ...] = ()

    @property
    def mass(self) -> float:
        """Return the probability of all options together."""
        return sum(self.probs.values())

    def score(self, rubric: RubricConfig) -> float | None:
        """Return the mean of the options' values, or None if the options have next to none of the probability."""
        if self.mass <= rubric.min_mass / 10:
            return None
        return sum(rubric.options[option] * prob for option, prob in self.probs.items()) / self.mass


class JudgedBy(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The summary of an artifact's judgements."""

    judge: str  # a hash that is the same for all judgements of one model with one set of options
    verdicts: int
    unreadable: int
    mass: float | None = None  # the mean over the verdicts that were read from probabilities
    from_replies: int = 0
    not_final: int = 0
    is_served: bool = False
    probe: Probe | None = None
    libraries: dict[str, str] = {}
    # As in a manifest of samples.
    prompt_tokens: int = 0
    tokens: int = 0
    extra_tokens: int = 0
    causes: dict[str, int] = {}
    left_out: list[str] = []

"""The interface of a scorer, and the keys that all scorers share."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from tokenkiln.core.errors import KilnError, spelling
from tokenkiln.core.limits import find_matches
from tokenkiln.core.settings import Choice, Many, Settings, non_default_keys
from tokenkiln.evaluation.records import Prediction, RequestKind, TaskItem
from tokenkiln.evaluation.results import ScoredItem


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(Settings):
    """The keys that choose a scorer, and say which part of an output counts."""

    score: str = "exact_match"
    extract: str | None = None
    extract_match: Choice[Literal["first", "last"]] = "first"
    ignore: Many[str] = field(default_factory=list)
    ignore_case: bool = False
    ignore_punctuation: bool = False


def validate_scoring(key: str, scoring: ScoringConfig) -> None:
    """Raise an error if `extract` or `ignore` is not a regular expression, or is set for a judge."""
    if spelling(scoring.score, ["judge"]) and (unused := {*non_default_keys(scoring, ScoringConfig)} - {"score"}):
        raise KilnError(f"{key}.{min(unused)}: does not apply to a judge, which reads the whole answer.")
    for option, pattern in [("extract", scoring.extract or ""), *(("ignore", pattern) for pattern in scoring.ignore)]:
        try:
            re.compile(pattern)
        except re.error as error:
            raise KilnError(f"{key}.{option}: {pattern!r} is not a regular expression: {error}.") from None


class Unscorable(Exception):
    """The gold answer does not fit the scorer."""


def extracted(text: str, settings: ScoringConfig) -> str | None:
    """Return the part of an output that `extract` picks, None if it finds none, or all without that setting."""
    if not settings.extract:
        return text
    matches = find_matches("extract", settings.extract, text)
    if not matches:
        return None
    match = matches[0 if settings.extract_match == "first" else -1]
    return next(filter(None, match.groups()), match[0])


def _no_more_metrics(scored: list[ScoredItem]) -> dict[str, float | None]:
    return {}


def _same_answer(first: ScoredItem, second: ScoredItem, settings: ScoringConfig) -> bool:
    return (first.extracted or first.prediction) == (second.extracted or second.prediction)


@dataclass(frozen=True)
class Scorer:
    """A value of `score`: what it needs from the model, and how it judges one item."""

    request: RequestKind  # what it needs from the model
    score: Callable[[TaskItem, Prediction, ScoringConfig], ScoredItem]
    summarize: Callable[[list[ScoredItem]], dict[str, float | None]] = _no_more_metrics  # beyond the main metric
    agree: Callable[[ScoredItem, ScoredItem, ScoringConfig], bool] = _same_answer  # whether two samples vote alike
    max_new_tokens: int = 32  # for an output that does not reason, unless the task sets a limit
    metric: str = "accuracy"  # the name of the main one. Any other is the mean of the items' `value`
    package: str | None = None  # a package that the scorer needs, which the extra `tokenkiln[NAME]` installs

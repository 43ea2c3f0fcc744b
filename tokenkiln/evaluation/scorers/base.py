"""What a scorer is."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.results import ScoredItem
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.plans import RequestKind
from tokenkiln.config.schema import Scoring


class Unscorable(Exception):
    """The gold answer does not fit the scorer."""


def extracted(text: str, settings: Scoring) -> str | None:
    """The part that `extract` picks, or all of it without that setting."""
    if not settings.extract:
        return text
    matches = list(re.finditer(settings.extract, text))
    if not matches:
        return None
    match = matches[0 if settings.extract_match == "first" else -1]
    return next(filter(None, match.groups()), match[0])


def _no_more_metrics(scored: list[ScoredItem]) -> dict[str, float | None]:
    return {}


def _same_answer(first: ScoredItem, second: ScoredItem, settings: Scoring) -> bool:
    return (first.extracted or first.prediction) == (second.extracted or second.prediction)


@dataclass(frozen=True)
class Scorer:
    request: RequestKind  # what it needs from the model
    score: Callable[[TaskItem, Prediction, Scoring], ScoredItem]
    summarize: Callable[[list[ScoredItem]], dict[str, float | None]] = _no_more_metrics  # beyond the main metric
    agree: Callable[[ScoredItem, ScoredItem, Scoring], bool] = _same_answer  # whether two samples vote alike
    max_new_tokens: int = 32  # unless the task sets it
    metric: str = "accuracy"  # the name of the main one. Any other is the mean of the items' `value`
    package: str | None = None  # that it needs, and the extra `tokenkiln[NAME]` installs

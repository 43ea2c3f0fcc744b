"""What a scorer is."""

from collections.abc import Callable
from dataclasses import dataclass

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.results import ScoredItem
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.plans import RequestKind
from tokenkiln.config.schema import Scoring


def _no_more_metrics(scored: list[ScoredItem]) -> dict[str, float]:
    return {}


@dataclass(frozen=True)
class Scorer:
    request: RequestKind  # what it needs from the model
    score: Callable[[TaskItem, Prediction, Scoring], ScoredItem]
    summarize: Callable[[list[ScoredItem]], dict[str, float]] = _no_more_metrics  # metrics beyond accuracy

"""Whether greedy decoding would give a gold answer, and how likely the best one is."""

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.results import ScoredItem
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Scorer
from tokenkiln.evaluation.statistics import perplexity


def _score(item: TaskItem, prediction: Prediction, settings: Scoring) -> ScoredItem:
    best = max(range(len(item.answers)), key=lambda i: (prediction.greedy[i], prediction.logprobs[i]))
    scored = ScoredItem.of(item, prediction.texts[best], correct=prediction.greedy[best])
    scored.logprob = max(prediction.logprobs)
    return scored


def _summarize(scored: list[ScoredItem]) -> dict[str, float | None]:
    """Perplexity is per answer, not per token, as in lm-eval."""
    logprobs = [item.logprob for item in scored if item.logprob is not None]
    return {"perplexity": perplexity(sum(logprobs), len(logprobs))} if logprobs else {}


SCORER = Scorer("answers", _score, _summarize)

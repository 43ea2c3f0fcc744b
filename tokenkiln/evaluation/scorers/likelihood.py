"""Whether greedy decoding would give a gold answer, and how likely the best one is."""

from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig
from tokenkiln.evaluation.statistics import perplexity


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    best = max(range(len(item.answers)), key=lambda i: (prediction.greedy[i], prediction.logprobs[i]))
    scored = ScoredItem.of(item, prediction.texts[best], correct=prediction.greedy[best])
    scored.logprob = max(prediction.logprobs)
    return scored


def _summarize(scored: list[ScoredItem]) -> dict[str, float | None]:
    """Return the perplexity for each answer, and not for each token, as lm-eval does."""
    logprobs = [item.logprob for item in scored if item.logprob is not None]
    return {"perplexity": perplexity(sum(logprobs), len(logprobs))} if logprobs else {}


SCORER = Scorer(request="answers", score=_score, summarize=_summarize)

"""How likely whole documents are, for each token, word and byte. Words and bytes are counted as lm-eval counts them."""

import math
import re

from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig
from tokenkiln.evaluation.statistics import perplexity


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    size = len(item.prompt.encode(errors="replace"))
    scored = ScoredItem.of(item, "", correct=False)
    scored.logprob = prediction.logprobs[0]
    scored.counts = {"token": prediction.tokens or 0, "word": len(re.split(r"\s+", item.prompt)), "byte": size}
    scored.value, scored.weight = -scored.logprob / math.log(2) / size, size
    return scored


def _summarize(scored: list[ScoredItem]) -> dict[str, float | None]:
    total = sum(item.logprob or 0 for item in scored)
    return {
        f"{unit}_perplexity": perplexity(total, sum(item.counts[unit] for item in scored if item.counts))
        for unit in ("token", "word", "byte")
    }


# Bits for each byte is the main metric, since it means the same whatever the tokenizer.
SCORER = Scorer(request="documents", score=_score, summarize=_summarize, metric="bits_per_byte")

"""Whether greedy decoding would give a gold answer, and how likely the best one is."""

import math
from statistics import fmean

from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Record, Scorer


def _score(item: Record, prediction: Record, settings: Scoring) -> Record:
    best = max(range(len(item["answers"])), key=lambda i: (prediction["greedy"][i], prediction["logprobs"][i]))
    return {
        "prediction": prediction["texts"][best],
        "correct": prediction["greedy"][best],
        "logprob": max(prediction["logprobs"]),
    }


def _summarize(records: list[Record]) -> Record:
    """Perplexity is per answer, not per token, as in lm-eval."""
    logprobs = [record["logprob"] for record in records if "logprob" in record]
    return {"perplexity": math.exp(min(-fmean(logprobs), 700))} if logprobs else {}


SCORER = Scorer("answers", _score, _summarize)

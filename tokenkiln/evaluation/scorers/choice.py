"""The most likely of an item's choices is a gold one."""

from statistics import fmean

from tokenkiln.config.schema import Scoring
from tokenkiln.evaluation.scorers.base import Record, Scorer


def _score(item: Record, prediction: Record, settings: Scoring) -> Record:
    choices, logprobs = item["choices"], prediction["logprobs"]
    best = choices[max(range(len(choices)), key=lambda i: logprobs[i])]
    best_per_character = choices[max(range(len(choices)), key=lambda i: logprobs[i] / max(len(choices[i]), 1))]
    return {
        "prediction": best,
        "correct": best in item["answers"],
        "correct_norm": best_per_character in item["answers"],
        "logprobs": logprobs,
    }


SCORER = Scorer(
    "choices", _score, lambda records: {"accuracy_norm": fmean(r.get("correct_norm", False) for r in records)}
)

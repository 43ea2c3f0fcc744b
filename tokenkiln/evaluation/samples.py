"""Several samples of one item: pass@k and the majority's vote."""

from collections.abc import Callable, Sequence
from statistics import fmean

import msgspec

from tokenkiln.artifacts.results import Sample, ScoredItem
from tokenkiln.evaluation.statistics import pass_at, standard_error

_USUAL_KS = (*(2**power for power in range(11)), 5, 10, 100)


def combine(samples: Sequence[ScoredItem], agree: Callable[[ScoredItem, ScoredItem], bool]) -> ScoredItem:
    """The item's one record. Its value is the share of right samples."""
    return msgspec.structs.replace(
        samples[0],
        value=fmean(each.correct for each in samples),
        majority=_majority(samples, agree),
        samples=[
            Sample(prediction=each.prediction, correct=each.correct, extracted=each.extracted, ended=each.ended)
            for each in samples
        ],
    )


def _majority(samples: Sequence[ScoredItem], agree: Callable[[ScoredItem, ScoredItem], bool]) -> float:
    """A sample that gives no answer has no vote. A tie scores what breaking it at random would, on average."""
    camps: list[list[ScoredItem]] = []
    for sample in samples:
        if sample.extracted is None or not (sample.extracted or sample.prediction or sample.correct):
            continue
        if camp := next((camp for camp in camps if agree(camp[0], sample)), None):
            camp.append(sample)
        else:
            camps.append([sample])
    most = max(map(len, camps), default=0)
    return fmean([camp[0].correct for camp in camps if len(camp) == most] or [0])


def summarize_samples(scored: Sequence[ScoredItem], samples: int) -> dict[str, float]:
    right = [sum(sample.correct for sample in item.samples or ()) for item in scored]
    ks = sorted({samples, *(k for k in _USUAL_KS if k < samples)})
    values = {f"pass@{k}": [pass_at(k, count, samples) for count in right] for k in ks}
    values["majority"] = [item.majority or 0 for item in scored]
    metrics = {}
    for name, each in values.items():
        metrics[name], metrics[f"{name}_stderr"] = fmean(each), standard_error(each)
    return metrics

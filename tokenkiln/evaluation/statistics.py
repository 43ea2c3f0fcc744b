"""Means with standard errors, pass@k, majority votes, and paired comparisons of two models.

The unit of every error is the item, however many samples or bytes it has.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

from tokenkiln.core.errors import KilnError
from tokenkiln.evaluation.records import Prediction
from tokenkiln.evaluation.results import Accuracy, Outcome, ReasoningLengths, Results, ScoredItem

_LARGEST_EXPONENT = 700

_USUAL_KS = (*(2**power for power in range(11)), 5, 10, 100)


@dataclass(frozen=True)
class PairedDifference:
    """The mean difference between two models' scores on the same n items."""

    difference: float
    stderr: float
    n: int


def standard_error(values: Sequence[float]) -> float:
    """Return the standard error of the values' mean, or 0 for a single value."""
    return math.sqrt(variance(map(float, values)) / len(values)) if len(values) > 1 else 0.0


def _weighted(values: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """Return a weighted mean, and its standard error as a ratio of two sums."""
    mean, usual = fmean(values, weights), fmean(weights)
    if len(set(weights)) == 1:
        return mean, standard_error(values)
    return mean, standard_error(
        [(value - mean) * weight / usual for value, weight in zip(values, weights, strict=True)]
    )


def mean_of(outcomes: Sequence[Outcome]) -> Accuracy:
    """Return the weighted mean of items' scores, with its standard error. Items without weight do not count."""
    outcomes = [each for each in outcomes if each.weight]
    mean, error = _weighted([each.score for each in outcomes], [each.weight for each in outcomes])
    return Accuracy(accuracy=mean, stderr=error, n=len(outcomes))


def paired_difference(first: Sequence[Outcome], second: Sequence[Outcome]) -> PairedDifference:
    """Subtract the second model's scores from the first's. Pairing keeps the items' difficulty out of the error."""
    pairs = [(a, b) for a, b in zip(first, second, strict=False) if a.weight and b.weight]
    if [each.id for each in first] != [each.id for each in second] or any(a.weight != b.weight for a, b in pairs):
        raise KilnError("the two models were scored on different items. Run `dvc repro`.")
    differences = [a.score - b.score for a, b in pairs]
    return PairedDifference(*_weighted(differences, [a.weight for a, _ in pairs]), len(differences))


def pass_at(k: int, right: int, samples: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def perplexity(logprob: float, count: int) -> float | None:
    """Return the perplexity of `count` units with this total log-probability, or None if no float can hold it."""
    return math.exp(-logprob / count) if -logprob / count <= _LARGEST_EXPONENT else None


def reasoning_lengths(predictions: Sequence[Prediction]) -> ReasoningLengths | None:
    """Return the lengths of the outputs' reasoning, or None if no output has any."""
    if not (lengths := [each.reasoning_tokens for each in predictions if each.reasoning_tokens]):
        return None
    return ReasoningLengths(outputs=len(lengths), mean=fmean(lengths), median=median(lengths), max=max(lengths))


def combine_samples(samples: Sequence[ScoredItem], agree: Callable[[ScoredItem, ScoredItem], bool]) -> ScoredItem:
    """Merge the records of an item's samples into one, whose value is the share of right samples."""
    record = samples[0].with_samples(samples)
    record.value, record.majority = fmean(each.correct for each in samples), _majority(samples, agree)
    return record


def _majority(samples: Sequence[ScoredItem], agree: Callable[[ScoredItem, ScoredItem], bool]) -> float:
    """Score the most common answer. A sample without an answer has no vote, and a tie scores its average."""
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
    """Return pass@k for the usual values of k, and the majority vote's accuracy, with their errors."""
    right = [sum(sample.correct for sample in item.samples or ()) for item in scored]
    ks = sorted({samples, *(k for k in _USUAL_KS if k < samples)})
    values = {f"pass@{k}": [pass_at(k, count, samples) for count in right] for k in ks}
    values["majority"] = [item.majority or 0 for item in scored]
    metrics = {}
    for name, each in values.items():
        metrics[name], metrics[f"{name}_stderr"] = fmean(each), standard_error(each)
    return metrics


@dataclass(frozen=True)
class Comparison:
    """Two models' paired difference on one task, with warnings of anything that makes it unfair."""

    task: str
    first: str
    second: str
    difference: float
    stderr: float
    n: int
    metric: str
    is_share: bool
    warnings: list[str]


def compare(task: str, first: str, second: str, a: Results, b: Results) -> Comparison | None:
    """Compare the results `a` of model `first` with `b` of `second`. Return None if they cannot be paired by item."""
    headline = a.headline()
    if not (headline.pairs and b.headline().pairs and headline.metric == b.headline().metric):
        return None
    outcomes = a.outcomes(), b.outcomes()
    if not any(own.weight and other.weight for own, other in zip(*outcomes, strict=False)):
        return None
    paired = paired_difference(*outcomes)
    ours, theirs = a.manifest.warnings, b.manifest.warnings
    warnings = [f"both: {text}" if text in theirs else f"{first}: {text}" for text in ours]
    warnings += [f"{second}: {text}" for text in theirs if text not in ours]
    return Comparison(
        task, first, second, paired.difference, paired.stderr, paired.n, headline.metric, headline.is_share, warnings
    )

"""Means with standard errors. The unit is always the item, however many samples or bytes it has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from tokenkiln.artifacts.results import Accuracy, Outcome
from tokenkiln.util.errors import KilnError

_LARGEST_EXPONENT = 700


@dataclass(frozen=True)
class PairedDifference:
    difference: float
    stderr: float
    n: int


def standard_error(values: Sequence[float]) -> float:
    return math.sqrt(variance(map(float, values)) / len(values)) if len(values) > 1 else 0.0


def _weighted(values: Sequence[float], weights: Sequence[float]) -> tuple[float, float]:
    """The mean, and its error as a ratio of two sums."""
    mean, usual = fmean(values, weights), fmean(weights)
    if len(set(weights)) == 1:
        return mean, standard_error(values)
    return mean, standard_error(
        [(value - mean) * weight / usual for value, weight in zip(values, weights, strict=True)]
    )


def mean_of(outcomes: Sequence[Outcome]) -> Accuracy:
    mean, error = _weighted([each.score for each in outcomes], [each.weight for each in outcomes])
    return Accuracy(accuracy=mean, stderr=error, n=len(outcomes))


def paired_difference(first: Sequence[Outcome], second: Sequence[Outcome]) -> PairedDifference:
    """The first model's mean less the second's. Pairing by item removes the items' difficulty from the error."""
    if [(each.id, each.weight) for each in first] != [(each.id, each.weight) for each in second]:
        raise KilnError("the two models were scored on different items. Run `dvc repro`.")
    differences = [a.score - b.score for a, b in zip(first, second, strict=True)]
    return PairedDifference(*_weighted(differences, [each.weight for each in first]), len(differences))


def pass_at(k: int, right: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one (Chen et al., 2021)."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def perplexity(logprob: float, count: int) -> float | None:
    """None where no float can hold it."""
    return math.exp(-logprob / count) if -logprob / count <= _LARGEST_EXPONENT else None

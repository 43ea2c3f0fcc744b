"""Means with standard errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from tokenkiln.artifacts.results import Accuracy, Outcome
from tokenkiln.util.errors import KilnError


@dataclass(frozen=True)
class PairedDifference:
    difference: float
    stderr: float
    n: int


def standard_error(values: Sequence[float]) -> float:
    return math.sqrt(variance(map(float, values)) / len(values)) if len(values) > 1 else 0.0


def accuracy(correct: Sequence[bool]) -> Accuracy:
    return Accuracy(accuracy=fmean(correct), stderr=standard_error(correct), n=len(correct))


def paired_difference(first: Sequence[Outcome], second: Sequence[Outcome]) -> PairedDifference:
    """The first model's accuracy less the second's. Pairing by item removes the items' difficulty from the error."""
    if [outcome.id for outcome in first] != [outcome.id for outcome in second]:
        raise KilnError("the two models were scored on different items. Run `dvc repro`.")
    differences = [a.correct - b.correct for a, b in zip(first, second, strict=True)]
    return PairedDifference(fmean(differences), standard_error(differences), len(differences))

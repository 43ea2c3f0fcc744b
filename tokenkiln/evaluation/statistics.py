"""Means with standard errors."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import Any

from tokenkiln.util.errors import KilnError


def standard_error(values: Sequence[float]) -> float:
    return math.sqrt(variance(map(float, values)) / len(values)) if len(values) > 1 else 0.0


def accuracy(correct: Sequence[bool]) -> dict[str, Any]:
    return {"accuracy": fmean(correct), "stderr": standard_error(correct), "n": len(correct)}


def paired_difference(first: Sequence[dict[str, Any]], second: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The first model's accuracy less the second's. Pairing by item removes the items' difficulty from the error."""
    if [record["id"] for record in first] != [record["id"] for record in second]:
        raise KilnError("the two models were scored on different items. Run `dvc repro`.")
    differences = [a["correct"] - b["correct"] for a, b in zip(first, second, strict=True)]
    return {"difference": fmean(differences), "stderr": standard_error(differences), "n": len(differences)}

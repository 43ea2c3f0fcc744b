"""What scoring takes and gives, whichever engine does it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

NOT_FINITE = "the model gave logits that are not finite. Try dtype: float32."


class Request(NamedTuple):
    tokens: np.ndarray
    at: np.ndarray  # the tokens to predict: rising, and never 0


@dataclass(frozen=True)
class Scores:
    """One row for each entry of each request's `at`, in order."""

    ids: np.ndarray  # [rows, k], most likely first. -1 fills a row that has fewer
    logprobs: np.ndarray  # [rows, k], at the temperature
    logsumexp: np.ndarray | None  # of the logits over the temperature. A server does not give it
    actual: np.ndarray  # the log-probability of the token that is there, at temperature 1

"""What is stored of a server's model, so that it can be recognised later. `engines.probe` takes and compares these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Probe:
    model: str  # the same for all results that should have come from the same weights
    tokens: list[int]
    logprobs: list[float]  # of each token but the first

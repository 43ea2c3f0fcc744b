"""A shard's input and its header. They stand apart from `shards.py`, since the GPU check runs without msgspec."""

import json
from dataclasses import asdict, dataclass

import numpy as np

from tokenkiln.models.engine import Probe


@dataclass(frozen=True)
class ShardInput:
    """One shard's input: all that a worker on another machine needs."""

    file: str  # named by the hash of everything that decides its content
    tokens: np.ndarray
    mask: np.ndarray
    offsets: np.ndarray
    rows: np.ndarray

    def described(self) -> str:
        """Name the shard for a message."""
        return f"the shard from row {self.rows[0]}"


@dataclass(frozen=True, kw_only=True)
class ShardFacts:
    """A shard's header: how it was computed, and sums from which the manifest's means are made."""

    dtype: str  # the type that the teacher computed in
    route: str | None = None  # older shards have none
    targets: int  # those that have a distribution
    loss: float  # the sum over its examples' targets
    mass: dict[str, float]  # k → the probability in the first k entries, summed over its targets
    probe: Probe | None = None
    without_row: dict[str, int] | None = None  # a reason → the targets that have no distribution for it

    def to_json(self) -> str:
        """Serialise the header, without the fields that are None."""
        values = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps(values, separators=(",", ":"))

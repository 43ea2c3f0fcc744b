"""A shard that is still to be computed."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Work:
    """One shard's input: all that a worker on another machine needs."""

    file: str  # named by the hash of everything that decides its content
    tokens: np.ndarray
    mask: np.ndarray
    offsets: np.ndarray
    rows: np.ndarray

    def described(self) -> str:
        return f"the shard from row {self.rows[0]}"

"""Hashes of whole arrays of numbers, the same on any numpy."""

import numpy as np


def scramble(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: equal in, equal out, and otherwise as good as random."""
    values = values ^ (values >> 30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values

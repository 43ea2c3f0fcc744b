"""Seeded choices and groupings that give the same result on every machine."""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

import numpy as np


def scramble(values: np.ndarray) -> np.ndarray:
    """Hash each 64-bit integer of an array with SplitMix64's finaliser."""
    values = values ^ (values >> 30)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> 27
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values


def covering_subset(families: Sequence[Hashable], size: int | None, seed: int) -> list[int]:
    """Draw a stratified sample of `size` indices, and return them sorted.

    `families[i]` is the stratum of item i. Each family gets one item first, and the rest in proportion to its size.
    """
    if size is None or size >= len(families):
        return list(range(len(families)))
    rng = random.Random(seed)
    members: defaultdict[Hashable, list[tuple[float, int]]] = defaultdict(list)
    for index, family in enumerate(families):
        members[family].append((rng.random(), index))
    # Each family is spread evenly from 0 to 1, with its first member at 0. The lowest places are taken.
    ranked = []
    for group in members.values():
        for rank, (draw, index) in enumerate(sorted(group)):
            place = (rank + 0.5) / len(group) if rank else 0
            ranked.append((place, draw, index))
    return sorted(index for *_, index in sorted(ranked)[:size])


def equal_lengths(lengths: Sequence[int], chosen: Sequence[int], size: Callable[[int], int]) -> Iterator[list[int]]:
    """Group the `chosen` indices into batches of equal length. `size` gives the batch size for a length."""
    for length, group in groupby(sorted(chosen, key=lengths.__getitem__), key=lengths.__getitem__):
        rows = list(group)
        yield from (rows[start : start + size(length)] for start in range(0, len(rows), size(length)))

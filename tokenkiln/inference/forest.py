"""Sequences laid out flat, with every shared prefix stored once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# A variable-length kernel reads each sequence's whole path, so that total is bounded too.
_PATH_TOKENS_PER_BUDGET = 16


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    n = min(len(a), len(b))
    differing = np.flatnonzero(a[:n] != b[:n])
    return int(differing[0]) if len(differing) else n


def lexical_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """An order in which each sequence shares its longest prefix with a neighbour."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())


def batches(sequences: Sequence[np.ndarray], order: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Runs of `order` with at most `budget` distinct tokens. A longer sequence goes alone."""
    batch: list[int] = []
    distinct = total = 0
    for i in order:
        length = len(sequences[i])
        new = length - (shared_length(sequences[batch[-1]], sequences[i]) if batch else 0)
        if batch and (distinct + new > budget or total + length > budget * _PATH_TOKENS_PER_BUDGET):
            yield batch
            batch, distinct, total, new = [], 0, 0, length
        batch.append(i)
        distinct, total = distinct + new, total + length
    if batch:
        yield batch


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered depth first, after `past` nodes whose keys and values are known already."""

    past: int
    tokens: np.ndarray
    positions: np.ndarray
    paths: list[np.ndarray]  # each sequence's nodes, the past included
    added: list[int]  # how many nodes at the end of each path are its own
    ends: np.ndarray  # node j is an ancestor of node i exactly if j <= i < ends[j]

    @classmethod
    def grow(cls, sequences: Sequence[np.ndarray], past: int = 0) -> "Forest":
        ends = np.empty(past + sum(map(len, sequences)), np.int64)
        tokens, positions, paths, added = [], [], [], []
        path, previous, count = np.arange(past), np.empty(0), past
        for sequence in sequences:
            shared = shared_length(previous, sequence)
            new = len(sequence) - shared
            if new:
                path, previous = np.concatenate([path[: past + shared], np.arange(count, count + new)]), sequence
                count += new
                ends[path] = count
                tokens.append(sequence[shared:])
                positions.append(np.arange(past + shared, len(path)))
            paths.append(path[: past + len(sequence)])
            added.append(new)
        return cls(past, np.concatenate(tokens).astype(np.int64), np.concatenate(positions), paths, added, ends[:count])

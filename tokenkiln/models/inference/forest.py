"""The prefix forest: sequences laid out flat, with every shared prefix stored once.

Two questions on one context, `A B C` and `A B D E`, and an unrelated `F G` make two trees. Each token is a node:

    A ── B ─┬─ C            node       0  1  2  3  4  5  6
            └─ D ── E       token      A  B  C  D  E  F  G
    F ── G                  position   0  1  2  2  3  0  1
                            end        5  5  3  5  5  7  7

The model runs once on these 7 nodes, in place of 9 tokens and their padding. Each node gets the position that it has
in its own sequence, and attends only to itself and its ancestors, so its result is that of a pass on its own sequence.

Nodes are numbered depth first, so a node's descendants follow it without a gap, up to its `end`. That makes the
attention mask one comparison: D (3) sees B because 1 <= 3 < 5, and does not see C because C's end is 3.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

# A variable-length kernel reads each sequence's whole path, so that total is bounded too.
_PATH_TOKENS_PER_BUDGET = 16


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    """Return the length of the longest prefix that two sequences share."""
    n = min(len(a), len(b))
    differing = np.flatnonzero(a[:n] != b[:n])
    return int(differing[0]) if len(differing) else n


def lexical_order(sequences: Sequence[np.ndarray]) -> list[int]:
    """Return the sequences' indices in an order that puts shared prefixes next to each other."""
    return sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u4").tobytes())


def batches(sequences: Sequence[np.ndarray], order: Sequence[int], budget: int, past: int = 0) -> Iterator[list[int]]:
    """Cut `order` into batches of at most `budget` distinct tokens. A longer sequence gets a batch of its own.

    The first `past` tokens of each sequence are computed already.
    """
    batch: list[int] = []
    distinct = total = 0
    for i in order:
        length = len(sequences[i])
        new = length - (shared_length(sequences[batch[-1]], sequences[i]) if batch else past)
        if batch and (distinct + new > budget or total + length > budget * _PATH_TOKENS_PER_BUDGET):
            yield batch
            batch, distinct, total, new = [], 0, 0, length - past
        batch.append(i)
        distinct, total = distinct + new, total + length
    if batch:
        yield batch


@dataclass(frozen=True)
class Forest:
    """A batch of sequences as the nodes of prefix trees, drawn at the top of this file."""

    past: int  # nodes that come before all others, and whose keys and values are known already
    tokens: np.ndarray
    positions: np.ndarray
    paths: list[np.ndarray]  # each sequence's nodes, the past included
    added: list[int]  # how many nodes at the end of each path are its own
    ends: np.ndarray  # node j is an ancestor of node i exactly if j <= i < ends[j]

    @classmethod
    def grow(cls, sequences: Sequence[np.ndarray], past: int = 0) -> "Forest":
        """Build a forest. Each sequence shares its prefix with the one before, so give them in `lexical_order`."""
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

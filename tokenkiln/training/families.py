"""Put examples that share a long prefix into one row, so that the trainer computes that prefix once.

A "family" is a passage's questions, a prompt's samples or a chat's turns. The pack spreads them at random, so they are
found again by their tokens. A row may then hold more than `seq_len` tokens, as long as its tree has no more.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.models.inference.forest import lexical_order, shared_length
from tokenkiln.preparation.corpus import shuffled
from tokenkiln.preparation.packing import best_fit
from tokenkiln.preparation.records import PackedData

_WINDOW = 24  # tokens that a family shares beyond its source's usual opening, unless its whole prompt is shorter
_PAIRS = 65  # of examples, whose median shared prefix is that opening
_SORTED_AT_ONCE = 4096
_MOST_ROWS = 8  # a row's examples have at most this many times `seq_len` tokens
_LEAST_SAVING = 0.02  # of all tokens. For less, the pack's own rows are kept


@dataclass
class _Tree:
    """Some entries of a split's index, with the number of their tokens, and of the nodes in their tree."""

    entries: list[int]
    tokens: int
    nodes: int


def rows_of_families(data: PackedData, split: str) -> list[np.ndarray] | None:
    """Return the entries of the split's index in each row, or None if the pack's own rows serve as well.

    There are never more rows than in the pack, and about as many, so that a step still learns from about as much.
    """
    index, capacity = data.index(split), data.manifest.seq_len
    if data.manifest.strategy != "best_fit" or not len(index):
        return None
    trees = [tree for family in _families(data, split) for tree in _trees(data, split, family, capacity)]
    if sum(tree.tokens - tree.nodes for tree in trees) < _LEAST_SAVING * index["length"].sum():
        return None
    # Each entry is packed with its tree's first one.
    firsts, tokens = np.arange(len(index)), index["length"].copy()
    nodes = tokens.copy()
    for tree in trees:
        first = min(tree.entries)
        firsts[tree.entries], tokens[first], nodes[first] = first, tree.tokens, tree.nodes
    units, unit_of_entry = np.unique(firsts, return_inverse=True)
    order = shuffled(len(units), 0)
    for share in (1, 0.75, 0.5, 0.25, 0):  # of the saved tokens, which still count towards a row's length
        sizes = np.minimum(nodes + share * (tokens - nodes), capacity).astype(np.int64)[units]
        row_of_unit = np.empty(len(units), np.int64)
        row_of_unit[order] = best_fit(sizes[order], capacity)
        if row_of_unit.max() < data.manifest.splits[split].rows:
            rows = row_of_unit[unit_of_entry]
            by_row = np.split(np.argsort(rows, kind="stable"), np.cumsum(np.bincount(rows))[:-1])
            return [by_row[row] for row in shuffled(len(by_row), 0)]
    return None


def _example(data: PackedData, split: str, entry: int) -> np.ndarray:
    _, _, start, length = data.index(split)[entry]
    return data.tokens(split)[start : start + length]


def _families(data: PackedData, split: str) -> Iterator[np.ndarray]:
    """Yield the entries of each family. The copies that a weight makes of an example belong to different ones."""
    index, tokens, mask = data.index(split), data.tokens(split), data.mask(split)
    for source in np.unique(index["source"]).tolist():
        own = np.flatnonzero(index["source"] == source)
        pairs = own[shuffled(len(own), 0)[: 2 * _PAIRS]].tolist()
        shared = [
            shared_length(*(_example(data, split, each) for each in pair))
            for pair in zip(pairs[::2], pairs[1::2], strict=False)
        ]
        opening = int(np.median(shared)) if shared else 0
        own = own[np.argsort(index["example"][own], kind="stable")]
        copies = np.arange(len(own)) - np.searchsorted(index["example"][own], index["example"][own])
        keys = np.zeros(len(own), np.uint64)  # 0 for an example whose prompt has no more than that opening
        for number, (start, length) in enumerate(zip(index["start"][own], index["length"][own], strict=True)):
            end = start + min(length, opening + _WINDOW)
            if (first_target := mask[start:end].tobytes().find(1)) >= 0:
                end = start + first_target
            if end > start + opening + 1:
                keys[number] = xxh3_64_intdigest(tokens[start:end].tobytes(), seed=int(copies[number]))
        order = np.argsort(keys, kind="stable")
        starts = np.flatnonzero(np.append(True, keys[order][1:] != keys[order][:-1]))
        ends = np.append(starts[1:], len(order))
        for first, end in np.column_stack([starts, ends])[(ends - starts > 1) & (keys[order[starts]] != 0)].tolist():
            yield from (own[order[at : min(at + _SORTED_AT_ONCE, end)]] for at in range(first, end, _SORTED_AT_ONCE))


def _trees(data: PackedData, split: str, family: np.ndarray, capacity: int) -> list[_Tree]:
    """Cut a family into trees that each fit a row."""
    sequences, trees = [_example(data, split, entry) for entry in family], list[_Tree]()
    previous = np.empty(0)
    for i in lexical_order(sequences):
        length = len(sequences[i])
        new = length - shared_length(previous, sequences[i])
        if not trees or trees[-1].nodes + new > capacity or trees[-1].tokens + length > _MOST_ROWS * capacity:
            trees.append(_Tree([], 0, 0))
            new = length
        tree, previous = trees[-1], sequences[i]
        tree.entries.append(int(family[i]))
        tree.tokens, tree.nodes = tree.tokens + length, tree.nodes + new
    return trees

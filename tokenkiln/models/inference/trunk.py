"""Compute a long prefix once, where its sequences need several forward passes, or come in several calls.

A forest shares a prefix only within one pass. A "trunk" is a prefix whose keys and values are kept for the next ones.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenkiln.models.inference.attention import KeysValues
from tokenkiln.models.inference.forest import Forest, shared_length
from tokenkiln.models.inference.model import LanguageModel

_LEAST_TOKENS = 128  # a shorter prefix saves less than a pass of its own costs
_STEP = 32  # lengths are rounded down, so that calls whose sequences share a few tokens more get the same trunk


def with_trunks(
    sequences: Sequence[np.ndarray], order: Sequence[int], unneeded: Sequence[int], budget: int
) -> Iterator[tuple[int, list[int]]]:
    """Cut a `lexical_order` into groups, and yield each with the length of its trunk, which may be 0.

    `unneeded` is the number of each sequence's first tokens whose hidden states are not wanted.
    """
    families: list[list[int]] = []
    shared: dict[int, int] = {}  # with the sequence before
    for number, i in enumerate(order):
        shared[i] = shared_length(sequences[order[number - 1]], sequences[i]) if number else 0
        if shared[i] < _LEAST_TOKENS:
            families.append([])
        families[-1].append(i)
    others: list[int] = []
    for family in families:
        length = min([*(shared[i] for i in family[1:]), *(unneeded[i] for i in family)]) // _STEP * _STEP
        fits_one_pass = sum(len(sequences[i]) - shared[i] for i in family) <= budget
        # A prefix of all sequences is likely to open those of the next call too.
        if len(family) > 1 and length >= _LEAST_TOKENS and (len(families) == 1 or not fits_one_pass):
            yield length, family
        else:
            others += family
    yield 0, others


class LastTrunk:
    """The keys and values of the trunk that was computed last."""

    def __init__(self) -> None:
        self._tokens, self._past = np.empty(0), KeysValues()

    def past_for(self, model: LanguageModel, tokens: np.ndarray) -> KeysValues:
        """Return the keys and values of these tokens, and compute them unless they are the last trunk's."""
        if not np.array_equal(tokens, self._tokens):
            self._tokens, self._past = np.empty(0), []  # frees the old ones first
            forest = Forest.grow([tokens])
            attention = model.attention(forest, record=True)
            model.hidden(forest.tokens, forest.positions, attention)
            self._tokens, self._past = tokens.copy(), attention.recorded
        return self._past

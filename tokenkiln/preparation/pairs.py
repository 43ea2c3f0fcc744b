"""Keep a preference pair whole. A source of pairs stores each chosen example, and right after it the rejected one."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tokenkiln.chat.codec import MarkedChat
from tokenkiln.chat.messages import Chat
from tokenkiln.preparation.records import OTHER_HALF


class Half(NamedTuple):
    """An example that was made from one answer of a pair."""

    pair: tuple[int, int]  # its row, and the pair's number in that
    is_whole: bool  # it has all turns of its answer
    tokens: np.ndarray

    @classmethod
    def of(cls, row: int, chat: object, marked: object, tokens: np.ndarray) -> "Half":
        """Describe the example with these tokens, which the render `marked` of a chat gives."""
        assert isinstance(chat, Chat)
        assert isinstance(marked, MarkedChat)
        return cls((row, chat.pair), len(marked.trained) == len(chat.trained), tokens)


def broken_pairs(halves: Sequence[Half]) -> Iterator[tuple[int, str]]:
    """Yield the index of each example that is no half of a usable pair, with the reason."""
    for _, same in groupby(range(len(halves)), lambda index: halves[index].pair):
        indices = list(same)
        if reason := _fault([halves[index] for index in indices]):
            yield from ((index, reason) for index in indices)


def _fault(pair: list[Half]) -> str | None:
    if not all(half.is_whole for half in pair):
        return "the template needs several examples for an answer of the pair"
    if len(pair) != 2:
        return OTHER_HALF
    return "both answers of the pair have the same tokens" if np.array_equal(pair[0].tokens, pair[1].tokens) else None

"""Plain conversations of one shape, read as columns, so that the work on them runs in loops that are not Python's."""

from collections.abc import Sequence
from itertools import compress
from operator import itemgetter

from tokenkiln.rows.formats.samples import Message


class Alike:
    """They have the same roles with the same keys in the same order, and train the same messages."""

    def __init__(self, numbers: list[int], conversations: list[list[Message]], trained: Sequence[int]) -> None:
        self.numbers, self.conversations, self.trained = numbers, conversations, trained
        self._texts: dict[tuple[int, str], list[str]] = {}
        self._encoded: dict[tuple[int, str], list[bytes]] = {}

    def __len__(self) -> int:
        return len(self.numbers)

    def texts(self, i: int, key: str) -> list[str]:
        """That key of message i, in each conversation."""
        if (i, key) not in self._texts:
            self._texts[i, key] = list(map(itemgetter(key), map(itemgetter(i), self.conversations)))
        return self._texts[i, key]

    def encoded(self, i: int, key: str) -> list[bytes]:
        """The same in UTF-8."""
        if (i, key) not in self._encoded:
            self._encoded[i, key] = list(map(str.encode, self.texts(i, key)))
        return self._encoded[i, key]

    def without(self, places: set[int]) -> "Alike":
        if not places:
            return self
        kept = [place not in places for place in range(len(self))]
        return Alike(list(compress(self.numbers, kept)), list(compress(self.conversations, kept)), self.trained)

"""Collect the drops of a chunk of rows, and count the tokens that each one costs."""

from collections.abc import Iterator

import numpy as np

from tokenkiln.chat import spellings
from tokenkiln.chat.messages import Chat, SizedDrop
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import as_text
from tokenkiln.data.formats.base import Document, Passage
from tokenkiln.preparation.records import Drop

# A message's role is no text, and its `instruction` and `input` repeat its content.
_NOT_COUNTED = frozenset((*spellings.ROLE, "instruction", "input"))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, Chat):
        yield from _texts([value.messages, value.tools])
    elif isinstance(value, Document | Passage):
        yield value.text
    elif isinstance(value, list):
        yield from (text for item in value for text in _texts(item))
    elif isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in _NOT_COUNTED])
    elif text := as_text(value):
        yield text


class DropList:
    """The drops of one chunk. Those that were never encoded cost the tokens of their text, without a template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._drops: list[Drop] = []
        self._uncounted: list[tuple[Drop, object, float]] = []

    def add(self, row: int, dropped: DroppedRow, lost: object = None, share: float = 1) -> None:
        """Record a drop. Unless it has a size of its own, it costs this share of the text in `lost`."""
        self._drops.append(drop := Drop(row, dropped.reason, dropped.detail))
        if not isinstance(dropped, SizedDrop):
            self._uncounted.append((drop, lost, share))
        elif isinstance(dropped.lost, int):
            drop.tokens = dropped.lost
        else:
            self._uncounted.append((drop, dropped.lost, 1))

    def counted(self) -> list[Drop]:
        """Return the drops with their tokens, in the order of their rows."""
        texts = ["\n".join(_texts(lost)).encode(errors="replace").decode() for _, lost, _ in self._uncounted]
        lengths = np.diff(self._tokenizer.encode_flat(texts)[1]).tolist() if texts else []
        for (drop, _, share), length in zip(self._uncounted, lengths, strict=True):
            drop.tokens = round(length * share)
        return sorted(self._drops, key=lambda drop: drop.row)

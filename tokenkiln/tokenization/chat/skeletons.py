"""Finding turns takes several renders, and most rows share a few shapes. So it is done once for each shape."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.chat.habits import REASONING_TAG
from tokenkiln.tokenization.chat.marks import TEXT_KEYS
from tokenkiln.tokenization.chat.turns import Notes, Spans
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

PLAIN_KEYS = frozenset(("role", *TEXT_KEYS))
_SLOT = re.compile(r"(6048271593\d{5})")
_MOST = 1000

Locate = Callable[[list[Message]], tuple[str, Spans, Notes]]


@dataclass(frozen=True)
class Skeleton:
    """The render of a conversation of some shape, with a slot for each text: <user>SLOT</s><bot>SLOT</s>."""

    parts: list[str]  # the template's own text, with a slot at every odd index
    slots: list[tuple[int, str]]  # message and key
    spans: list[tuple[int, int, int, int, int]]  # a message, and its start and its end as (part, offset in it)
    notes: Notes


class Skeletons:
    def __init__(self, tokenizer: Tokenizer, locate: Locate) -> None:
        self._tokenizer, self._locate = tokenizer, locate
        self._known: dict[tuple[tuple[str, ...], ...], Skeleton | None] = {}

    def _skeleton_for(self, messages: list[Message]) -> Skeleton | None:
        shape = tuple((message["role"], *message) for message in messages)
        if shape not in self._known and len(self._known) < _MOST:
            self._known[shape] = self._make(messages)
        return self._known.get(shape)

    def fill(self, messages: list[Message], text: str) -> tuple[Spans, Notes] | None:
        """If the skeleton of this conversation's shape, filled in, is the real render, then its turns are known."""
        if not (skeleton := self._skeleton_for(messages)):
            return None
        parts = list(skeleton.parts)
        parts[1::2] = values = [messages[i][key] for i, key in skeleton.slots]
        for value in values:
            if not isinstance(value, str) or not value or value.isspace():
                return None
            if value[0] == "<" and REASONING_TAG.match(value):  # the prompt may hold that tag, which moves the start
                return None
        if "".join(parts) != text or self._tokenizer.holds_control("\0".join(values)):
            return None
        starts = [0, *accumulate(map(len, parts))]
        spans = {i: [(starts[a] + into_a, starts[b] + into_b)] for i, a, into_a, b, into_b in skeleton.spans}
        return spans, skeleton.notes

    def _make(self, messages: list[Message]) -> Skeleton | None:
        if any(message.keys() - PLAIN_KEYS for message in messages):
            return None
        keys = [(i, key) for i, message in enumerate(messages) for key in message if key != "role"]
        slots = {f"6048271593{number:05d}": key for number, key in enumerate(keys)}
        dummy = [{"role": message["role"]} for message in messages]
        for name, (i, key) in slots.items():
            dummy[i][key] = name
        try:
            text, spans, notes = self._locate(dummy)
        except DroppedRow:
            return None
        if any(len(pieces) != 1 for pieces in spans.values()):
            return None
        parts = _SLOT.split(text)
        starts = [0, *accumulate(map(len, parts))]

        def place(edge: int) -> tuple[int, int]:
            part = next(part for part in range(0, len(parts), 2) if edge <= starts[part + 1])
            return part, edge - starts[part]

        edges = [(i, *place(start), *place(end)) for i, [(start, end)] in spans.items()]
        return Skeleton(parts, [slots[name] for name in parts[1::2]], edges, notes)

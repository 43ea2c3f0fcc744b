"""The texts of a message, and where a template really puts one of them."""

import re
from collections.abc import Iterator

from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.chat.template import ChatTemplate, Context
from tokenkiln.util.errors import DroppedRow

_TAGS = re.compile(r"</?think>")
_FLAG = "QZXJ"
OPENING = 32  # bytes of a text that are searched for first, since a search for all of a long one is slow


def _laid_out_apart(message: Message) -> bool:
    """Some templates write a request's instruction and input in the place of its text."""
    return message["role"] == "user" and all(isinstance(message.get(key), str) for key in ("instruction", "input"))


def pieces_of(message: Message) -> list[str]:
    """Its text, reasoning and calls, cut where templates lay them out anew."""
    content = message["content"]
    if len(message) == 2 and "think>" not in content:
        return [content.strip()]
    if _laid_out_apart(message):
        return [message["instruction"].strip(), message["input"].strip()]
    texts = _TAGS.split(content)
    texts += [message[key] for key in spellings.REASONING if isinstance(message.get(key), str)]
    for call in message.get("tool_calls", ()):
        texts += _leaves(call["function"])
    return [text.strip() for text in texts]


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)


def _flagged(value: object, piece: str) -> object:
    """With a flag after the piece, wherever it is a whole string or a whole part of one."""
    if isinstance(value, dict):
        return {key: item if key in ("role", "type", "id") else _flagged(item, piece) for key, item in value.items()}
    if isinstance(value, list):
        return [_flagged(item, piece) for item in value]
    if not isinstance(value, str):
        return value
    parts = re.split(f"({_TAGS.pattern})", value)
    return "".join(part.replace(piece, piece + _FLAG) if part.strip() == piece else part for part in parts)


def occurrences(text: bytes, piece: bytes, start: int, end: int) -> Iterator[int]:
    while (start := text.find(piece, start, end)) >= 0:
        yield start
        start += 1


def which_occurrence(
    template: ChatTemplate, messages: list[Message], context: Context, i: int, piece: str
) -> int | None:
    """A short text such as "Yes" may stand in a render many times. This says which of them is that of message i.

    None if the template leaves it out or rewrites it.
    """
    altered = [_flagged(message, piece) if number == i else message for number, message in enumerate(messages)]
    try:
        text = template.render(altered, context)  # type: ignore[arg-type]
    except DroppedRow:
        return None
    before, flag, _ = text.partition(piece + _FLAG)
    data = (before + piece).encode(errors="replace")
    return sum(1 for _ in occurrences(data, piece.encode(errors="replace"), 0, len(data))) - 1 if flag else None

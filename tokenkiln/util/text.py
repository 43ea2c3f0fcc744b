"""Text for people to read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PRIVATE = ContextVar("private", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """For a name in a table or a message, which a line break would let pose as another line."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def counted(number: int, noun: str) -> str:
    """Such as "1 shard" and "1,200 shards"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def withholding(private: bool) -> Iterator[None]:
    """A stage of a private task runs inside this, since terminals end up in shared logs."""
    before = _PRIVATE.set(private)
    try:
        yield
    finally:
        _PRIVATE.reset(before)


def quoted(text: object, instead: str = "[private]") -> str:
    """Every message that repeats something from a user's rows, even a column's name, passes it through here."""
    return instead if _PRIVATE.get() else one_line(str(text))

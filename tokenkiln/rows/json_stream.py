"""Walks through JSON text of any size, holding one value at a time.

The standard library parses each value. Streaming parsers such as ijson turn 1e-05 into 0.00001 and refuse pandas' NaN,
so a row would not reach the tokens as it was written.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from tokenkiln.rows.values import EXACT, MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE
from tokenkiln.util.errors import KilnError

_FIRST_READ = 2**16
_MARGIN = 32  # characters. An error or a number this near the end of what was read may be due to the cut
_SPACE = re.compile(r"[ \t\n\r\ufeff]*")


class TooLarge(KilnError):
    """The stream still stands before that value."""


def broken_json(error: Exception, line: int) -> KilnError:
    if isinstance(error, RecursionError):
        return KilnError(f"line {line} {TOO_DEEP}")
    if isinstance(error, json.JSONDecodeError):
        return KilnError(f"line {line} is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}.")
    return KilnError(f"line {line} is not valid JSON: {error}.")


class JsonStream:
    def __init__(self, file: TextIO) -> None:
        self._file, self._text, self._at, self._ended = file, "", 0, False
        self._line, self._counted = 1, 0  # the line on which the character at `_counted` stands
        self._column = 0  # characters of the first line of `_text` that have been let go

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self._at)
        self._counted = self._at
        return self._line

    def _read_more(self) -> None:
        """Lets go of what has been parsed, and doubles the rest."""
        newline = self._text.rfind("\n", 0, self._at)
        self._line, self._column = self.line, self._at - newline - 1 + (self._column if newline < 0 else 0)
        rest = self._text[self._at :]
        more = self._file.read(max(_FIRST_READ, min(len(rest), MAX_ROW_CHARS - len(rest))))
        self._text, self._at, self._counted, self._ended = rest + more, 0, 0, not more

    def peek(self) -> str:
        """The next character that is not a space. Empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = EXACT.raw_decode(self._text, self._at)
                if self._ended or end < len(self._text) - _MARGIN:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                may_be_cut = error.pos >= len(self._text) - _MARGIN or error.msg.startswith("Unterminated string")
                if self._ended or not may_be_cut:
                    raise self._broken(error.msg, error.pos) from None
            except (ValueError, RecursionError) as error:
                raise broken_json(error, self.line) from None
            if len(self._text) - self._at > MAX_ROW_CHARS + _MARGIN:
                raise TooLarge(f"line {self.line} {TOO_LARGE}")
            self._read_more()

    def _broken(self, message: str, position: int) -> KilnError:
        error = json.JSONDecodeError(message, self._text, position)
        if error.lineno == 1:
            error.colno += self._column
        return broken_json(error, self.line + self._text.count("\n", self._at, position))

    def _take(self, allowed: str) -> str:
        if not (found := self.peek()) or found not in allowed:
            raise self._broken(f"Expecting {' or '.join(map(repr, allowed))}", self._at)
        self._at += 1
        return found

    def _members(self, brackets: str) -> Iterator[None]:
        self._take(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take("," + brackets[1]) == ",":
            yield

    def elements(self) -> Iterator[Any]:
        """Of the array that starts here."""
        for _ in self._members("[]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """Of the object that starts here. The caller reads or skips each one's value."""
        for _ in self._members("{}"):
            if self.peek() != '"':
                self._take('"')
            key = self.value()
            self._take(":")
            yield key

    def skip(self) -> None:
        if self.peek() == "{":
            for _ in self.keys():
                self.skip()
        elif self.peek() == "[":
            for _ in self.elements():
                pass
        else:
            self.value()

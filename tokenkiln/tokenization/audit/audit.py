"""Holds a finished mask against the conversation that it was made from.

The finder works forward from marks in a render. The audit works back from the tokens. It decodes them, cuts the text
into runs of targets and the gaps between those, and looks for each message's own words:

    <user>Hi</s><bot>⟦Hello</s>⟧

"Hi" must lie in a gap and "Hello" in a run. The run must hold no part of the header `<bot>`, and must end with `</s>`.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.audit.pieces import OPENING, occurrences, pieces_of, which_occurrence
from tokenkiln.tokenization.audit.signs import Signs, read_signs
from tokenkiln.tokenization.chat.template import ChatTemplate, Context
from tokenkiln.tokenization.tokenizer import Tokenizer

FAILED_AUDIT = "its mask fails the audit"
_HEADER_ROOM = 20  # bytes, for a turn's number


@dataclass(slots=True)
class Claim:
    """What an example is said to be."""

    messages: list[Message]
    context: Context
    trained: Sequence[int]
    cut: bool  # its end is missing


class _Fault(Exception):
    pass


class _Runs:
    """Where the runs of targets lie in the decoded text of examples that lie back to back."""

    def __init__(self, starts: np.ndarray, mask: np.ndarray, offsets: np.ndarray) -> None:
        # No example starts with a target, so no run crosses from one example into the next.
        changes = np.flatnonzero(np.diff(mask != 0, prepend=False, append=False))
        self._edges, self._bounds = starts[changes], starts[offsets]
        self._firsts = np.searchsorted(changes, offsets, "right")

    def edges(self, number: int) -> list[int]:
        """An example's start, the start and the end of each run, and its end."""
        (start, end), (first, last) = self._bounds[number : number + 2].tolist(), self._firsts[number : number + 2]
        return [start, *self._edges[first:last].tolist(), end]


class Audit:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._signs: dict[bool, Signs] = {}  # with tools, and without

    def faults(
        self, claims: Sequence[Claim | None], tokens: np.ndarray, mask: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[int, str]]:
        """The number of each example whose mask is wrong, and why. The examples lie back to back."""
        decoded, starts = self._tokenizer.decode_flat(tokens)
        text, runs = decoded.tobytes(), _Runs(starts, mask, np.append(0, np.cumsum(lengths)))
        for number, claim in enumerate(claims):
            if claim and (fault := self._fault(claim, text, runs.edges(number))):
                yield number, fault

    def _signs_for(self, with_tools: bool) -> Signs:
        if with_tools not in self._signs:
            self._signs[with_tools] = read_signs(self._template, self._tokenizer, with_tools)
        return self._signs[with_tools]

    def _fault(self, claim: Claim, text: bytes, edges: list[int]) -> str | None:
        try:
            self._check(claim, text, edges)
        except _Fault as fault:
            return str(fault)
        return None

    def _check(self, claim: Claim, text: bytes, edges: list[int]) -> None:
        signs = self._signs_for(bool(claim.context.tools))
        words, all_found = self._find_words(claim, text, edges)
        for run in range(1, len(edges) - 1, 2):
            start, end, next_start = edges[run : run + 3]
            first, last = words.get(run) or _any_words(claim, text, start, end)
            if first == end and all_found:
                raise _Fault("text outside the assistant's turns is trained")
            if first > start or not text.endswith(signs.header, 0, start):
                _check_start(signs, text, edges[run - 1], start, first)
            if not text.endswith(signs.stops, start, end) and not (claim.cut and end == edges[-1]):
                _check_end(signs, text[last:end], text[end:next_start])

    def _find_words(self, claim: Claim, text: bytes, edges: list[int]) -> tuple[dict[int, tuple[int, int]], bool]:
        """Where the messages' own words start and end in each run, and whether every trained one was found.

        A stretch is known by the place of its start in `edges`, so gaps are even and runs are odd.
        """
        words: dict[int, tuple[int, int]] = {}
        trained, all_found, gap, last_gap = set(claim.trained), True, 0, len(edges) - 2
        for i, message in enumerate(claim.messages):
            is_trained = i in trained
            usual = furthest = gap + 1 if is_trained and gap < last_gap else gap
            for piece in pieces_of(message):
                data = piece.encode(errors="replace")
                if not data:
                    continue
                stretch, at = usual, text.find(data[:OPENING], edges[usual], edges[usual + 1])
                if at >= 0 and not text.startswith(data, at, edges[usual + 1]):
                    at = text.find(data, at, edges[usual + 1])
                if at < 0 or stretch % 2 != is_trained:
                    if (at := self._locate(claim, i, piece, text, edges)) < 0:
                        all_found = all_found and not is_trained
                        continue
                    stretch = bisect_right(edges, at) - 1
                    if stretch % 2 != is_trained or stretch != bisect_left(edges, at + len(data)) - 1:
                        verdict = "is not wholly trained" if is_trained else "is trained"
                        raise _Fault(f"message {i + 1} ({message['role']}) {verdict}")
                if is_trained:
                    again = text.rfind(data, at + len(data), edges[stretch + 1])
                    end = (at if again < 0 else again) + len(data)
                    if stretch in words:
                        at, end = min(at, words[stretch][0]), max(end, words[stretch][1])
                    words[stretch] = at, end
                    if stretch > furthest:
                        furthest = stretch
            if is_trained:
                gap = min(furthest + 1, last_gap)
        return words, all_found

    def _locate(self, claim: Claim, i: int, piece: str, text: bytes, edges: list[int]) -> int:
        """For words that are not where they usually are. -1 if they are not in the example as they were written."""
        data = piece.encode(errors="replace")
        if text.find(data, edges[0], edges[-1]) < 0:
            return -1
        if (number := which_occurrence(self._template, claim.messages, claim.context, i, piece)) is None:
            return -1
        return next(islice(occurrences(text, data, edges[0], edges[-1]), number, None), -1)


def _any_words(claim: Claim, text: bytes, start: int, end: int) -> tuple[int, int]:
    """For a run whose words were taken for those of another run. (end, start) if it has none."""
    pieces = [piece.encode(errors="replace") for i in claim.trained for piece in pieces_of(claim.messages[i]) if piece]
    inside = [piece for piece in pieces if text.find(piece, start, end) >= 0]
    first = min((text.find(piece, start, end) for piece in inside), default=end)
    return first, max((text.rfind(piece, start, end) + len(piece) for piece in inside), default=start)


def _check_start(signs: Signs, text: bytes, gap_start: int, start: int, first_word: int) -> None:
    """A turn may hold headers of its own once it has begun, as gpt-oss's does."""
    if not signs.header_pattern:
        return
    begin = max(gap_start, start - len(signs.header) - _HEADER_ROOM)
    for found in signs.header_pattern.finditer(text, begin, first_word):
        if found.end() == start:
            return
        if found.end() > start:
            raise _Fault("a role header is trained")


def _check_end(signs: Signs, tail: bytes, following: bytes) -> None:
    """For a run that does not end on a token where the model stops. `tail` is its part after the message's words."""
    stops = [found for found in signs.controls.finditer(tail) if found[0] in signs.stops]
    if stops:
        rest = tail[stops[-1].end() :]
        if not signs.controls.fullmatch(rest.lstrip()) or rest.lstrip() in signs.header:
            raise _Fault(f"text after {stops[-1][0].decode()} is trained")
        return
    while found := signs.controls.match(following := following.lstrip()):
        if found[0] in signs.stops:
            raise _Fault(f"the {found[0].decode()} that ends a turn is not trained")
        following = following[found.end() :]

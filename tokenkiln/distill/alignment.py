"""Find the text that a student's turn and its teacher's have in common, and link the student's targets to it.

Two templates write one message differently, so the message's own parts are looked up in both turns:

    student   <think> Add them. </think> It is 5. <end>
    teacher                              It is 5. </s>
                      no rows            shared   linked as the end of the turn

With one vocabulary, the student's ids replace the teacher's in what is shared, so the answer is not tokenized again.
With two, the shared text is aligned by its bytes.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenkiln.chat.messages import Message
from tokenkiln.chat.reading import ANY_MODEL
from tokenkiln.chat.reasoning import reasoning_of, without_reasoning
from tokenkiln.distill.view import Kind, unlinked
from tokenkiln.distill.vocabularies import NO_TOKEN, Spelling, VocabularyPair

_BLANK = b"\xff"  # no UTF-8 text has this byte


class Span(NamedTuple):
    """A range of bytes in a turn's text."""

    start: int
    end: int


class Stretch(NamedTuple):
    """The same part of a message, in the student's turn and in the teacher's."""

    ours: Span
    theirs: Span


class Turn:
    """The tokens of one turn, which lie at `positions` in their sequence. `text` leaves out the terminator."""

    def __init__(
        self, spelling: Spelling, sequence: np.ndarray, positions: np.ndarray, n_text_tokens: int | None = None
    ) -> None:
        self.spelling, self.positions, self.tokens = spelling, positions, sequence[positions]
        pieces = [spelling.tokenizer.pieces[token] for token in self.tokens.tolist()]
        starts, text = np.cumsum([0, *map(len, pieces)]), b"".join(pieces)
        closer = next((closer for closer in spelling.closers if text.endswith(closer)), b"")
        self.n_text_tokens = int(np.searchsorted(starts, len(text) - len(closer)))
        if n_text_tokens is not None:
            self.n_text_tokens = n_text_tokens
        self.starts = starts[: self.n_text_tokens + 1]  # of each of those tokens, and then the text's end
        self.text = text[: self.starts[-1]]

    @property
    def terminator(self) -> list[int]:
        """Return the tokens that end the turn. A turn that was cut off has none."""
        return self.tokens[self.n_text_tokens :].tolist()

    def tokens_in(self, span: Span) -> range:
        """Return the indices of the tokens that overlap a range of bytes."""
        first = np.searchsorted(self.starts, span.start, side="right") - 1
        return range(first, np.searchsorted(self.starts, span.end))

    def find(self, part: str, within: Span, last: bool = False) -> Span | None:
        """Find a part of the message. It must stand there only once, unless its `last` place is wanted."""
        text = self._blanked(self.text)
        for spelt in dict.fromkeys([part.strip(), self.spelling.tokenizer.backend.normalize(part).strip()]):
            wanted = self._blanked(spelt.encode(errors="replace"))
            at = text.rfind(wanted, *within)
            if at >= 0 and (last or at == text.find(wanted, *within)):
                return Span(at, at + len(wanted))
        return None

    def holds(self, part: str) -> bool:
        """Say whether the turn has this part of a message."""
        return self.find(part, Span(0, len(self.text)), last=True) is not None

    def _blanked(self, text: bytes) -> bytes:
        """Hide the template's marks, in which a short answer such as "D" could be found too."""
        return self.spelling.marks.sub(lambda mark: _BLANK * len(mark[0]), text)


class TeacherSequence:
    """One sequence that the teacher reads. Its turns are linked from first to last, which may replace their tokens."""

    def __init__(self, tokens: np.ndarray, mask: np.ndarray) -> None:
        self.tokens, self.mask = tokens, mask
        self.is_edited = False
        self._shift = 0

    def place(self, positions: np.ndarray) -> np.ndarray:
        """Convert first positions to present ones. They must lie after all that has been replaced so far."""
        return positions + self._shift

    def replace(self, positions: np.ndarray, tokens: list[int]) -> np.ndarray:
        """Put other targets in the place of a run of targets, and return the positions of the new ones."""
        places = self.place(positions)
        if self.tokens[places].tolist() == tokens:
            return places
        start, end = places[0], places[-1] + 1
        self.tokens = np.concatenate([self.tokens[:start], np.array(tokens, self.tokens.dtype), self.tokens[end:]])
        self.mask = np.concatenate([self.mask[:start], np.ones(len(tokens), np.uint8), self.mask[end:]])
        self._shift, self.is_edited = self._shift + len(tokens) - (end - start), True
        return np.arange(start, start + len(tokens))


@dataclass(frozen=True)
class MessageParts:
    """What a message says, whatever template writes it."""

    content: str
    reasoning: str = ""
    has_calls: bool = False

    @classmethod
    def of(cls, message: Message) -> "MessageParts":
        """Take an assistant's message apart."""
        content = without_reasoning(message, ANY_MODEL)["content"]
        return cls(content, reasoning_of(message, ANY_MODEL) or "", "tool_calls" in message)

    def places_in(self, turn: Turn) -> tuple[Span | None, Span | None]:
        """Return where a turn has the reasoning and the content. A part that is empty or not found has no place."""
        whole, reasoning, content = Span(0, len(turn.text)), None, None
        if self.content.strip() and not self.has_calls:
            content = turn.find(self.content, whole, last=True)
        if self.reasoning:
            reasoning = turn.find(self.reasoning, Span(0, content.start) if content else whole)
        if self.content.strip() and self.has_calls:
            content = turn.find(self.content, Span(reasoning.end, whole.end) if reasoning else whole)
        return reasoning, content


def link_turn(
    pair: VocabularyPair, ours: Turn, theirs: Turn, parts: MessageParts, sequence: TeacherSequence
) -> np.ndarray:
    """Return a link for each token of the student's turn. Its `row` is still a position in the teacher's sequence."""
    links = unlinked(len(ours.tokens), Kind.MARKUP)
    stretches, ends_alike = _shared_stretches(ours, theirs, parts, links)
    stretches = _joined(stretches, ours.text, theirs.text)
    if pair.shares_ids:
        stretches = [_with_own_whitespace(stretch, ours, theirs, parts) for stretch in stretches]
    else:
        stretches = [_with_equal_whitespace(stretch, ours.text, theirs.text) for stretch in stretches]
    link_stretches(pair, ours, theirs, stretches, ends_alike, sequence, links)
    return links


def link_stretches(
    pair: VocabularyPair,
    ours: Turn,
    theirs: Turn,
    stretches: list[Stretch],
    ends_alike: bool,
    sequence: TeacherSequence,
    links: np.ndarray,
) -> None:
    """Fill in the `links` of the student's tokens in these stretches, and its terminator's if both end alike."""
    for stretch in stretches:
        if pair.shares_ids:
            _link_ids(pair, ours, theirs, stretch, sequence, links)
        else:
            _link_bytes(ours, theirs, stretch, links)
    if ends_alike and ours.terminator and theirs.terminator:
        ending, places = links[ours.n_text_tokens :], sequence.place(theirs.positions[theirs.n_text_tokens :])
        if len(ending) == 1 and ours.terminator[0] in ours.spelling.tokenizer.markup:
            ending["row"], ending["kind"] = places[0], Kind.END
        elif pair.shares_ids and ours.terminator == theirs.terminator:
            ending["row"], ending["kind"] = places, Kind.TEXT


def _shared_stretches(ours: Turn, theirs: Turn, parts: MessageParts, links: np.ndarray) -> tuple[list[Stretch], bool]:
    """Return the message's parts that both turns have, and whether its last part is one. Note others in `links`."""
    if ours.text == theirs.text:
        return [Stretch(Span(0, len(ours.text)), Span(0, len(ours.text)))] if ours.text else [], True
    our_places, their_places = list(parts.places_in(ours)), list(parts.places_in(theirs))
    if parts.content.strip() and not our_places[1]:
        links["kind"] = Kind.OTHER_TEXT
        return [], False
    if parts.has_calls:
        our_places.append(calls := _calls_in(ours, our_places))
        their_places.append(calls and _at_the_end(theirs, ours.text[slice(*calls)], their_places))
    stretches, is_shared = [], False
    for our, their, reason in zip(our_places, their_places, (Kind.REASONING, Kind.OTHER_TEXT, Kind.CALL), strict=False):
        if not our:
            continue
        if is_shared := bool(their and ours.text[slice(*our)] == theirs.text[slice(*their)]):
            assert their
            stretches.append(Stretch(our, their))
        else:
            links["kind"][ours.tokens_in(our)] = reason
    if not is_shared:  # its terminator goes with its last part
        links["kind"][ours.n_text_tokens :] = Kind.CALL if parts.has_calls else Kind.OTHER_TEXT
    return stretches, is_shared


def _calls_in(turn: Turn, earlier: list[Span | None]) -> Span | None:
    """Return the rest of a turn after its thought and its text, which is its calls."""
    start, closing = max((span.end for span in earlier if span), default=0), turn.spelling.thought_closing
    if closing and not earlier[1] and (at := turn.text.find(closing, start)) >= 0:
        start = at + len(closing)
    rest = turn.text[start:]
    return Span(len(turn.text) - len(rest.lstrip()), start + len(rest.rstrip())) if rest.strip() else None


def _at_the_end(turn: Turn, text: bytes, earlier: list[Span | None]) -> Span | None:
    start, end = max((span.end for span in earlier if span), default=0), len(turn.text.rstrip())
    return Span(end - len(text), end) if turn.text.endswith(text, start, end) else None


def _joined(stretches: list[Stretch], ours: bytes, theirs: bytes) -> list[Stretch]:
    """Extend stretches over the markup before, between and after them, where both turns have the same."""
    edges = [Stretch(Span(0, 0), Span(0, 0)), Stretch(Span(len(ours), len(ours)), Span(len(theirs), len(theirs)))]
    joined = [edges[0]]
    for stretch in [*stretches, edges[1]] if stretches else ():
        last = joined[-1]
        if ours[last.ours.end : stretch.ours.start] == theirs[last.theirs.end : stretch.theirs.start]:
            joined[-1] = Stretch(Span(last.ours.start, stretch.ours.end), Span(last.theirs.start, stretch.theirs.end))
        else:
            joined.append(stretch)
    return [stretch for stretch in joined if stretch.ours.start < stretch.ours.end]


def _with_equal_whitespace(stretch: Stretch, ours: bytes, theirs: bytes) -> Stretch:
    (start, end), shift = stretch.ours, stretch.theirs.start - stretch.ours.start

    def is_shared(at: int) -> bool:
        byte = ours[at : at + 1]
        return min(at, at + shift) >= 0 and byte.isspace() and theirs.startswith(byte, at + shift)

    while is_shared(start - 1):
        start -= 1
    while is_shared(end):
        end += 1
    return Stretch(Span(start, end), Span(start + shift, end + shift))


def _with_own_whitespace(stretch: Stretch, ours: Turn, theirs: Turn, parts: MessageParts) -> Stretch:
    """Extend a stretch over the whitespace around the message's content, in each turn whose template has kept that."""
    content = parts.content.encode(errors="replace")
    core = content.strip()
    before, _, after = content.partition(core) if core else (b"", b"", b"")

    def extended(span: Span, text: bytes) -> Span:
        starts_it = text.startswith(core, span.start) and text.endswith(before, 0, span.start)
        ends_it = text.endswith(core, 0, span.end) and text.startswith(after, span.end)
        return Span(span.start - len(before) * starts_it, span.end + len(after) * ends_it)

    return Stretch(extended(stretch.ours, ours.text), extended(stretch.theirs, theirs.text))


def _link_ids(
    pair: VocabularyPair, ours: Turn, theirs: Turn, stretch: Stretch, sequence: TeacherSequence, links: np.ndarray
) -> None:
    """Put the student's ids into the teacher's sequence. Markup that the teacher lacks is spelt out, and not linked."""
    tokens: list[int] = []
    linked: dict[int, int] = {}  # a token's index in the student's turn → its index in `tokens`
    for index in ours.tokens_in(stretch.ours):
        token = int(ours.tokens[index])
        if (known := int(pair.to_teacher[token])) == NO_TOKEN:
            tokens += pair.teacher.tokenizer.backend.encode_text(pair.student.tokenizer.decode([token]), False)
        else:
            linked[index] = len(tokens)
            tokens.append(known)
    own = theirs.tokens_in(stretch.theirs)
    replaced = theirs.positions[own]
    if replaced[-1] - replaced[0] >= len(replaced) and theirs.tokens[own].tolist() != tokens:
        return  # a tool's result stands inside the stretch, and would be replaced too
    places = sequence.replace(replaced, tokens)
    links["row"][list(linked)], links["kind"][list(linked)] = places[list(linked.values())], Kind.TEXT


def _link_bytes(ours: Turn, theirs: Turn, stretch: Stretch, links: np.ndarray) -> None:
    """Link each token of a stretch to the teacher's token that covers its first byte."""
    indices = np.array(ours.tokens_in(stretch.ours))
    starts, ends, shift = ours.starts[indices], ours.starts[indices + 1], stretch.theirs.start - stretch.ours.start
    lead = np.maximum(stretch.ours.start - starts, 0)  # such as the space that SentencePiece puts before a text
    first = np.searchsorted(theirs.starts, starts + lead + shift, side="right") - 1
    after = np.searchsorted(theirs.starts, np.minimum(ends, stretch.ours.end) + shift)
    cut = starts + lead + shift - theirs.starts[first]
    controls = np.append(0, np.cumsum(theirs.spelling.is_control[theirs.tokens]))
    is_text = (ends <= stretch.ours.end) & ~ours.spelling.is_control[ours.tokens[indices]]
    is_text &= controls[after] == controls[first]
    if lead[0] and (cut[0] or not ours.text[starts[0] : stretch.ours.start].isspace()):
        is_text[0] = False
    chosen = indices[is_text]
    links["row"][chosen], links["cut"][chosen] = theirs.positions[first[is_text]], (cut - lead)[is_text]
    links["kind"][chosen] = Kind.TEXT

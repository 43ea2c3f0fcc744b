"""Choose a chat's trained turns, cut passages into a prompt and an answer, and cut documents by length."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64_hexdigest

from tokenkiln.chat.masking import Encoded, with_bos
from tokenkiln.chat.messages import Chat, SizedDrop
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import MALFORMED
from tokenkiln.data.formats.base import FormattingConfig, Passage, Sample, exchange
from tokenkiln.preparation.config import FormatPlan

NO_ANSWER = "no answer to train on"

_SLACK = 8  # tokens that a passage may gain when its two parts are encoded inside a template
_LONGEST_SPECIAL = 64  # characters
_SOONEST = 3  # tokens before its place, since a character has up to four bytes


def choose_trained(chat: Chat, options: FormattingConfig) -> None:
    """Give a chat its system prompt, and set the messages to train. Raise DroppedRow if it has none."""
    messages = chat.messages
    if options.system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": options.system})
    answers, trained = [], []
    for i, message in enumerate(messages):
        role, content, wanted = message["role"], message["content"], message.pop("weight", 1)
        if not wanted and options.train_on == "all":
            raise DroppedRow(MALFORMED, f"message {i + 1} has weight 0, but train_on is all")
        is_blank = (not content or content.isspace()) and "tool_calls" not in message
        if is_blank and wanted and role in ("user", "assistant"):
            raise DroppedRow("empty answer" if role == "assistant" else "empty prompt", f"message {i + 1}")
        if role == "assistant":
            answers.append(i)
            if wanted:
                trained.append(i)
    if options.train_on == "last":
        trained = [i for i in trained if i == answers[-1]]
    if not trained and not (messages and options.train_on == "all"):
        raise DroppedRow(NO_ANSWER)
    chat.trained = trained


@dataclass(slots=True)
class Continuation(Chat):
    """A chat that asks for the rest of a passage."""

    is_piece: bool = False  # its document has other pieces, which hold all the text that this one lacks
    tokens_left_out: int = 0


class PassageCutter:
    """A function that turns Passages into chats, by cutting their text at token boundaries.

    `overhead` gives the tokens that the template adds to a chat's text.
    """

    def __init__(self, plan: FormatPlan, tokenizer: Tokenizer, overhead: Callable[[Chat], int]) -> None:
        self._plan, self._options, self._tokenizer, self._overhead = plan, plan.formatting, tokenizer, overhead
        given = plan.formatting.instruction
        self._instruction = plan.template.continue_instruction if given is None else given
        self._sizes = np.diff(tokenizer.array("piece_offsets.bin", "<i8"))  # of each token, in bytes

    def __call__(self, samples: list[Sample]) -> Iterator[list[Sample]]:
        """Yield what each sample becomes: a Passage its chats, and any other itself."""
        # A lone surrogate is only measured here. It stays in the text, and is reported when that is encoded.
        raw = [sample.text.encode(errors="replace") if isinstance(sample, Passage) else b"" for sample in samples]
        ids, offsets = self._tokenizer.encode_flat([data.decode() for data in raw])
        for sample, data, start, end in zip(samples, raw, offsets, offsets[1:], strict=False):
            if not isinstance(sample, Passage):
                yield [sample]
            elif self._tokenizer.holds_control(sample.text):  # which stays text, and so takes more tokens
                yield self._cut(sample, data, np.array(self._tokenizer.backend.encode_text(data.decode(), True)))
            else:
                yield self._cut(sample, data, ids[start:end])

    def _cut(self, passage: Passage, data: bytes, ids: np.ndarray) -> list[Sample]:
        if len(ids) < self._options.min_tokens:
            return [SizedDrop("too short", f"{len(ids)} tokens", len(ids))]
        spans, group, made = self._spans(passage, ids), xxh3_64_hexdigest(data), list[Sample]()
        marks = [(start + max(1, int((end - start) * self._options.prompt_fraction)), end) for start, end in spans]
        places, text, at = self._in_characters([mark for pair in marks for mark in pair], ids, data), passage.text, 0
        spells_special = self._tokenizer.holds_control(text)
        for (start, end), middle, last in zip(spans, places[::2], places[1::2], strict=True):
            goes_on = end < len(ids)
            if spells_special:
                middle = self._outside_special_tokens(text, middle, at)
            head, rest, at = text[at:middle], text[middle : last if goes_on else None], last
            chat = self._chat(passage, head, rest)
            chat.cut, chat.is_piece = goes_on, len(spans) > 1
            chat.group, chat.tokens_left_out = (group, 0) if chat.is_piece else (None, len(ids) - end)
            made.append(chat if head.strip() else SizedDrop("too short", "", end - start))
        return made

    def _outside_special_tokens(self, text: str, cut: int, start: int) -> int:
        """Move a cut back out of a special token's spelling, whose halves a plain template would join again."""
        near = self._tokenizer.control_pattern.finditer(
            text, max(start, cut - _LONGEST_SPECIAL), cut + _LONGEST_SPECIAL
        )
        return next((found.start() for found in near if start < found.start() < cut < found.end()), cut)

    def _chat(self, passage: Passage, head: str, rest: str) -> Continuation:
        messages = [*map(dict, passage.chat.messages), *exchange(self._instruction, head, rest)]
        return Continuation(
            messages, passage.chat.tools, passage.chat.variables, teacher_only=passage.chat.teacher_only
        )

    def _spans(self, passage: Passage, ids: np.ndarray) -> list[tuple[int, int]]:
        """Return the range of tokens in each chat of a passage."""
        if limit := self._plan.piece_tokens:
            spare = limit - self._overhead(self._chat(passage, "x", "y"))
            if len(ids) > spare and spare >= 2 * _SLACK:
                return list(even_spans(self._tokenizer, ids, 0, spare - _SLACK))
        return [(0, min(len(ids), self._plan.format.max_tokens or len(ids)))]

    def _in_characters(self, marks: list[int], ids: np.ndarray, data: bytes) -> list[int]:
        """Convert numbers of tokens to the numbers of whole characters that those tokens spell."""
        ends = np.cumsum(self._sizes[ids])
        if not self._tokenizer.spec.pieces_are_exact:
            ends = ends * len(data) // ends[-1]
        elif ends[-1] > len(data):  # SentencePiece has put a space before the text
            ends -= 1
        starts = np.flatnonzero(np.frombuffer(data + b" ", "u1") & 0xC0 != 0x80)  # of each character, in bytes
        return (np.searchsorted(starts, ends[np.array(marks) - 1], side="right") - 1).tolist()


def even_spans(tokenizer: Tokenizer, ids: np.ndarray, start: int, room: int) -> Iterator[tuple[int, int]]:
    """Cut the ids from `start` on into the fewest ranges of at most `room`, of about equal length.

    So another `room` moves no cut, unless the ids then need another number of ranges.
    """
    while start < len(ids):
        rest = len(ids) - start
        end = start + math.ceil(rest / math.ceil(rest / room))
        earlier = range(end, max(end - _SOONEST, start + 2) - 1, -1)
        end = next((at for at in earlier if at == len(ids) or _starts_a_character(tokenizer.pieces[ids[at]])), end)
        yield start, end
        start = end


def split_document(tokenizer: Tokenizer, ids: np.ndarray, limit: int) -> Iterator[Encoded]:
    """Cut a document's ids into pieces of about equal length. Each gets the start token, if the document has one."""
    first = 1 if tokenizer.bos_id is not None and ids[0] == tokenizer.bos_id else 0
    for start, end in even_spans(tokenizer, ids, first, limit - first):
        yield with_bos(tokenizer, (ids[start:end], np.ones(end - start, np.uint8)))


def _starts_a_character(piece: bytes) -> bool:
    return not piece or not 0x80 <= piece[0] < 0xC0

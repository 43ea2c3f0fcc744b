"""Write a source's chats as a teacher reads them, and link each of the student's targets to the teacher's tokens.

The teacher's sequences are made by the `format` stage's own formatter, with the teacher's tokenizer and template. They
owe nothing to the student's template or tokenizer, so that changing either repeats none of the teacher's work.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from tokenkiln.chat.codec import LOST_TOOLS, MarkedChat
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.messages import Chat, as_teacher_sees, without_system_role
from tokenkiln.chat.reading import ANY_MODEL
from tokenkiln.chat.reasoning import without_reasoning
from tokenkiln.chat.turns import LOST_SYSTEM
from tokenkiln.core.context import RunContext
from tokenkiln.data.formats.base import Document
from tokenkiln.distill.alignment import MessageParts, TeacherSequence, Turn, link_turn
from tokenkiln.distill.student_chats import StudentChat, StudentExample, students_chats, turns_in
from tokenkiln.distill.view import Kind, has_row, links_to_itself, unlinked
from tokenkiln.distill.vocabularies import Spelling, VocabularyPair
from tokenkiln.preparation.config import FormatConfig, FormatPlan
from tokenkiln.preparation.formatter import Candidate, Formatter
from tokenkiln.preparation.records import Example, Examples

_AT_ONCE = 128  # chats in one call of the teacher's tokenizer. Each may hold a long `teacher_only` text


@dataclass
class Rendered:
    """What a teacher reads of some examples of one row, and each example's links, which count these sequences."""

    row: int
    sequences: list[TeacherSequence]
    links: list[np.ndarray]
    group: int | None = None  # sequences with the same group share a prefix, and stay in one shard
    is_the_same: bool = False  # the sequences are the student's examples


class ViewRenderer:
    """A writer of one source for one teacher. `template` is the teacher's, and `plan` is what made the examples."""

    def __init__(self, pair: VocabularyPair, plan: FormatPlan, template: TemplateConfig) -> None:
        self.pair, self.plan, self._template = pair, plan, template

    def _formatter(self, for_each_turn: bool) -> Formatter:
        options = replace(self.plan.formatting, train_on="assistant", split_turns=for_each_turn or "auto")
        if self._template.jinja != self.plan.template.jinja:
            options = replace(options, reasoning_as=None)
        plan = FormatPlan(self.plan.source, options, self._template, FormatConfig(max_tokens=None))
        return Formatter(plan, self.pair.teacher.tokenizer)

    @cached_property
    def _usual(self) -> Formatter:
        return self._formatter(self.plan.formatting.split_turns is True)

    @cached_property
    def _turn_by_turn(self) -> Formatter:
        return self._formatter(True)

    def render(self, examples: Examples, count: int, ctx: RunContext) -> Iterator[Rendered]:
        """Yield the teacher's sequences for a source's first examples."""
        return self._chats(examples, count, ctx) if self.plan.makes_chats else self._documents(examples, count)

    def _documents(self, examples: Examples, count: int) -> Iterator[Rendered]:
        student = self.pair.student
        for start in range(0, count, _AT_ONCE):
            stored = [examples[index] for index in range(start, min(start + _AT_ONCE, count))]
            turns = [_whole_text(student, example.tokens) for example in stored]
            texts = [turn.text.decode(errors="ignore").removeprefix(" " * student.adds_space) for turn in turns]
            written = self._usual.examples_of([Document(text) for text in texts])
            for example, ours, text, candidates in zip(stored, turns, texts, written, strict=True):
                links = unlinked(len(example.tokens), Kind.MARKUP if candidates else Kind.UNWRITABLE)
                sequences = [TeacherSequence(candidate.tokens, candidate.mask) for candidate in candidates]
                for sequence in sequences:
                    theirs = _whole_text(self.pair.teacher, sequence.tokens)
                    links[ours.positions] = link_turn(self.pair, ours, theirs, MessageParts(text), sequence)
                yield Rendered(example.row, sequences, [with_rows(links[example.mask == 1], sequences)])

    def _chats(self, examples: Examples, count: int, ctx: RunContext) -> Iterator[Rendered]:
        waiting = students_chats(self.pair.student, self.plan, ctx, examples, count)
        while batch := list(islice(waiting, _AT_ONCE)):
            chats = [self._teachers_chat(ours) for ours in batch]
            for ours, chat, written in zip(batch, chats, self._write(chats), strict=True):
                yield self._rendered(ours, chat, written)

    def _write(self, chats: list[Chat], turn_by_turn: bool = False) -> list[list[Candidate]]:
        """Return the teacher's examples of each chat."""
        if self.pair.ends and not self.pair.teacher.turn_ends:
            return [[each for i in chat.trained for each in self._with_own_end(chat, i)] for chat in chats]
        return (self._turn_by_turn if turn_by_turn else self._usual).examples_of(chats)

    def _with_own_end(self, chat: Chat, turn: int) -> list[Candidate]:
        """Write one turn for a teacher that has no token for the template's terminator, and so ends it with its own."""
        alone = replace(chat, messages=chat.messages[: turn + 1], trained=[turn], cut=True)
        written = self._turn_by_turn.examples_of([alone])[0]
        for candidate in () if chat.cut and turn == chat.trained[-1] else written:
            candidate.tokens = np.append(candidate.tokens, np.uint32(self.pair.teacher.tokenizer.eos_id))
            candidate.mask = np.append(candidate.mask, np.uint8(1))
        return written

    def _teachers_chat(self, ours: StudentChat) -> Chat:
        """Return the chat up to its last stored turn, with `teacher_only`, less reasoning that the student lacks."""
        chat, stored = ours.chat, ours.turns
        if not stored:
            return replace(chat, messages=[], trained=[])
        is_whole = max(stored) == chat.trained[-1]
        messages = list(chat.messages if is_whole else chat.messages[: max(stored) + 1])
        for i, turn in stored.items():
            if (parts := MessageParts.of(messages[i])).reasoning and not turn.holds(parts.reasoning):
                messages[i] = without_reasoning(messages[i], ANY_MODEL)
        return as_teacher_sees(replace(chat, messages=messages, trained=list(stored), cut=chat.cut and is_whole))

    def _rendered(self, ours: StudentChat, chat: Chat, written: list[Candidate]) -> Rendered:
        stored, row = [side.example for side in ours.sides], ours.sides[0].example.row
        if self.pair.shares_ids and self._starts_alike(stored, written):
            sequences = [TeacherSequence(example.tokens, example.mask) for example in stored]
            links = [links_to_itself(example.mask, number) for number, example in enumerate(stored)]
            return Rendered(row, sequences, links, ours.group, is_the_same=True)
        if chat.trained and (not written or any(LOST_SYSTEM in each.marked.notes for each in written)):
            chat = without_system_role(chat)
            written = self._write([chat])[0]
        rendered = self._linked(ours, chat, written)
        # A turn's ids must not reach a later turn's prompt, which has the teacher's own rendering of that turn.
        if len(chat.trained) > 1 and (not written or any(each.is_edited for each in rendered.sequences)):
            return self._linked(ours, chat, self._write([chat], turn_by_turn=True)[0])
        return rendered

    def _starts_alike(self, stored: list[Example], written: list[Candidate]) -> bool:
        """Say whether each of the student's examples is the teacher's sequence, or the start of that."""
        return len(stored) == len(written) and all(
            np.array_equal(example.tokens, candidate.tokens[: len(example.tokens)])
            and np.array_equal(example.tokens, self.pair.to_teacher[example.tokens])
            for example, candidate in zip(stored, written, strict=True)
        )

    def _linked(self, ours: StudentChat, chat: Chat, written: list[Candidate]) -> Rendered:
        """Link the student's turns to the teacher's, one sequence after another."""
        own_index = dict(zip(chat.trained, ours.turns, strict=True))  # a system prompt may have come or gone
        by_turn: dict[int, np.ndarray] = {}
        sequences: list[TeacherSequence] = []
        for candidate in written:
            assert isinstance(candidate.marked, MarkedChat)
            if LOST_TOOLS in candidate.marked.notes and LOST_TOOLS not in ours.sides[0].notes:
                continue
            sequence = TeacherSequence(candidate.tokens, candidate.mask)
            turns = turns_in(self.pair.teacher, candidate.marked, candidate.tokens, candidate.mask)
            for number, theirs in turns.items():
                i, parts = own_index[number], MessageParts.of(chat.messages[number])
                by_turn[i] = link_turn(self.pair, ours.turns[i], theirs, parts, sequence)
                by_turn[i]["sequence"] = len(sequences)
            sequences.append(sequence)
        links = [_links_of(side, by_turn) for side in ours.sides]
        for side, own in zip(ours.sides, links, strict=True):
            if side.n_tokens > len(side.example.tokens) and has_row(own).any():
                self._truncate(sequences, int(own["sequence"][has_row(own)][-1]), np.concatenate(links), side.example)
        links = [with_rows(own, sequences) for own in links]
        return Rendered(ours.sides[0].example.row, sequences, links, ours.group)

    def _truncate(self, sequences: list[TeacherSequence], number: int, links: np.ndarray, truncated: Example) -> None:
        """End a sequence soon after the last token that any target needs, so that it is as short as the example."""
        last_token = self.pair.student.tokenizer.pieces[truncated.tokens[-1]]
        spare = 1 if self.pair.shares_ids else len(last_token)  # the teacher may spell that token byte by byte
        sequence, end = (
            sequences[number],
            int(links["row"][has_row(links) & (links["sequence"] == number)].max()) + spare,
        )
        sequence.tokens, sequence.mask = sequence.tokens[:end], sequence.mask[:end]


def _whole_text(spelling: Spelling, tokens: np.ndarray) -> Turn:
    return Turn(spelling, tokens, np.arange(int(tokens[0] == spelling.tokenizer.bos_id), len(tokens)))


def _links_of(side: StudentExample, by_turn: dict[int, np.ndarray]) -> np.ndarray:
    """Return the links of an example's targets, from those of its turns' tokens."""
    links = unlinked(side.n_tokens, Kind.MARKUP if side.turns else Kind.UNWRITABLE)
    for i, turn in side.turns.items():
        links[turn.positions] = by_turn[i] if i in by_turn else unlinked(len(turn.positions), Kind.UNWRITABLE)
    return links[: len(side.example.mask)][side.example.mask == 1]


def with_rows(links: np.ndarray, sequences: list[TeacherSequence]) -> np.ndarray:
    """Replace the positions in links with the numbers of the distributions at those positions."""
    for number in np.unique(links["sequence"][has_row(links)]).tolist():
        own, mask = np.flatnonzero(has_row(links) & (links["sequence"] == number)), sequences[number].mask
        positions = links["row"][own]
        links["row"][own] = np.cumsum(mask)[positions] - mask[positions]
        links[own[mask[positions] == 0]] = unlinked(1, Kind.FIRST_TOKEN)
    return links

"""Write a source's chats as a teacher reads them, and link each of the student's targets to the teacher's tokens.

Examples are stored as tokens, so their rows are formatted again to get their chats. The teacher's sequences are made
from those by the same formatter, with its own tokenizer and template. They owe nothing to the student's template or
tokenizer, so that changing either repeats none of the teacher's work.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, islice

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.codec import LOST_TOOLS, MarkedChat
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.masking import encode_all
from tokenkiln.chat.messages import Chat, as_teacher_sees, without_system_role
from tokenkiln.chat.reading import ANY_MODEL
from tokenkiln.chat.reasoning import without_reasoning
from tokenkiln.chat.turns import LOST_SYSTEM
from tokenkiln.core.errors import KilnError
from tokenkiln.data.formats.base import Document
from tokenkiln.distill.alignment import MessageParts, TeacherSequence, Turn, link_turn
from tokenkiln.distill.view import Kind, has_row, links_to_itself, unlinked
from tokenkiln.distill.vocabularies import Spelling, VocabularyPair
from tokenkiln.prepare.config import FormatConfig, FormatPlan
from tokenkiln.prepare.formatter import Candidate, FormatInput, Formatter
from tokenkiln.prepare.records import Example, Examples
from tokenkiln.prepare.workers import CHUNK_BYTES

_AT_ONCE = 128  # chats in one call of the teacher's tokenizer. Each may hold a long `teacher_only` text


@dataclass
class Rendered:
    """What a teacher reads of some examples of one row, and each example's links, which count these sequences."""

    row: int
    sequences: list[TeacherSequence]
    links: list[np.ndarray]
    group: int | None = None  # sequences with the same group share a prefix, and stay in one shard
    is_the_same: bool = False  # the sequences are the student's examples


@dataclass
class _StudentSide:
    """One of the student's examples, with its turns by their messages' indices. Those of a truncated one are whole."""

    example: Example
    turns: dict[int, Turn]
    n_tokens: int  # before any truncating
    notes: Sequence[str]


@dataclass
class _StudentChat:
    """A chat, and the stored examples that were made from it."""

    chat: Chat
    group: int | None
    sides: list[_StudentSide]

    @cached_property
    def turns(self) -> dict[int, Turn]:
        """Return the turns of which any target is stored, in order."""
        stored = {
            i: turn
            for side in self.sides
            for i, turn in side.turns.items()
            if turn.positions[0] < len(side.example.tokens)
        }
        return dict(sorted(stored.items()))


class ViewRenderer:
    """A writer of one source for one teacher. `template` is the teacher's, and `plan` is what made the examples."""

    def __init__(self, pair: VocabularyPair, plan: FormatPlan, template: TemplateConfig) -> None:
        self._pair, self._plan, self._template = pair, plan, template

    def _formatter(self, for_each_turn: bool) -> Formatter:
        options = replace(self._plan.formatting, train_on="assistant", split_turns=for_each_turn or "auto")
        if self._template.jinja != self._plan.template.jinja:
            options = replace(options, reasoning_as=None)
        plan = FormatPlan(self._plan.source, options, self._template, FormatConfig(max_tokens=None))
        return Formatter(plan, self._pair.teacher.tokenizer)

    @cached_property
    def _usual(self) -> Formatter:
        return self._formatter(self._plan.formatting.split_turns is True)

    @cached_property
    def _turn_by_turn(self) -> Formatter:
        return self._formatter(True)

    def documents(self, examples: Examples, count: int) -> Iterator[Rendered]:
        """Yield the teacher's sequence for each of a source's first documents."""
        student = self._pair.student
        adds_space = student.tokenizer.decode(student.tokenizer.backend.encode_text("a", True)) == " a"
        for start in range(0, count, _AT_ONCE):
            stored = [examples[index] for index in range(start, min(start + _AT_ONCE, count))]
            turns = [_whole_text(student, example.tokens) for example in stored]
            texts = [turn.text.decode(errors="ignore").removeprefix(" " * adds_space) for turn in turns]
            written = self._usual.examples_of([Document(text) for text in texts])
            for example, ours, text, candidates in zip(stored, turns, texts, written, strict=True):
                links = unlinked(len(example.tokens), Kind.MARKUP if candidates else Kind.UNWRITABLE)
                sequences = [TeacherSequence(candidate.tokens, candidate.mask) for candidate in candidates]
                for sequence in sequences:
                    theirs = _whole_text(self._pair.teacher, sequence.tokens)
                    links[ours.positions] = link_turn(self._pair, ours, theirs, MessageParts(text), sequence)
                yield Rendered(example.row, sequences, [_with_rows(links[example.mask == 1], sequences)])

    def chats(self, examples: Examples, count: int, given: FormatInput) -> Iterator[Rendered]:
        """Yield the teacher's sequences for the chats behind a source's first examples."""
        waiting = self._students_chats(examples, count, given)
        while batch := list(islice(waiting, _AT_ONCE)):
            chats = [self._teachers_chat(ours) for ours in batch]
            for ours, chat, written in zip(batch, chats, self._usual.examples_of(chats), strict=True):
                yield self._rendered(ours, chat, written)

    def _students_chats(self, examples: Examples, count: int, given: FormatInput) -> Iterator[_StudentChat]:
        formatter, row, done = Formatter(self._plan, self._pair.student.tokenizer, given), 1, 0
        with given.file.open("rb") as file:
            while done < count and (lines := file.readlines(CHUNK_BYTES)[: examples.rows[count - 1] - row + 1]):
                made = {_key(candidate): candidate for candidate in reversed(formatter.candidates(lines, row))}
                row += len(lines)
                end = min(int(np.searchsorted(examples.rows, row)), count)
                found = {index: made[key] for index in range(done, end) if (key := _key(examples[index])) in made}
                if len(found) < end - done:
                    break
                for _, same in groupby(found.items(), lambda pair: id(pair[1].sample)):
                    yield self._students_chat(examples, dict(same))
                done = end
        if done < count:
            raise KilnError(f"{examples.path} was made from other rows or settings than today's. Run `dvc repro`.")

    def _students_chat(self, examples: Examples, candidates: dict[int, Candidate]) -> _StudentChat:
        """Gather the examples of one chat, given each one's index and what formatting has made of it again."""
        first = min(candidates)
        chat = candidates[first].sample
        assert isinstance(chat, Chat)
        sides = [self._side(examples[index], candidate) for index, candidate in candidates.items()]
        return _StudentChat(chat, _group_of(chat, examples, first), sides)

    def _side(self, example: Example, candidate: Candidate) -> _StudentSide:
        marked, tokens, mask = candidate.marked, candidate.tokens, candidate.mask
        assert isinstance(marked, MarkedChat)
        if candidate.tokens_left_out or self._plan.formatting.train_on == "all":
            answers = replace(marked)
            answers.train(marked.trained)
            answers.edges = [min(edge, len(marked.text)) for edge in answers.edges]  # it may lack its terminator
            encoded = encode_all(self._pair.student.tokenizer, [answers])[0]
            if not (isinstance(encoded, tuple) and np.array_equal(encoded[0][: len(tokens)], tokens)):
                return _StudentSide(example, {}, len(tokens), marked.notes)
            tokens, mask = encoded
        return _StudentSide(example, _turns(self._pair.student, marked, tokens, mask), len(tokens), marked.notes)

    def _teachers_chat(self, ours: _StudentChat) -> Chat:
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

    def _rendered(self, ours: _StudentChat, chat: Chat, written: list[Candidate]) -> Rendered:
        stored, row = [side.example for side in ours.sides], ours.sides[0].example.row
        if self._pair.shares_ids and self._starts_alike(stored, written):
            sequences = [TeacherSequence(example.tokens, example.mask) for example in stored]
            links = [links_to_itself(example.mask, number) for number, example in enumerate(stored)]
            return Rendered(row, sequences, links, ours.group, is_the_same=True)
        if chat.trained and (not written or any(LOST_SYSTEM in each.marked.notes for each in written)):
            chat = without_system_role(chat)
            written = self._usual.examples_of([chat])[0]
        rendered = self._linked(ours, chat, written)
        # A turn's ids must not reach a later turn's prompt, which has the teacher's own rendering of that turn.
        if len(chat.trained) > 1 and (not written or any(each.is_edited for each in rendered.sequences)):
            return self._linked(ours, chat, self._turn_by_turn.examples_of([chat])[0])
        return rendered

    def _starts_alike(self, stored: list[Example], written: list[Candidate]) -> bool:
        """Say whether each of the student's examples is the teacher's sequence, or the start of that."""
        return len(stored) == len(written) and all(
            np.array_equal(example.tokens, candidate.tokens[: len(example.tokens)])
            and np.array_equal(example.tokens, self._pair.to_teacher[example.tokens])
            for example, candidate in zip(stored, written, strict=True)
        )

    def _linked(self, ours: _StudentChat, chat: Chat, written: list[Candidate]) -> Rendered:
        """Link the student's turns to the teacher's, one sequence after another."""
        own_index = dict(zip(chat.trained, ours.turns, strict=True))  # a system prompt may have come or gone
        by_turn: dict[int, np.ndarray] = {}
        sequences: list[TeacherSequence] = []
        for candidate in written:
            assert isinstance(candidate.marked, MarkedChat)
            if LOST_TOOLS in candidate.marked.notes and LOST_TOOLS not in ours.sides[0].notes:
                continue
            sequence = TeacherSequence(candidate.tokens, candidate.mask)
            turns = _turns(self._pair.teacher, candidate.marked, candidate.tokens, candidate.mask)
            for number, theirs in turns.items():
                i, parts = own_index[number], MessageParts.of(chat.messages[number])
                by_turn[i] = link_turn(self._pair, ours.turns[i], theirs, parts, sequence)
                by_turn[i]["sequence"] = len(sequences)
            sequences.append(sequence)
        links = [_links_of(side, by_turn) for side in ours.sides]
        for side, own in zip(ours.sides, links, strict=True):
            if side.n_tokens > len(side.example.tokens) and has_row(own).any():
                self._truncate(sequences, int(own["sequence"][has_row(own)][-1]), np.concatenate(links), side.example)
        links = [_with_rows(own, sequences) for own in links]
        return Rendered(ours.sides[0].example.row, sequences, links, ours.group)

    def _truncate(self, sequences: list[TeacherSequence], number: int, links: np.ndarray, truncated: Example) -> None:
        """End a sequence soon after the last token that any target needs, so that it is as short as the example."""
        last_token = self._pair.student.tokenizer.pieces[truncated.tokens[-1]]
        spare = 1 if self._pair.shares_ids else len(last_token)  # the teacher may spell that token byte by byte
        sequence, end = (
            sequences[number],
            int(links["row"][has_row(links) & (links["sequence"] == number)].max()) + spare,
        )
        sequence.tokens, sequence.mask = sequence.tokens[:end], sequence.mask[:end]


def _key(example: Example | Candidate) -> tuple[int, bytes, bytes]:
    return example.row, example.tokens.astype("<u4").tobytes(), example.mask.tobytes()


def _group_of(chat: Chat, examples: Examples, index: int) -> int | None:
    """Return the group of a chat's sequences, or None if it has only the hash of the student's tokens."""
    if chat.teacher_only.context:
        return xxh3_64_intdigest(chat.teacher_only.context.encode(errors="replace"))
    return None if examples.groups[index] == examples.hashes[index] else int(examples.groups[index])


def _whole_text(spelling: Spelling, tokens: np.ndarray) -> Turn:
    return Turn(spelling, tokens, np.arange(int(tokens[0] == spelling.tokenizer.bos_id), len(tokens)))


def _turns(spelling: Spelling, marked: MarkedChat, tokens: np.ndarray, mask: np.ndarray) -> dict[int, Turn]:
    """Return an example's trained turns by their messages' indices. Turns that touch cannot be told apart."""
    targets = np.flatnonzero(mask)
    runs = np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1)
    owners = [i for i in marked.trained for _ in marked.spans[i]]
    if len(runs) != len(owners):
        return {}
    pairs = groupby(zip(owners, runs, strict=True), lambda pair: pair[0])
    return {i: Turn(spelling, tokens, np.concatenate([run for _, run in own])) for i, own in pairs}


def _links_of(side: _StudentSide, by_turn: dict[int, np.ndarray]) -> np.ndarray:
    """Return the links of an example's targets, from those of its turns' tokens."""
    links = unlinked(side.n_tokens, Kind.MARKUP if side.turns else Kind.UNWRITABLE)
    for i, turn in side.turns.items():
        links[turn.positions] = by_turn[i] if i in by_turn else unlinked(len(turn.positions), Kind.UNWRITABLE)
    return links[: len(side.example.mask)][side.example.mask == 1]


def _with_rows(links: np.ndarray, sequences: list[TeacherSequence]) -> np.ndarray:
    """Replace the positions in links with the numbers of the distributions at those positions."""
    for number in np.unique(links["sequence"][has_row(links)]).tolist():
        own, mask = np.flatnonzero(has_row(links) & (links["sequence"] == number)), sequences[number].mask
        positions = links["row"][own]
        links["row"][own] = np.cumsum(mask)[positions] - mask[positions]
        links[own[mask[positions] == 0]] = unlinked(1, Kind.FIRST_TOKEN)
    return links

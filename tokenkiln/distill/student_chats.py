"""Find the chats behind a source's stored examples, by formatting its rows again, and each turn's tokens in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.codec import MarkedChat
from tokenkiln.chat.masking import encode_all
from tokenkiln.chat.messages import Chat
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.distill.alignment import Turn
from tokenkiln.distill.vocabularies import Spelling
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import format_input
from tokenkiln.preparation.formatter import Candidate, Formatter
from tokenkiln.preparation.records import Example, Examples
from tokenkiln.preparation.workers import CHUNK_BYTES


@dataclass
class StudentExample:
    """One of the student's examples, with its turns by their messages' indices. Those of a truncated one are whole."""

    example: Example
    turns: dict[int, Turn]
    n_tokens: int  # before any truncating
    notes: Sequence[str]


@dataclass
class StudentChat:
    """A chat, and the stored examples that were made from it."""

    chat: Chat
    group: int | None
    sides: list[StudentExample]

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


def students_chats(
    student: Spelling, plan: FormatPlan, ctx: RunContext, examples: Examples, count: int
) -> Iterator[StudentChat]:
    """Yield the chats of a source's first examples. `plan` is what made those."""
    row, done = 1, 0
    with format_input(plan, ctx) as given, given.file.open("rb") as file:
        formatter = Formatter(plan, student.tokenizer, given)
        while done < count and (lines := file.readlines(CHUNK_BYTES)[: examples.rows[count - 1] - row + 1]):
            made = {_key(candidate): candidate for candidate in reversed(formatter.candidates(lines, row))}
            row += len(lines)
            end = min(int(np.searchsorted(examples.rows, row)), count)
            found = {index: made[key] for index in range(done, end) if (key := _key(examples[index])) in made}
            if len(found) < end - done:
                break
            for _, same in groupby(found.items(), lambda pair: id(pair[1].sample)):
                yield _chat_of(student, plan, examples, dict(same))
            done = end
    if done < count:
        raise KilnError(f"{examples.path} was made from other rows or settings than today's. Run `dvc repro`.")


def _chat_of(student: Spelling, plan: FormatPlan, examples: Examples, candidates: dict[int, Candidate]) -> StudentChat:
    """Gather the examples of one chat, given each one's index and what formatting has made of it again."""
    first, trains_all = min(candidates), plan.formatting.train_on == "all"
    chat = candidates[first].sample
    assert isinstance(chat, Chat)
    sides = [_with_turns(student, examples[index], candidate, trains_all) for index, candidate in candidates.items()]
    return StudentChat(chat, _group_of(chat, examples, first), sides)


def _with_turns(student: Spelling, example: Example, candidate: Candidate, trains_all: bool) -> StudentExample:
    marked, tokens, mask = candidate.marked, candidate.tokens, candidate.mask
    assert isinstance(marked, MarkedChat)
    if candidate.tokens_left_out or trains_all:
        answers = replace(marked)
        answers.train(marked.trained)
        answers.edges = [min(edge, len(marked.text)) for edge in answers.edges]  # it may lack its terminator
        encoded = encode_all(student.tokenizer, [answers])[0]
        if not (isinstance(encoded, tuple) and np.array_equal(encoded[0][: len(tokens)], tokens)):
            return StudentExample(example, {}, len(tokens), marked.notes)
        tokens, mask = encoded
    return StudentExample(example, turns_in(student, marked, tokens, mask), len(tokens), marked.notes)


def _key(example: Example | Candidate) -> tuple[int, bytes, bytes]:
    return example.row, example.tokens.astype("<u4").tobytes(), example.mask.tobytes()


def _group_of(chat: Chat, examples: Examples, index: int) -> int | None:
    """Return the group of a chat's sequences, or None if it has only the hash of the student's tokens."""
    if chat.teacher_only.context:
        return xxh3_64_intdigest(chat.teacher_only.context.encode(errors="replace"))
    return None if examples.groups[index] == examples.hashes[index] else int(examples.groups[index])


def turns_in(spelling: Spelling, marked: MarkedChat, tokens: np.ndarray, mask: np.ndarray) -> dict[int, Turn]:
    """Return an example's trained turns by their messages' indices. Turns that touch cannot be told apart."""
    targets = np.flatnonzero(mask)
    runs = np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1)
    owners = [i for i in marked.trained for _ in marked.spans[i]]
    if len(runs) != len(owners):
        return {}
    pairs = groupby(zip(owners, runs, strict=True), lambda pair: pair[0])
    return {i: Turn(spelling, tokens, np.concatenate([run for _, run in own])) for i, own in pairs}

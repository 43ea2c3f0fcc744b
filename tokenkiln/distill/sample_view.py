"""Write a student's own samples as a teacher reads them: the teacher's prompt, and then the sample's very tokens.

A sample may be cut off, empty or no valid text, so it is never read back into a message. With another tokenizer, the
teacher gets its very bytes.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.masking import encode_all
from tokenkiln.chat.messages import Chat, as_teacher_sees, without_system_role
from tokenkiln.chat.turns import LOST_SYSTEM
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import DroppedRow
from tokenkiln.distill.alignment import Span, Stretch, TeacherSequence, Turn, link_stretches
from tokenkiln.distill.rendering import Rendered, ViewRenderer, with_rows
from tokenkiln.distill.student_chats import StudentChat, students_chats
from tokenkiln.distill.view import Kind, unlinked
from tokenkiln.distill.vocabularies import Spelling, VocabularyPair
from tokenkiln.preparation.records import Example, Examples

_STRAY_BYTE = re.compile("([\udc80-\udcff])")  # what "surrogateescape" makes of a byte that is no part of a character


def last_turn_start(mask: np.ndarray) -> int:
    """Return where an example's last run of targets starts."""
    return int(np.flatnonzero(np.diff(mask.astype(np.int8)) == 1)[-1]) + 1


def render_samples(
    examples: Examples, samples: Examples, origins: Sequence[int], renderer: ViewRenderer, ctx: RunContext
) -> Iterator[Rendered]:
    """Yield the teacher's sequence for each sample. `origins` has the example that each prompt is from, rising."""
    pair = renderer.pair
    chats = students_chats(pair.student, renderer.plan, ctx, examples, origins[-1] + 1)
    sides = enumerate((chat, side) for chat in chats for side in chat.sides)
    for origin, numbers in groupby(range(len(samples)), origins.__getitem__):
        chat, side = next(found for index, found in sides if index == origin)
        start = last_turn_start(side.example.mask)
        turn = next((i for i, turn in side.turns.items() if turn.positions[0] == start), None)
        prompts: dict[bool, np.ndarray | None] = {}
        for sample in map(samples.__getitem__, numbers):
            reasons = _starts_with_thought(pair.student, sample, start)
            if reasons not in prompts:
                prompts[reasons] = None if turn is None else _prompt(pair.teacher, chat, turn, reasons)
            yield _rendered(pair, sample, prompts[reasons], chat.group)


def _starts_with_thought(student: Spelling, sample: Example, start: int) -> bool:
    assert student.codec
    reader, decode = student.codec.reader, student.tokenizer.decode
    thought = reader.thought(decode(sample.tokens[start:]), reader.opened_by(decode(sample.tokens[:start])))
    return bool(thought.end)


def _prompt(teacher: Spelling, ours: StudentChat, turn: int, reasons: bool) -> np.ndarray | None:
    """Return the teacher's prompt for one turn of a chat, or None if its template cannot write all of that."""
    assert teacher.codec
    chat = as_teacher_sees(
        Chat(ours.chat.messages[:turn], ours.chat.tools, ours.chat.variables, teacher_only=ours.chat.teacher_only)
    )
    for each in (chat, without_system_role(chat)):
        try:
            marked = teacher.codec.prompt(each.messages, each.tools, each.variables)
        except DroppedRow:
            continue
        if LOST_SYSTEM in marked.notes and each is chat:
            continue
        marked.text += "" if reasons else teacher.codec.reader.before_answer(marked.text)
        encoded = encode_all(teacher.tokenizer, [marked])[0]
        is_whole = set(marked.notes) <= set(ours.sides[0].notes)
        return encoded[0] if is_whole and isinstance(encoded, tuple) else None
    return None


def _rendered(pair: VocabularyPair, sample: Example, prompt: np.ndarray | None, group: int | None) -> Rendered:
    ours = Turn(pair.student, sample.tokens, np.flatnonzero(sample.mask))
    if prompt is None:
        return Rendered(sample.row, [], [unlinked(len(ours.tokens), Kind.UNWRITABLE)])
    # SentencePiece's space before the text is not the text's own.
    lead = int(
        ours.text.startswith(b" ")
        and not pair.shares_ids
        and pair.student.adds_space_after(sample.tokens[ours.positions[0] - 1])
    )
    answer = _encode(pair.teacher, ours.text[lead:], pair.teacher.adds_space_after(prompt[-1]))
    if pair.shares_ids and ours.text:
        answer = answer or [pair.teacher.tokenizer.pad_id]  # any tokens will do, since the student's replace them
    ending = [(pair.teacher.turn_ends or [pair.teacher.tokenizer.eos_id])[0]] if ours.terminator else []
    tokens = np.concatenate([prompt, answer, ending]).astype("<u4")
    if len(tokens) == len(prompt):
        return Rendered(sample.row, [], [unlinked(len(ours.tokens), Kind.OTHER_TEXT)])
    sequence = TeacherSequence(tokens, (np.arange(len(tokens)) >= len(prompt)).astype(np.uint8))
    theirs = Turn(pair.teacher, tokens, np.arange(len(prompt), len(tokens)), len(answer))
    links, stretches = unlinked(len(ours.tokens), Kind.MARKUP), []
    if pair.shares_ids and ours.text:
        stretches = [Stretch(Span(0, len(ours.text)), Span(0, len(theirs.text)))]
    elif ours.text[lead:] and theirs.text.endswith(ours.text[lead:]):
        stretches = [
            Stretch(Span(lead, len(ours.text)), Span(len(theirs.text) - len(ours.text) + lead, len(theirs.text)))
        ]
    elif ours.text[lead:]:
        links["kind"] = Kind.OTHER_TEXT
    link_stretches(pair, ours, theirs, stretches, bool(stretches) or not ours.text[lead:], sequence, links)
    return Rendered(
        sample.row, [sequence], [with_rows(links, [sequence])], group or xxh3_64_intdigest(prompt.tobytes())
    )


def _encode(teacher: Spelling, text: bytes, is_opening: bool) -> list[int]:
    """Encode any bytes. Special tokens that they spell stay text, and a stray byte gets its own token if it has one."""
    tokens: list[int] = []
    for number, part in enumerate(_STRAY_BYTE.split(text.decode(errors="surrogateescape"))):
        if number % 2:
            tokens += teacher.single_bytes.get(part.encode(errors="surrogateescape"), [])
        elif part:
            tokens += teacher.tokenizer.backend.encode_text(part, is_opening and not number)
    return tokens

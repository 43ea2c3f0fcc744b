"""Compare a teacher's tokenizer and template with the student's: which ids mean the same, and which end a turn."""

import re
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.reading import ANY_MODEL
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.files import digest

NO_TOKEN = -1


class Spelling:
    """How one model writes its turns. Without a `codec` it writes documents, which its end token closes."""

    def __init__(self, tokenizer: Tokenizer, codec: ChatCodec | None) -> None:
        self.tokenizer, self.codec = tokenizer, codec
        self.markup_ids = {text: token for token, text in tokenizer.markup.items()}
        plain, after_calls, closers = {tokenizer.named_tokens["eos_token"]}, set[str](), set[str]()
        if codec:
            profiles = codec.profile(), codec.profile(with_tools=True)
            after_calls = {text for profile in profiles for text in profile.call_terminators}
            plain = set(codec.stop_strings()) - after_calls
            closers = {text for profile in profiles for text in profile.terminators}
        # Terminators that are single tokens. Others are spelt in pieces.
        self.turn_ends, self.call_ends = self._tokens_for(plain), self._tokens_for(after_calls)
        closers |= {*plain, *after_calls, tokenizer.named_tokens["eos_token"]}
        self.closers = sorted((text.encode() for text in closers), key=len, reverse=True)

    def _tokens_for(self, terminators: set[str]) -> list[int]:
        return sorted(self.markup_ids[text.strip()] for text in terminators if text.strip() in self.markup_ids)

    @cached_property
    def thought_closing(self) -> bytes:
        """Return the mark that ends the model's reasoning, or nothing."""
        return (self.codec.reader if self.codec else ANY_MODEL).thought_closing.encode()

    @cached_property
    def marks(self) -> re.Pattern[bytes]:
        """Return a pattern for all that the template may write inside a turn, apart from calls."""
        texts = set(self.tokenizer.controls)
        if self.codec:
            notation = self.codec.reader.notation
            thought = [notation.thought.opening, notation.thought.closing] if notation.thought else []
            texts |= {text.strip() for text in (*notation.wrappers, *thought)} - {""}
        return re.compile(b"|".join(re.escape(text.encode()) for text in sorted(texts, key=len, reverse=True)))

    @cached_property
    def adds_space(self) -> bool:
        """Say whether the tokenizer puts a space before a text, as SentencePiece does."""
        return self.tokenizer.decode(self.tokenizer.backend.encode_text("a", True)) == " a"

    def adds_space_after(self, token: int) -> bool:
        """Say whether the tokenizer puts a space between this token and a text."""
        return self.adds_space and self.tokenizer.spec.prefix_after_control and token in self.tokenizer.control_ids

    @cached_property
    def single_bytes(self) -> dict[bytes, list[int]]:
        """Return a token for each byte that has one."""
        return {piece: [token] for token, piece in enumerate(self.tokenizer.pieces) if len(piece) == 1}

    @cached_property
    def is_control(self) -> np.ndarray:
        """Say for each id whether it is a special token."""
        return np.isin(np.arange(self.tokenizer.vocab_size), list(self.tokenizer.control_ids))


class VocabularyPair:
    """A student's and a teacher's spelling. `model_ends` are the ids on which the teacher's own config stops.

    Without `merges_ends`, each of the teacher's end tokens stays itself.
    """

    def __init__(
        self, student: Spelling, teacher: Spelling, model_ends: Iterable[int] = (), merges_ends: bool = True
    ) -> None:
        self.student, self.teacher = student, teacher
        self.shares_ids = _ordinary_pieces(student.tokenizer) == _ordinary_pieces(teacher.tokenizer)
        # A teacher's end token → the student's terminator.
        self.ends: dict[int, int] = {}
        if merges_ends and student.turn_ends:
            own = teacher.tokenizer
            declared = [token for token in (*model_ends, own.eos_id) if token in own.markup]
            self.ends = dict.fromkeys([*declared, *teacher.turn_ends], student.turn_ends[0])
            alike = [teacher.markup_ids.get(student.tokenizer.markup[token]) for token in student.call_ends]
            for token in (*teacher.call_ends, *(token for token in alike if token in self.ends)):
                self.ends[token] = (student.call_ends or student.turn_ends)[0]

    @property
    def key(self) -> str:
        """Return a hash of all that decides how the teacher's distributions become the student's."""
        return digest(
            [self.student.tokenizer.fingerprint, self.teacher.tokenizer.fingerprint, sorted(self.ends.items())]
        )

    @cached_property
    def to_student(self) -> np.ndarray:
        """Return the student's id for each of the teacher's, or `NO_TOKEN`. It is only for a pair that `shares_ids`."""
        table = _same_tokens(self.teacher, self.student)
        table[list(self.ends)] = list(self.ends.values())
        return table

    @cached_property
    def to_teacher(self) -> np.ndarray:
        """Return the teacher's id for each of the student's, in the same way."""
        return _same_tokens(self.student, self.teacher)

    def changes_no_id(self, vocab_size: int) -> bool:
        """Say whether a distribution over the first `vocab_size` ids is the same to both models."""
        return self.shares_ids and all(end == merged for end, merged in self.ends.items() if end < vocab_size)


def _ordinary_pieces(tokenizer: Tokenizer) -> dict[int, bytes]:
    return {token: piece for token, piece in enumerate(tokenizer.pieces) if piece and token not in tokenizer.markup}


def _same_tokens(source: Spelling, target: Spelling) -> np.ndarray:
    """Map ids between vocabularies that differ only in their markup, which goes by its text."""
    table = np.arange(max(source.tokenizer.vocab_size, target.tokenizer.vocab_size))
    table[table >= target.tokenizer.vocab_size] = NO_TOKEN
    for token, text in source.tokenizer.markup.items():
        table[token] = target.markup_ids.get(text, NO_TOKEN)
    return table

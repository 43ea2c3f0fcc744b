"""The folder view/ of data/logits/T/S: what teacher T reads of source S, and which of its tokens each target lies in.

A teacher that has its own template, tokenizer or `teacher_only` text reads other sequences than the student's examples:

    student   <user> Capital? <bot> ⟦Par  is  <end>⟧
    teacher   [Q] France's capital is Paris. Capital? [A] ⟦Paris  </s>⟧
    links     Par → row 0      is → row 0, after 3 bytes      <end> → row 1, which ends the turn

A "row" here is one of the teacher's distributions in a sequence, counted from 0.
"""

import shutil
from collections.abc import Iterable
from enum import IntEnum
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenkiln.chat.tokenizer import PIECE_FILES, Tokenizer, read_pieces, token_texts
from tokenkiln.preparation.records import Examples

LINKS = "links.bin"
# One for each of the student's targets. `cut` is the number of bytes of the teacher's token that lie before the target.
# It is negative if the target starts with that much whitespace which the teacher's text lacks.
LINK = np.dtype([("sequence", "<u4"), ("row", "<u4"), ("cut", "<i2"), ("kind", "u1")])


class Kind(IntEnum):
    """What a link says of its target. From `MARKUP` on, it is the reason why the target has no distribution."""

    TEXT = 0
    END = 1
    MARKUP = 2
    REASONING = 3
    CALL = 4
    OTHER_TEXT = 5
    UNWRITABLE = 6
    FIRST_TOKEN = 7
    WHITESPACE = 8
    LARGE_TAIL = 9
    NO_MASS = 10


REASONS = {
    Kind.MARKUP: "markup, or other text that is not in the teacher's turn",
    Kind.REASONING: "reasoning that the teacher's template leaves out",
    Kind.CALL: "a tool call in another notation",
    Kind.OTHER_TEXT: "text that the teacher's tokenizer or template changes",
    Kind.UNWRITABLE: "a chat that the teacher's tokenizer or template cannot write",
    Kind.FIRST_TOKEN: "inside the teacher's first token",
    Kind.WHITESPACE: "only spaces and tabs",
    Kind.LARGE_TAIL: "inside a teacher's token, with too little of the probability in top_k",
    Kind.NO_MASS: "no stored entry leads to it",
}


def unlinked(count: int, reason: Kind) -> np.ndarray:
    """Return the links of targets that have no distribution."""
    links = np.zeros(count, LINK)
    links["kind"] = reason
    return links


def links_to_itself(mask: np.ndarray, sequence: int) -> np.ndarray:
    """Return the links of an example that the teacher reads as it is."""
    links = np.zeros(np.count_nonzero(mask), LINK)
    links["sequence"], links["row"] = sequence, np.arange(len(links))
    return links


def has_row(links: np.ndarray) -> np.ndarray:
    """Say for each link whether it leads to one of the teacher's distributions."""
    return links["kind"] < Kind.MARKUP


def copy_pieces(tokenizer: Tokenizer, folder: Path) -> None:
    """Give a view its tokenizer's bytes, so that it can be shown on a machine that lacks the teacher."""
    for name in PIECE_FILES:
        shutil.copyfile(tokenizer.file(name), folder / name)


class TeacherView(Examples):
    """The reader of a view: the teacher's sequences, stored as a source's examples are, and the links to them."""

    @property
    def links(self) -> np.ndarray:
        """Return the link of each of the student's targets, in order."""
        return self.array(LINKS, LINK)

    def sequences_for(self, examples: Examples, index: int) -> list[int]:
        """Return the sequences from which one of the student's examples has its distributions."""
        links = links_of(self, examples, range(index, index + 1))
        return np.unique(links["sequence"][has_row(links)]).tolist()

    @cached_property
    def _pieces(self) -> list[bytes]:
        return read_pieces(self)

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Return the text of each of the teacher's tokens."""
        return token_texts(self._pieces, ids)


def links_of(sequences: Examples, examples: Examples, chosen: range, earlier: int | None = None) -> np.ndarray:
    """Return the links of some of the student's examples to `sequences`, which is a view or those examples again.

    `earlier` is the number of targets before them, if it is known.
    """
    if not isinstance(sequences, TeacherView):
        return np.concatenate([links_to_itself(examples[index].mask, index) for index in chosen])
    start, end = examples.offsets[[chosen.start, chosen.stop]]
    first = np.count_nonzero(examples.mask[:start]) if earlier is None else earlier
    return sequences.links[first : first + np.count_nonzero(examples.mask[start:end])]

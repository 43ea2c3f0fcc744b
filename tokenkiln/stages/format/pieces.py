"""Cuts a long document's tokens into examples of about equal length."""

import math
from collections.abc import Iterator

import numpy as np

from tokenkiln.tokenization.masking import Encoded, with_bos
from tokenkiln.tokenization.tokenizer import Tokenizer

_SOONEST = 3  # tokens before its place, since a character has up to four bytes


def split_document(tokenizer: Tokenizer, ids: np.ndarray, limit: int) -> Iterator[Encoded]:
    """Each piece starts with BOS if the whole does, and only the last one ends with the end token."""
    start = 1 if tokenizer.bos_id is not None and ids[0] == tokenizer.bos_id else 0
    room = limit - start
    while start < len(ids):
        rest = len(ids) - start
        end = start + math.ceil(rest / math.ceil(rest / room))
        earlier = range(end, max(end - _SOONEST, start + 2) - 1, -1)
        end = next((at for at in earlier if at == len(ids) or _starts_a_character(tokenizer.pieces[ids[at]])), end)
        yield with_bos(tokenizer, (ids[start:end], np.ones(end - start, np.uint8)))
        start = end


def _starts_a_character(piece: bytes) -> bool:
    return not piece or not 0x80 <= piece[0] < 0xC0

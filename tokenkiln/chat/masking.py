"""Turn text with target spans into token ids and a loss mask. The ids are always decoded and compared with the text."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import DroppedRow

UNREPRESENTABLE = "text that the tokenizer cannot represent"
ENCODED_APART = "a token would straddle the edge of an answer, so the ids differ from apply_chat_template's there"
Encoded = tuple[np.ndarray, np.ndarray]  # ids, mask


@dataclass(slots=True)
class MarkedText:
    """Text to encode, with the spans that are targets."""

    text: str
    edges: Sequence[int] = ()  # start, end, start, end, ... of the targets, in characters
    literals: frozenset[int] = frozenset()  # where data spells a special token, which must stay text
    add_bos: bool = False
    notes: Sequence[str] = ()


def plain_text(tokenizer: Tokenizer, text: str, add_bos: bool = False) -> MarkedText:
    """Wrap a user's text for encoding, with no targets. Any special token that it spells stays ordinary text."""
    found = tokenizer.control_pattern.finditer(text) if tokenizer.holds_control(text) else ()
    return MarkedText(text, literals=frozenset(match.start() for match in found), add_bos=add_bos)


def encode_all(tokenizer: Tokenizer, batch: Sequence[MarkedText]) -> list[Encoded | DroppedRow]:
    """Encode a batch of texts into ids and masks. A text that cannot be encoded gives a DroppedRow.

    Each text is first encoded in one call. The few for which that is not right go through `encode_exactly`.
    """
    results: list[Encoded | DroppedRow | None] = [None] * len(batch)
    whole: dict[int, bytes] = {}
    for i, marked in enumerate(batch):
        try:
            if not marked.literals and tokenizer.spec.pieces_are_exact:
                whole[i] = marked.text.encode()
            else:
                marked.text.encode()
        except UnicodeEncodeError as error:
            results[i] = DroppedRow(UNREPRESENTABLE, f"a lone surrogate, U+{ord(marked.text[error.start]):04X}")
    if whole:
        for i, encoded in zip(
            whole, _encode_whole(tokenizer, [batch[i] for i in whole], [*whole.values()]), strict=True
        ):
            results[i] = encoded
    return [_finish(tokenizer, marked, result) for marked, result in zip(batch, results, strict=True)]


def _finish(tokenizer: Tokenizer, marked: MarkedText, result: Encoded | DroppedRow | None) -> Encoded | DroppedRow:
    try:
        result = result or encode_exactly(tokenizer, marked)
    except DroppedRow as dropped:
        return dropped
    return result if isinstance(result, DroppedRow) or not marked.add_bos else with_bos(tokenizer, result)


def with_bos(tokenizer: Tokenizer, encoded: Encoded) -> Encoded:
    """Put the tokenizer's start token before the ids, if it has one and the ids lack it."""
    ids, mask = encoded
    if tokenizer.bos_id is None or ids[:1].tolist() == [tokenizer.bos_id]:
        return encoded
    return np.insert(ids, 0, tokenizer.bos_id), np.insert(mask, 0, 0)


def _encode_whole(tokenizer: Tokenizer, batch: list[MarkedText], raw: list[bytes]) -> Iterator[Encoded | None]:
    """Encode each text in one call. Yield None where the ids do not spell the text, or a token straddles an edge."""
    ids, offsets = tokenizer.encode_flat([marked.text for marked in batch])
    decoded, starts = tokenizer.decode_flat(ids)
    text, bounds, byte_bounds = decoded.tobytes(), offsets.tolist(), starts[offsets].tolist()
    wanted: list[int] = []  # each edge's place in `text`
    spelt = []
    for marked, data, start, end in zip(batch, raw, byte_bounds, byte_bounds[1:], strict=False):
        spelt.append(end - start == len(data) and text.startswith(data, start))
        if not spelt[-1]:
            continue
        if len(data) == len(marked.text):
            wanted += [start + edge for edge in marked.edges]
        else:
            wanted += _in_bytes(marked, start, end)
    mask, straddled = _mask_between(np.array(wanted, np.int64), starts, offsets)
    for i, (start, end) in enumerate(pairwise(bounds)):
        yield (ids[start:end], mask[start:end]) if spelt[i] and i not in straddled else None


def _mask_between(edges: np.ndarray, starts: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, set[int]]:
    """Return the mask of texts that lie back to back, and the indices of texts in which a token straddles an edge.

    `edges` and the tokens' `starts` are in bytes, and the texts' `offsets` in tokens.
    """
    found = np.searchsorted(starts, edges)
    runs = np.diff(found, prepend=0, append=len(starts) - 1)  # without targets and with, by turns
    mask = np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs)
    return mask, set((np.searchsorted(offsets, found[starts[found] != edges]) - 1).tolist())


def _in_bytes(marked: MarkedText, start: int, end: int) -> list[int]:
    """Convert a text's edges from characters to bytes, for a text that lies from byte `start` to byte `end`."""
    places = []
    for before, edge in pairwise((0, *marked.edges[:-1])):
        start += len(marked.text[before:edge].encode())
        places.append(start)
    return [*places, end - len(marked.text[marked.edges[-1] :].encode())] if marked.edges else []


def encode_exactly(tokenizer: Tokenizer, marked: MarkedText, strict: bool = True) -> Encoded:
    """Encode the stretches between the template's special tokens one by one, as the tokenizer itself does."""
    text, edges = marked.text, list(marked.edges)
    found = [match for match in tokenizer.control_pattern.finditer(text) if match.start() not in marked.literals]
    ids: list[int] = []
    mask: list[int] = []

    def extend(tokens: list[int], position: int) -> None:
        ids.extend(tokens)
        is_target = bisect_right(edges, position) % 2  # an odd number of edges lies before a target
        mask.extend([is_target] * len(tokens))

    for before, after in pairwise([None, *found, None]):
        start, end = before.end() if before else 0, after.start() if after else len(text)
        if before and tokenizer.controls[before[0]].rstrip:
            # That token swallows the whitespace after it. It may take a header's newline, but not an answer's indent.
            answers = [edges[i] for i in range(bisect_left(edges, start), bisect_left(edges, end)) if i % 2 == 0]
            start = min([end - len(text[start:end].lstrip()), *answers])
        if after and tokenizer.controls[after[0]].lstrip:
            end = start + len(text[start:end].rstrip())
        if start < end:
            cuts = sorted({start, *edges[bisect_right(edges, start) : bisect_left(edges, end)], end})
            opening = before is None or tokenizer.spec.prefix_after_control
            parts, apart = _encode_parts(tokenizer, [text[a:b] for a, b in pairwise(cuts)], opening)
            if apart and ENCODED_APART not in marked.notes:
                marked.notes = [*marked.notes, ENCODED_APART]
            if strict:
                _require_same_text(tokenizer, text[start:end], [token for part in parts for token in part])
            for position, part in zip(cuts, parts, strict=False):
                extend(part, position)
        if after:
            extend([tokenizer.controls[after[0]].id], after.start())
    return np.array(ids, "<u4"), np.array(mask, np.uint8)


def _encode_parts(tokenizer: Tokenizer, parts: list[str], opening: bool) -> tuple[list[list[int]], bool]:
    """Return each part's ids, and whether the parts had to be encoded one by one to end on token boundaries."""
    encode = tokenizer.backend.encode_text
    joint = encode("".join(parts), opening)
    own = [encode(part, False) for part in parts[1:]]
    rest = [token for part in own for token in part]
    head = len(joint) - len(rest)
    if not own or (head > 0 and joint[head:] == rest):
        return [joint[:head], *own], False
    return [encode(parts[0], opening), *own], True


def _require_same_text(tokenizer: Tokenizer, text: str, ids: list[int]) -> None:
    decoded = tokenizer.decode(ids)
    if decoded != text:
        # What the tokenizer does on purpose is no loss: a prefix space, NFC, or WordPiece's spacing.
        expected = tokenizer.backend.normalize(text)
        if tokenizer.spec.pieces_are_exact:
            expected = expected.replace("\u2581", " ")
            decoded = decoded if decoded == expected else decoded.removeprefix(" ")
        else:
            expected, decoded = "".join(expected.split()), "".join(decoded.split())
        if decoded != expected:
            lost = expected[len(os.path.commonprefix([expected, decoded])) :][:1] or " "
            raise DroppedRow(UNREPRESENTABLE, f"{lost!r}, U+{ord(lost):04X}")
    if not tokenizer.control_ids.isdisjoint(ids):
        raise DroppedRow(UNREPRESENTABLE, "it has no ordinary tokens to spell a special one with")

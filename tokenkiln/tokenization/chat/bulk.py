"""Fills one skeleton for many conversations at once. Any that it is not sure of is left to `Renderer.conversation`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenkiln.tokenization.chat.alike import Alike
from tokenkiln.tokenization.chat.renderer import Renderer
from tokenkiln.tokenization.chat.skeletons import Skeleton
from tokenkiln.tokenization.chat.template import Context
from tokenkiln.tokenization.chat.turns import notes_on
from tokenkiln.tokenization.chat.unread import renders_the_same
from tokenkiln.tokenization.tokenizer import Tokenizer


@dataclass
class Filled:
    chats: Alike
    texts: list[str]
    data: list[bytes]  # the same in UTF-8
    edges: np.ndarray  # a row for each: start, end, start, end, ... of the targets, in bytes
    notes: list[str]  # which hold for every one


def render_alike(renderer: Renderer, tokenizer: Tokenizer, chats: Alike) -> Filled | None:
    skeleton = renderer.skeletons.of(chats.conversations[0])
    if not (skeleton and skeleton.slots):
        return None
    try:
        chats = chats.without(_unfit(chats, tokenizer, trims=bool(skeleton.blind and skeleton.blind.trims)))
    except (TypeError, UnicodeEncodeError):  # a value that is not text, or a lone surrogate
        return None
    pattern = "%s".join(part.replace("%", "%%") for part in skeleton.parts[::2])
    texts = list(map(pattern.__mod__, zip(*(chats.texts(*slot) for slot in skeleton.slots), strict=True)))
    if not skeleton.blind:
        context, pairs = Context(), enumerate(zip(chats.conversations, texts, strict=True))
        differing = {place for place, (m, text) in pairs if not renders_the_same(renderer.template, m, context, text)}
        chats, texts = chats.without(differing), [text for place, text in enumerate(texts) if place not in differing]
    if not chats:
        return None
    columns = [chats.encoded(*slot) for slot in skeleton.slots]
    data = list(map(pattern.encode().__mod__, zip(*columns, strict=True)))
    edges = _edges(skeleton, chats.trained, columns)
    return Filled(chats, texts, data, edges, notes_on(skeleton.notes, chats.trained))


def _unfit(chats: Alike, tokenizer: Tokenizer, trims: bool) -> set[int]:
    """Those with a text that is blank, may open with a reasoning tag, would be trimmed, or spells a special token."""
    places, openings = set(), [start.encode() for start in {"<", *tokenizer.control_starts}]
    for i, message in enumerate(chats.conversations[0]):
        for key in message.keys() - {"role"}:
            texts, joined = chats.texts(i, key), b"".join(chats.encoded(i, key))
            if trims:
                places |= {place for place, text in enumerate(texts) if text != text.strip()}
            if not all(texts) or any(map(str.isspace, texts)):
                places |= {place for place, text in enumerate(texts) if not text.strip()}
            if any(opening in joined for opening in openings):
                pairs = enumerate(texts)
                places |= {place for place, text in pairs if text.startswith("<") or tokenizer.holds_control(text)}
    return places


def _edges(skeleton: Skeleton, trained: Sequence[int], columns: list[list[bytes]]) -> np.ndarray:
    """An edge lies in the template's own text, so it moves by the length of all the slots before it."""
    spans = {i: [(a, into_a), (b, into_b)] for i, a, into_a, b, into_b in skeleton.spans}
    places: list[tuple[int, int]] = []
    for start, end in (spans[i] for i in trained):
        if places and places[-1] == start:  # no token has to end between two turns that touch
            places[-1] = end
        else:
            places += (start, end)
    own = [len(("".join(skeleton.parts[:part:2]) + skeleton.parts[part][:into]).encode()) for part, into in places]
    lengths = [np.fromiter(map(len, column), np.int64, len(column)) for column in columns]
    filled = np.cumsum([np.zeros_like(lengths[0]), *lengths], axis=0)
    return filled[[part // 2 for part, _ in places]].T + own

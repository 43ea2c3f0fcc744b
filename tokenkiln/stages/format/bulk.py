"""The quick way for plain conversations: all of one shape are rendered, masked and audited together.

It gives the very examples that `Formatter.candidates` does, after the same checks. It drops nothing and words no fault:
a row with anything unusual about it is handed back whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tokenkiln.artifacts.examples import Block
from tokenkiln.config.plans import FormatPlan
from tokenkiln.rows.formats.samples import Chat
from tokenkiln.stages.format.blocks import block_of, picked
from tokenkiln.tokenization.audit.audit import Audit
from tokenkiln.tokenization.chat.alike import Alike
from tokenkiln.tokenization.chat.bulk import Filled, render_alike
from tokenkiln.tokenization.chat.renderer import Renderer
from tokenkiln.tokenization.chat.skeletons import shape_of
from tokenkiln.tokenization.masking import mask_between
from tokenkiln.tokenization.tokenizer import Tokenizer


class Bulk:
    def __init__(self, plan: FormatPlan, tokenizer: Tokenizer, renderer: Renderer, audit: Audit) -> None:
        self._tokenizer, self._renderer, self._audit = tokenizer, renderer, audit
        self._longest = plan.format.max_tokens
        self._bos = tokenizer.bos_id if plan.template.add_bos else None

    def __call__(self, rows: list[int], chats: list[Chat]) -> tuple[Block, Counter[str]] | None:
        """The examples of the rows that it could finish, and their notes. `rows` has the row of each chat."""
        rendered = (render_alike(self._renderer, self._tokenizer, each) for each in _by_shape(chats))
        if not (groups := [group for group in rendered if group]):
            return None
        taken = np.sort(np.concatenate([group.chats.numbers for group in groups]))
        for group in groups:  # from here on, a chat's number is its place among those that were taken
            group.chats.numbers = np.searchsorted(taken, group.chats.numbers).tolist()
        tokens, mask, offsets, right = self._encode(groups)

        all_rows, is_done = np.array(rows), np.zeros(len(rows), bool)
        is_done[taken[right]] = True
        right = ~np.isin(all_rows[taken], all_rows[~is_done])
        block = block_of(tokens, mask, offsets, all_rows[taken].tolist(), [chats[i].group for i in taken.tolist()])
        notes = Counter[str]()
        for group in groups:
            notes += Counter(dict.fromkeys(group.notes, int(right[group.chats.numbers].sum())))
        return block if right.all() else picked(block, np.flatnonzero(right)), notes

    def _encode(self, groups: list[Filled]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, the mask and the offsets of all, and which of them passed every check."""
        tokens, offsets = self._tokenizer.encode_flat(_in_order(groups, [group.texts for group in groups]))
        decoded, starts = self._tokenizer.decode_flat(tokens)
        text, bounds = decoded.tobytes(), starts[offsets]
        right = _spelt(text, bounds, _in_order(groups, [group.data for group in groups]))

        edges = [(group.edges + bounds[group.chats.numbers, None])[right[group.chats.numbers]] for group in groups]
        mask, straddled = mask_between(np.sort(np.concatenate(edges, axis=None)), starts, offsets)
        right[list(straddled)] = False
        if not right.any():
            return tokens, mask, offsets, right
        if self._bos is not None and (lacking := tokens.take(offsets[:-1], mode="clip") != self._bos).any():
            places = offsets[:-1][lacking]
            tokens, mask = np.insert(tokens, places, self._bos), np.insert(mask, places, 0)
            offsets = offsets + np.append(0, np.cumsum(lacking))
            decoded, starts = self._tokenizer.decode_flat(tokens)
            text = decoded.tobytes()
        mask[offsets[offsets < len(mask)]] = 0  # nothing stands before the first token to predict it from
        right &= np.maximum.reduceat(np.append(mask, mask[:1]), offsets[:-1]) > 0
        if self._longest:
            right &= np.diff(offsets) <= self._longest
        right[list(self._audit.faulty([group.chats for group in groups], text, starts, mask, offsets))] = False
        return tokens, mask, offsets, right


def _by_shape(chats: list[Chat]) -> Iterator[Alike]:
    found = defaultdict(list)
    for number, chat in enumerate(chats):
        if not (chat.tools or chat.variables or chat.cut):
            found[shape_of(chat.messages), *chat.trained].append(number)
    for numbers in found.values():
        yield Alike(numbers, [chats[number].messages for number in numbers], chats[numbers[0]].trained)


def _in_order(groups: list[Filled], values: Sequence[list[Any]]) -> list[Any]:
    """One list of what each group has for its chats."""
    if len(groups) == 1:
        return values[0]
    joined = [value for each in values for value in each]
    return [joined[i] for i in np.argsort(np.concatenate([group.chats.numbers for group in groups])).tolist()]


def _spelt(text: bytes, bounds: np.ndarray, expected: list[bytes]) -> np.ndarray:
    """Whether each example's tokens read back as its text."""
    count = len(expected)
    same_length = np.diff(bounds) == np.fromiter(map(len, expected), np.int64, count)
    return same_length & np.fromiter(map(text.startswith, expected, bounds.tolist()), bool, count)

"""The audit's usual case, for many conversations of one shape at once. It can pass a mask, but never fail one."""

import numpy as np

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.audit.pieces import OPENING, laid_out_apart
from tokenkiln.tokenization.audit.signs import Signs
from tokenkiln.tokenization.chat.alike import Alike


def plainly_right(chats: Alike, signs: Signs, text: bytes, edges: np.ndarray) -> np.ndarray:
    """Whether each answer lies in a run of its own, from a header to a stop, and every other message in its gap.

    `edges` has a row for each conversation: its start, the start and the end of a run for each answer, and its end.
    """
    right, gap, count = np.ones(len(chats), bool), 0, len(chats)
    columns = edges.T.tolist()
    for i, message in enumerate(chats.conversations[0]):
        is_trained = i in chats.trained
        starts, ends = columns[gap + is_trained], columns[gap + is_trained + 1]
        for key in _keys(message):
            words = list(map(bytes.strip, chats.encoded(i, key)))
            found = list(map(text.find, [each[:OPENING] for each in words], starts, ends))
            right &= np.array(found) >= 0
            right &= np.fromiter(map(text.startswith, words, found, ends), bool, count)
        if is_trained:
            right &= np.fromiter(map(text.endswith, [signs.header] * count, columns[0], starts), bool, count)
            right &= np.fromiter(map(text.endswith, [signs.stops] * count, starts, ends), bool, count)
            gap += 2
    return right


def _keys(message: Message) -> tuple[str, ...]:
    return ("instruction", "input") if laid_out_apart(message) else ("content",)

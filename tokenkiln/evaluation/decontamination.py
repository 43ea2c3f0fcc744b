"""Find training examples that quote a task, by hashes of runs of words.

Runs are compared without case, spacing or punctuation, in any script, and whatever the tokenizer. A task's index holds
only one-way hashes, so that a private task can share it.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np

from tokenkiln.core.sampling import scramble

_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_SAME_AS = {"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\u2044": "/", "\u0131": "i"}  # signs, and Turkish's other i
_OPTIONAL = ("COMBINING DOT ABOVE", "ARABIC TATWEEL")  # the first is left over from Turkish's capital I
_OPTIONAL_VOWELS = ("ARABIC", "HEBREW")
_UNSPACED = ("THAI", "LAO", "KHMER", "MYANMAR")  # these have no spaces, so a vowel or tone mark ends a "word"

LONG_RUN, SHORT_RUN, _LONGEST_RUN = 13, 6, 64  # in words
NGRAM_INDEX = np.dtype([("anchor", "<u8"), ("hash", "<u8"), ("words", "<i8"), ("item", "<i8")])

_BASE = 0x9E3779B97F4A7C15
_COMMON_COUNT, _COMMON_SHARE = 10, 0.25
_FILTER_BITS = 24
_SIGNS = b"+-*/=<>"  # without them, 12 + 5 would be 12 - 5
_IS_SIGN = np.isin(np.arange(256), list(_SIGNS))
# Each byte in lower case, or 0 if it is no part of a word.
_FOLD = np.array([c if c >= 128 or chr(c).isalnum() or c in _SIGNS else 0 for c in bytes(range(256)).lower()], "u1")
_powers = np.ones((2, 1), np.uint64)


class _Folded(dict[int, str]):
    """A table for `str.translate` that fills itself, since Unicode has a million characters."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        name = unicodedata.name(character, "")
        invisible = category == "Cf" or "VARIATION SELECTOR" in name  # as a soft hyphen is
        if invisible or name in _OPTIONAL or (category == "Mn" and name.startswith(_OPTIONAL_VOWELS)):
            self[code] = ""
        elif category[0] == "M" and name.startswith(_UNSPACED):
            self[code] = character + " "
        else:
            self[code] = _SAME_AS.get(character, character if category[0] in "LMN" else " ")
        return self[code]


_TABLE = _Folded()


def _fold(text: str) -> str:
    text = unicodedata.normalize("NFKC", text)
    return _BEYOND_ASCII.sub(lambda run: run[0].casefold().translate(_TABLE), text)


def fold_texts(data: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalise case and punctuation outside ASCII in the UTF-8 texts that start at `bounds`.

    Return the new bytes and their bounds. ASCII is left for the caller to fold.
    """
    beyond = np.unique(np.searchsorted(bounds, np.flatnonzero(data >= 0xC0), "right") - 1)
    if not len(beyond):
        return data, bounds
    lengths, pieces, done = np.diff(bounds), [], 0
    for number in beyond.tolist():
        start, end = bounds[number], bounds[number + 1]
        folded = _fold(str(data[start:end].data, "utf-8", "replace")).encode()
        pieces += [data[done:start], np.frombuffer(folded, "u1")]
        lengths[number], done = len(folded), end
    return np.concatenate([*pieces, data[done:]]), np.append(0, np.cumsum(lengths))


def _powers_up_to(n: int) -> np.ndarray:
    """Return at least n powers of the hash's base, and their inverses, modulo 2**64."""
    global _powers
    if _powers.shape[1] <= n:
        bases = np.array([[_BASE], [pow(_BASE, -1, 2**64)]], np.uint64)
        _powers = np.repeat(bases, n + n // 4 + 1, axis=1).cumprod(axis=1)
    return _powers


class Words:
    """The words of several texts that lie back to back in `data`, each starting at its entry of `bounds`.

    The hash of a run of words is the sum of its letters, each times a power of the base. Running totals of those terms
    are kept, so any run's hash is one subtraction, and one multiplication that makes its powers start from the first.
    """

    def __init__(self, data: bytes | memoryview, bounds: np.ndarray) -> None:
        raw, bounds = fold_texts(np.frombuffer(data, "u1"), bounds)
        folded = np.append(_FOLD[raw], np.zeros(1, "u1"))
        kept = folded != 0
        sign = _IS_SIGN[folded]
        after_a_gap = kept & np.roll(~kept | sign, 1)
        starts = after_a_gap | sign | (folded >= 0xE3)  # a sign or a CJK character is a word of its own
        starts[bounds] = kept[bounds]
        letters = folded[kept]
        self._at = np.append(np.flatnonzero(starts[kept]), len(letters))
        forward, self._backward = _powers_up_to(len(letters))
        self._sums = np.append(np.uint64(0), np.cumsum(letters * forward[: len(letters)]))[self._at]
        self.firsts = np.searchsorted(np.flatnonzero(starts), bounds)  # each text's first word, and the end
        self.text = np.repeat(np.arange(len(bounds) - 1), np.diff(self.firsts))

    def fitting(self, starts: np.ndarray, length: int) -> np.ndarray:
        """Return the `starts` from which a run of `length` words stays inside one text."""
        return starts[starts + length <= self.firsts[self.text[starts] + 1]]

    def hashes(self, starts: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        """Hash the runs of `lengths` words that begin at the words `starts`."""
        linear = (self._sums[starts + lengths] - self._sums[starts]) * self._backward[self._at[starts]]
        return scramble(linear) + linear  # overlapping linear hashes would give the words away


def build_index(questions: Sequence[Sequence[str]], answers: Sequence[Sequence[str]]) -> np.ndarray:
    """Index each item's own texts. Wording that many items share is the task's boilerplate, and is left out."""
    items: dict[tuple[str, bool], int] = {}
    for item, (asked, gold) in enumerate(zip(questions, answers, strict=True)):
        for key in [*((text, True) for text in asked), *((text, False) for text in gold)]:
            items.setdefault(key, item)
    # A field with one value throughout is an instruction, not a question.
    constant = set.intersection(*map(set, questions)) if len({tuple(asked) for asked in questions}) > 1 else set()
    items = {key: item for key, item in items.items() if key[0] not in constant}
    encoded = [text.encode(errors="replace") for text, _ in items]
    words = Words(b"".join(encoded), np.cumsum([0, *map(len, encoded)]))

    starts = words.fitting(np.arange(len(words.text)), SHORT_RUN)
    kinds, which = np.unique(words.hashes(starts, SHORT_RUN), return_inverse=True)
    # In how many texts each short run stands. A text and a run are made one number, so that each pair counts once.
    pairs = np.unique(words.text[starts] * len(kinds) + which)
    counts = np.bincount(pairs % max(len(kinds), 1), minlength=len(kinds))
    common = (counts > _COMMON_COUNT) | (counts > max(1, _COMMON_SHARE * len(questions)))
    own = np.ones(len(words.text), bool)
    own[(starts[common[which]][:, None] + np.arange(SHORT_RUN)).ravel()] = False

    runs = [
        (first + start, length, item)
        for ((_, asked), item), first, end in zip(items.items(), words.firsts, words.firsts[1:], strict=False)
        for start, length in _runs(own[first:end], asked)
    ]
    starts, lengths, owners = np.array(runs, np.int64).reshape(-1, 3).T
    index = np.empty(len(runs), NGRAM_INDEX)
    index["anchor"], index["hash"] = words.hashes(starts, SHORT_RUN), words.hashes(starts, lengths)
    index["words"], index["item"] = lengths, owners
    return index[np.unique(index["hash"], return_index=True)[1]]


def _runs(own: np.ndarray, is_question: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and length of each long run of a text's own words. A question too short for one counts whole."""
    edges = np.flatnonzero(np.diff(own, prepend=False, append=False)).reshape(-1, 2).tolist()
    long = [(at, LONG_RUN) for start, end in edges for at in range(start, end - LONG_RUN + 1)]
    yield from long
    if is_question and not long:
        if SHORT_RUN <= len(own) <= _LONGEST_RUN:
            yield 0, len(own)
        start, end = max(edges, key=lambda edge: edge[1] - edge[0], default=(0, 0))
        if end - start >= SHORT_RUN + 2:  # a part of a question needs more words to be telling
            yield start, end - start


class QuoteFinder:
    """A search for the items of several tasks, given each task's index from `build_index`."""

    def __init__(self, indexes: Sequence[np.ndarray]) -> None:
        index = np.concatenate([np.empty(0, NGRAM_INDEX), *indexes])
        tasks = np.repeat(np.arange(len(indexes)), [len(part) for part in indexes])
        order = np.argsort(index["hash"], kind="stable")
        self._hashes, self._items, self._tasks = index["hash"][order], index["item"][order], tasks[order]
        self._lengths = np.unique(index["words"]).tolist()
        # Rules out nearly every place in a text by its first few words, before any search.
        self._maybe = np.zeros(2**_FILTER_BITS, bool)
        self._maybe[index["anchor"] >> (64 - _FILTER_BITS)] = True

    def __bool__(self) -> bool:
        return bool(self._lengths)

    def find(self, data: bytes | memoryview, bounds: np.ndarray) -> dict[int, tuple[int, int]]:
        """Map the index of each text that quotes an item to the indices of that task and item."""
        words = Words(data, bounds)
        starts = words.fitting(np.arange(len(words.text)), SHORT_RUN)
        starts = starts[self._maybe[words.hashes(starts, SHORT_RUN) >> (64 - _FILTER_BITS)]]
        hits: dict[int, tuple[int, int]] = {}
        for length in self._lengths:
            starts = words.fitting(starts, length)
            hashes = words.hashes(starts, length)
            at = np.searchsorted(self._hashes, hashes).clip(max=len(self._hashes) - 1)
            found = self._hashes[at] == hashes
            for text, entry in zip(words.text[starts[found]].tolist(), at[found].tolist(), strict=True):
                hits.setdefault(text, (int(self._tasks[entry]), int(self._items[entry])))
        return hits

"""Removes the differences of case, spacing and punctuation between texts, in any script."""

import re
import unicodedata

import numpy as np

_BEYOND_ASCII = re.compile(r"[^\x00-\x7f]+")
_SAME_AS = {"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "\u2044": "/", "\u0131": "i"}  # signs, and Turkish's other i
_OPTIONAL = ("COMBINING DOT ABOVE", "ARABIC TATWEEL")  # the first is left over from Turkish's capital I
_OPTIONAL_VOWELS = ("ARABIC", "HEBREW")
_UNSPACED = ("THAI", "LAO", "KHMER", "MYANMAR")  # these have no spaces, so a vowel or tone mark ends a "word"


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
    """The UTF-8 texts that start at `bounds`, and their new bounds. ASCII is left as it is, for the caller to fold."""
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

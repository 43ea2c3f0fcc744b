"""Words as `str.split` finds them, without making an object for each, which would take a quarter of `format`'s time."""

import re

import numpy as np

_WHITESPACE = re.compile(r"\s")


def single_spaced(text: str) -> tuple[bytes, np.ndarray]:
    """`" ".join(text.split())` in UTF-8, and where its spaces are."""
    data = text.strip().encode(errors="surrogatepass")
    codes = np.frombuffer(data, "i1")
    spaces = (codes <= 32).nonzero()[0]  # as signed numbers, the bytes of all other kinds of whitespace are among these
    found = codes[spaces]
    is_space = found == 32
    if np.count_nonzero(is_space) < len(found):
        others = found[~is_space].tobytes()
        if kinds := set(_WHITESPACE.findall(others.decode(errors="surrogatepass"))):
            for kind in kinds:
                data = data.replace(kind.encode(), b" ")
            spaces = (np.frombuffer(data, "i1") == 32).nonzero()[0]
        else:
            spaces = spaces[is_space]
    if not np.count_nonzero(spaces[1:] - spaces[:-1] == 1):
        return data, spaces
    while len(shorter := data.replace(b"  ", b" ")) < len(data):
        data = shorter
    return data, (np.frombuffer(data, "i1") == 32).nonzero()[0]

"""Words as `str.split` finds them, without making an object for each, which would take a quarter of `format`'s time."""

import numpy as np

_WIDE_SPACES = [chr(code) for code in range(128, 0x3001) if chr(code).isspace()]  # U+3000 is the last kind of space
_AS_SPACE = bytes(32 if code < 128 and chr(code).isspace() else code for code in range(256))


def single_spaced(text: str) -> tuple[bytes, np.ndarray]:
    """`" ".join(text.split())` in UTF-8, and where its spaces are."""
    text = text.strip()
    if not text.isascii():
        for space in _WIDE_SPACES:
            if space in text:
                text = text.replace(space, " ")
    data = text.encode(errors="surrogatepass")
    codes = np.frombuffer(data, "u1")
    spaces = (codes <= 32).nonzero()[0]
    only_spaces = not codes[spaces].tobytes().strip(b" ")
    if only_spaces and not np.count_nonzero(spaces[1:] - spaces[:-1] == 1):
        return data, spaces
    codes = np.frombuffer(data.translate(_AS_SPACE), "u1")
    is_space = codes == 32
    codes = codes[~(is_space & np.roll(is_space, 1))]
    return codes.tobytes(), (codes == 32).nonzero()[0]

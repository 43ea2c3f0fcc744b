"""Words as `str.split` finds them, without making an object for each: that was a quarter of formatting's time."""

import numpy as np

_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last kind of space


def single_spaced(text: str) -> tuple[str, np.ndarray]:
    """`" ".join(text.split())`, and where its spaces are."""
    text = text.strip()
    narrow = text.isascii()
    codec = "ascii" if narrow else "utf-32-le"
    codes = np.frombuffer(text.encode(codec, "surrogatepass"), "u1" if narrow else "<u4")
    suspects = (codes <= 32 if narrow else codes - 33 > 99).nonzero()[0]  # below 33 wraps around
    found = codes[suspects]
    if np.count_nonzero(found != 32):
        spaces = _SPACE.take(found, mode="clip")
        suspects, found = suspects[spaces], found[spaces]
    repeated = suspects[1:][suspects[1:] - suspects[:-1] == 1]
    if not len(repeated) and not np.count_nonzero(found != 32):
        return text, suspects
    codes = codes.copy()
    codes[suspects] = 32
    if len(repeated):
        codes = np.delete(codes, repeated)
        suspects = (codes == 32).nonzero()[0]
    return str(codes.data, codec, "surrogatepass"), suspects

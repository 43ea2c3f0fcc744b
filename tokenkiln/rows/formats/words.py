"""Words as `str.split` finds them, without making an object for each, which would take a quarter of `format`'s time."""

import numpy as np

_SPACE = np.array([chr(code).isspace() for code in range(0x3002)])  # U+3000 is the last kind of space


def single_spaced(text: str) -> tuple[str, np.ndarray]:
    """`" ".join(text.split())`, and where its spaces are."""
    text = text.strip()
    narrow = text.isascii()
    codec = "ascii" if narrow else "utf-32-le"
    codes = np.frombuffer(text.encode(codec, "surrogatepass"), "u1" if narrow else "<u4")
    # No character from 33 to 132 is a space. The subtraction is unsigned, so it turns codes below 33 into huge ones.
    suspects = (codes <= 32 if narrow else codes - 33 > 99).nonzero()[0]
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

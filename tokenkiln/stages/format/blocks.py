"""Makes blocks of examples, and picks from them."""

from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.artifacts.examples import Block


def block_of(
    tokens: np.ndarray, mask: np.ndarray, offsets: np.ndarray, rows: Sequence[int], groups: Sequence[str | None]
) -> Block:
    """An example with no group is in one with its copies. `tokens` have four bytes each, whatever is stored."""
    data, bounds = tokens.data, offsets.tolist()
    hashes = list(map(xxh3_64_intdigest, map(data.__getitem__, map(slice, bounds, bounds[1:]))))
    grouped = hashes
    if any(groups):
        pairs = zip(groups, hashes, strict=True)
        grouped = [xxh3_64_intdigest(group.encode(errors="replace")) if group else own for group, own in pairs]
    lengths = np.diff(offsets).astype("<i8")
    return Block(tokens, mask, lengths, np.array(rows, "<i8"), np.array(hashes, "<u8"), np.array(grouped, "<u8"))


def picked(block: Block, numbers: np.ndarray) -> Block:
    """These examples, in this order. Those that follow each other are copied together."""
    offsets = np.append(0, np.cumsum(block.lengths))
    stretches = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1) if len(numbers) else []
    spans = [slice(0, 0), *(slice(offsets[each[0]], offsets[each[-1] + 1]) for each in stretches)]
    tokens, mask = (np.concatenate([array[span] for span in spans]) for array in (block.tokens, block.mask))
    return Block(tokens, mask, *(each[numbers] for each in (block.lengths, block.rows, block.hashes, block.groups)))


def merged(first: Block, second: Block) -> Block:
    """In the order of their rows."""
    if not (len(first.rows) and len(second.rows)):
        return first if len(first.rows) else second
    both = Block(**{name: np.concatenate([array, getattr(second, name)]) for name, array in vars(first).items()})
    return picked(both, np.argsort(both.rows, kind="stable"))

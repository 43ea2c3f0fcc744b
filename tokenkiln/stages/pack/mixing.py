"""Which examples go to which split, and how often. Hashes decide, so the result is the same on any numpy."""

import numpy as np

from tokenkiln.config.schema import Mix
from tokenkiln.stages.pack.corpus import Corpus
from tokenkiln.util.hashing import scramble


def seeded_order(keys: np.ndarray, seed: int) -> np.ndarray:
    salt = scramble(np.array([seed + 1], np.uint64))
    return np.argsort(scramble(keys.astype(np.uint64) + salt), kind="stable")


def shuffled(count: int, seed: int) -> np.ndarray:
    """`seeded_order` of the numbers below `count`. No two of their hashes are equal, so any sort gives that order."""
    keys = np.arange(count, dtype=np.uint64)
    keys += scramble(np.array([seed + 1], np.uint64))
    keys = scramble(keys)
    return np.argsort(keys)


def in_validation(corpus: Corpus, fraction: float) -> np.ndarray:
    """By content alone, so that neither new rows nor another seed move an example."""
    return corpus.group < np.uint64(int(fraction * 2**64))


def mix(corpus: Corpus, available: np.ndarray, shares: list[Mix], seed: int) -> np.ndarray:
    """The training examples, with repeats: whole passes over each source, then a seeded part of one more."""
    chosen = [np.empty(0, np.int64)]
    for source, share in enumerate(shares):
        pool = np.flatnonzero(available & (corpus.source == source))
        if total := int(corpus.length[pool].sum()):
            passes, rest = divmod(share.tokens or round(total * (1 if share.weight is None else share.weight)), total)
            drawn = pool[seeded_order(corpus.hash[pool], seed)] if rest else pool[:0]
            chosen += [np.tile(pool, passes), np.sort(drawn[np.cumsum(corpus.length[drawn]) <= rest])]
    return np.concatenate(chosen)

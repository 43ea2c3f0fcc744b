"""Find examples that are near copies of earlier ones, by the Jaccard similarity of their runs of five words.

MinHash only proposes pairs. An example's signature is cut into bands, and examples that agree in a whole band share a
bucket. Each proposed pair's similarity is then computed exactly. Bands and buckets lie on disk.
"""

import tempfile
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
from rensa import RMinHash

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.sampling import scramble
from tokenkiln.core.terminal import progress
from tokenkiln.evaluation.decontamination import Words
from tokenkiln.preparation.corpus import Corpus
from tokenkiln.preparation.records import SPLIT, Examples

RUN = 5
_PERMUTATIONS = 128
_FOUND_AT_THRESHOLD = 0.95  # the least chance that a pair right at the threshold is proposed
_DEEPEST = 8  # earlier examples looked at in one bucket, which bounds the time for a very common one
_MOST_COMPARED = 16
_BLOCK_TOKENS, _BLOCK_EXAMPLES = 2**17, 2048


def band_size(threshold: float) -> int:
    """Return the largest band size at which a pair right at the threshold is still very likely to be proposed."""
    sizes = range(_PERMUTATIONS // 8, 0, -1)
    return next(n for n in sizes if 1 - (1 - threshold**n) ** (_PERMUTATIONS // n) >= _FOUND_AT_THRESHOLD)


def _shared_opening(examples: Examples, tokenizer: Tokenizer) -> np.ndarray:
    """Return the whole lines or turns that start all of a source's examples, such as a system prompt."""
    if len(examples) < 3:
        return np.empty(0, examples.tokens.dtype)
    starts, first = examples.offsets[:-1], examples[0]
    most, length = min(int(np.diff(examples.offsets).min()), int(first.mask.argmax())), 0
    while length < most and (examples.tokens[starts + length] == first.tokens[length]).all():
        length += 1
    opening = first.tokens[:length].tolist()
    ends = [
        at for at, token in enumerate(opening, 1) if token in tokenizer.control_ids or b"\n" in tokenizer.pieces[token]
    ]
    return first.tokens[: max(ends, default=0)]


def _documents(corpus: Corpus) -> np.ndarray:
    """Return the index of each example's document in the corpus. The pieces of a document share one."""
    starts = [
        np.diff(each.rows, prepend=-1) != 0 if SPLIT in each.manifest.notes else np.ones(len(each), bool)
        for each in corpus.examples
    ]
    return np.cumsum(np.concatenate([np.empty(0, bool), *starts]))


def _jaccard(a: np.ndarray, b: np.ndarray) -> float:
    shared = len(np.intersect1d(a, b, assume_unique=True))
    return shared / (len(a) + len(b) - shared)


class NearCopies:
    """A search for near copies in a corpus, at a least similarity of `threshold`."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, threshold: float) -> None:
        self._corpus, self._tokenizer, self._threshold = corpus, tokenizer, threshold
        openings = {opening.tobytes() for opening in (_shared_opening(each, tokenizer) for each in corpus.examples)}
        self._openings = sorted(openings - {b""}, key=len, reverse=True)
        self._set_of = lru_cache(maxsize=64)(lambda i: self._set(self._own_tokens(i)))
        self._document = _documents(corpus)
        self._in_pieces = (np.bincount(self._document) > 1)[self._document]

    def _pieces(self, i: int) -> range:
        """Return all pieces of example i's document. It is compared whole, since a few more words move every cut."""
        if not self._in_pieces[i]:
            return range(i, i + 1)
        return range(*np.searchsorted(self._document, [self._document[i], self._document[i] + 1]))

    def _own_tokens(self, i: int) -> np.ndarray:
        if self._in_pieces[i]:
            return np.concatenate([self._corpus.example_at(piece).tokens for piece in self._pieces(i)])
        tokens = self._corpus.example_at(i).tokens
        content = tokens.tobytes()
        skipped = next((len(opening) for opening in self._openings if content.startswith(opening)), 0)
        return tokens[skipped // tokens.itemsize :]

    def _runs(self, texts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the hashes of all runs of words, and where each text's hashes start. A short text is one run."""
        data, starts = self._tokenizer.decode_flat(np.concatenate(texts))
        words = Words(data, starts[np.cumsum([0, *map(len, texts)])])
        counts = np.diff(words.firsts)
        runs = np.maximum(counts - RUN + 1, 1)
        offsets = np.append(0, np.cumsum(runs))
        firsts = np.arange(offsets[-1]) + np.repeat(words.firsts[:-1] - offsets[:-1], runs)
        return words.hashes(firsts, np.repeat(np.minimum(counts, RUN), runs)), offsets

    def _set(self, tokens: np.ndarray) -> np.ndarray:
        return np.unique(self._runs([tokens])[0])

    def similarity(self, i: int, j: int) -> float:
        """Return the exact Jaccard similarity of two examples, without a prompt that they share by design."""
        if self._corpus.group[i] != self._corpus.group[j] or self._in_pieces[i] or self._in_pieces[j]:
            return _jaccard(self._set_of(i), self._set_of(j))
        # Questions on one context, and samples for one prompt, share it by design. So only what follows it counts.
        a, b = self._corpus.example_at(i), self._corpus.example_at(j)
        prompt = min(int(a.mask.argmax()), int(b.mask.argmax()))
        shared = int(np.append(a.tokens[:prompt] != b.tokens[:prompt], True).argmax())
        rests = _jaccard(self._set(a.tokens[shared:]), self._set(b.tokens[shared:]))
        return min(rests, _jaccard(self._set(a.tokens[a.mask == 1]), self._set(b.tokens[b.mask == 1])))

    def _bands(self, order: np.ndarray, size: int, out: np.ndarray) -> None:
        totals, start = np.cumsum(np.bincount(self._document, self._corpus.length)[self._document[order]]), 0
        with progress("pack: near copies", len(order), "examples") as advance:
            while start < len(order):
                end = min(int(np.searchsorted(totals, totals[start] + _BLOCK_TOKENS)) + 1, start + _BLOCK_EXAMPLES)
                hashes, offsets = self._runs([self._own_tokens(i) for i in order[start:end].tolist()])
                matrix = RMinHash.digest_matrix_from_flat_token_hashes(hashes, offsets.astype("u8"), _PERMUTATIONS, 1)
                signatures = np.array(matrix.to_rows(), np.uint64)[:, : len(out) * size]
                mixed = scramble(signatures + (np.arange(signatures.shape[1], dtype=np.uint64) << 32))
                out[:, start:end] = mixed.reshape(len(mixed), len(out), size).sum(2).T
                advance(len(signatures))
                start = end

    def find(self, order: np.ndarray, scratch: Path) -> Iterator[tuple[int, int, float]]:
        """Yield each example that is near an earlier kept one in `order`, that earlier one, and their similarity."""
        order = order[np.diff(self._document[order], prepend=-1) != 0]
        if len(order) < 2:
            return
        size = band_size(self._threshold)
        bands = np.arange(_PERMUTATIONS // size)
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            # All three are indexed by a band and a place in `order`. The last two hold a place plus 1, and 0 for none.
            buckets, newest, before = (
                np.asarray(np.memmap(Path(folder) / name, dtype, "w+", shape=(len(bands), len(order))))
                for name, dtype in (("buckets", "u8"), ("newest", "u4"), ("before", "u4"))
            )
            self._bands(order, size, buckets)
            proposed = np.zeros(len(order), bool)
            for band in buckets:
                _, band[:], counts = np.unique(band, return_inverse=True, return_counts=True)
                proposed |= counts[band] > 1
            for place in np.flatnonzero(proposed).tolist():
                own = buckets[:, place]
                if match := self._nearest(order, place, _members(newest[bands, own], before)):
                    yield from ((piece, *match) for piece in self._pieces(int(order[place])))
                else:
                    before[:, place], newest[bands, own] = newest[bands, own], place + 1

    def _nearest(self, order: np.ndarray, place: int, others: list[int]) -> tuple[int, float] | None:
        for other in others:
            if (similarity := self.similarity(int(order[place]), int(order[other]))) >= self._threshold:
                return int(order[other]), similarity
        return None


def _members(heads: np.ndarray, before: np.ndarray) -> list[int]:
    """List the newest members of an example's buckets, with those that share the most bands first."""
    bands, found = np.arange(len(heads)), [np.empty(0, np.int64)]
    for _ in range(_DEEPEST):
        bands, heads = bands[heads > 0], heads[heads > 0] - 1
        if not len(heads):
            break
        found.append(heads)
        heads = before[bands, heads]
    places, counts = np.unique(np.concatenate(found), return_counts=True)
    return places[np.argsort(-counts, kind="stable")][:_MOST_COMPARED].tolist()

"""Clean, split and mix the examples of all sources, before they are packed.

Every random choice is made by hashing, so the result is the same with any version of numpy.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError
from tokenkiln.core.sampling import scramble
from tokenkiln.evaluation.decontamination import QuoteFinder
from tokenkiln.preparation.config import MixConfig, PackConfig
from tokenkiln.preparation.records import OTHER_HALF, SPLIT, TRUNCATED, Example, Examples, Removal

_SCAN_TOKENS = 2**16
_SEAM_TOKENS, _SEAMS_AT_ONCE = 256, 128  # on each side of a cut, for a quote that lies across it


def _repeated(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of examples that share a hash, and for each the first with its hash, sorted by the latter."""
    ordered = np.sort(hashes)
    known = np.unique(ordered[1:][ordered[1:] == ordered[:-1]])
    del ordered
    if not len(known):
        return np.empty(0, np.int64), np.empty(0, np.int64)
    copies = np.flatnonzero(known.take(np.searchsorted(known, hashes), mode="clip") == hashes)
    _, first, which = np.unique(hashes[copies], return_index=True, return_inverse=True)
    originals = copies[first[which]]
    order = np.argsort(originals, kind="stable")
    return copies[order], originals[order]


class _Texts(NamedTuple):
    """Runs of tokens, back to back, to search for quotes."""

    tokens: np.ndarray
    offsets: np.ndarray
    examples: Sequence[int]  # in which each run starts
    spanned: int  # examples that a run has tokens of


def _whole_examples(examples: Examples) -> Iterator[_Texts]:
    offsets, start = examples.copy_of("offsets.bin", "<i8"), 0
    while start < len(examples):
        end = min(max(int(np.searchsorted(offsets, offsets[start] + _SCAN_TOKENS)), start + 1), len(examples))
        tokens = examples.copy_of("tokens.bin", examples.dtype, offsets[start], offsets[end])
        yield _Texts(tokens, offsets[start : end + 1] - offsets[start], range(start, end), 1)
        start = end


def _seams(examples: Examples) -> Iterator[_Texts]:
    """Yield the text around each cut between two pieces of a document."""
    cuts = np.flatnonzero(np.diff(examples.rows) == 0).tolist() if SPLIT in examples.manifest.notes else []
    for start in range(0, len(cuts), _SEAMS_AT_ONCE):
        batch, seams = cuts[start : start + _SEAMS_AT_ONCE], []
        for i in batch:
            bounds = examples.offsets[i : i + 3]
            both = examples.copy_of("tokens.bin", examples.dtype, bounds[0], bounds[2])
            before, after = np.split(both, [bounds[1] - bounds[0]])
            # What opens both pieces is the start token or the template, and no text of the document's.
            opening = int(np.append(before[: len(after)] != after[: len(before)], True).argmax())
            seams.append(np.append(before[-_SEAM_TOKENS:], after[opening : opening + _SEAM_TOKENS]))
        yield _Texts(np.concatenate(seams), np.cumsum([0, *map(len, seams)]), batch, 2)


class Corpus:
    """A table of all sources' examples, indexed from 0 across sources. Cleaning sets an example's `kept` to False.

    It holds 24 bytes for each example in memory, and reads tokens from disk when it needs them.
    """

    def __init__(self, sources: dict[str, Examples]) -> None:
        self.names, self.examples = list(sources), list(sources.values())
        counts = [len(examples) for examples in self.examples]
        self.firsts = np.cumsum([0, *counts])
        self.source = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
        lengths = (np.diff(each.copy_of("offsets.bin", "<i8")).astype(np.int32) for each in self.examples)
        self.length = np.concatenate([np.empty(0, np.int32), *lengths])
        self.hash = self._column("hashes.bin")
        self._copies, originals = _repeated(self.hash)
        self.group = self.own_groups()
        self.group[self._copies] = self.group[originals]
        self.is_rejected = np.zeros(len(self.source), bool)  # the second half of a pair, which shares the first's fate
        for first, examples in zip(self.firsts, self.examples, strict=False):
            self.is_rejected[first + 1 : first + len(examples) : 2] = bool(examples.manifest.has_pairs)
        self.group[self.is_rejected] = self.group[np.flatnonzero(self.is_rejected) - 1]
        self.kept = np.ones(len(self.source), bool)
        self.truncated = np.zeros(len(self.source), bool)
        self.removed: list[Removal] = []
        self.dropped_tokens = {name: Counter[str]() for name in self.names}  # by reason

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([np.empty(0, np.uint64), *(each.copy_of(name, "<u8") for each in self.examples)])

    def number(self, i: int) -> int:
        """Return example i's index within its own source."""
        return int(i - self.firsts[self.source[i]])

    def example_at(self, i: int) -> Example:
        """Read example i from its source."""
        return self.examples[self.source[i]][self.number(i)]

    def place(self, i: int) -> tuple[str, int]:
        """Return the name of example i's source, and its row there."""
        return self.names[self.source[i]], int(self.examples[self.source[i]].rows[self.number(i)])

    def remove(self, i: int, reason: str, detail: str) -> None:
        """Leave example i out of the pack, and record why. The other half of a pair goes with it."""
        if self.kept[i]:
            self.kept[i] = False
            source, row = self.place(i)
            self.removed.append(Removal(source, self.number(i), row, reason, detail, int(self.length[i])))
            self.dropped_tokens[source][reason] += int(self.length[i])
            if (other := self.other_half(i)) is not None:
                self.remove(other, OTHER_HALF, reason)

    def other_half(self, i: int) -> int | None:
        """Return the other example of i's preference pair, or None if it is in no pair."""
        if not self.examples[self.source[i]].manifest.has_pairs:
            return None
        return i - 1 if self.is_rejected[i] else i + 1

    def removed_by_source(self) -> dict[str, dict[str, int]]:
        """Count the removed examples of each source by reason."""
        counts = Counter((removal.source, removal.reason) for removal in self.removed)
        return {name: {reason: n for (source, reason), n in counts.items() if source == name} for name in self.names}

    def keep_from_training(self, held_out: np.ndarray) -> None:
        """Remove every other example that shares its tokens, its context or its prompt with a `held_out` one."""
        for keys in (self.hash, self.own_groups()):
            known, firsts = np.unique(keys[held_out], return_index=True)
            firsts = np.flatnonzero(held_out)[firsts]
            for i in np.flatnonzero(~held_out & np.isin(keys, known)).tolist():
                source, row = self.place(firsts[np.searchsorted(known, keys[i])])
                self.remove(i, "in the validation set", f"as {source} row {row}")

    def own_groups(self) -> np.ndarray:
        """Return each example's group as `format` stored it, before copies were put into their original's group."""
        return self._column("groups.bin")

    def deduplicate(self, wanted: np.ndarray) -> list[int]:
        """Keep the first of the examples that have the same tokens and the same mask, among those `wanted`.

        A pair is a copy only of a pair with both its answers. Return the chosen answers that are copies by themselves.
        """
        seen: dict[bytes, int] = {}
        current, repeated = None, []
        for i in self._copies[(wanted & self.kept & ~self.is_rejected)[self._copies]].tolist():
            if self.hash[i] != current:
                seen, current = {}, self.hash[i]
            halves = (self.example_at(each) for each in (i, self.other_half(i)) if each is not None)
            contents = [half.tokens.tobytes() + half.mask.tobytes() for half in halves]
            if (first := seen.setdefault(b"".join(contents), i)) != i:
                source, row = self.place(first)
                self.remove(i, "duplicate", f"of {source} row {row}")
            elif seen.setdefault(contents[0], i) != i:
                repeated.append(i)
        return repeated

    def decontaminate(
        self, matcher: QuoteFinder, tasks: list[str], tokenizer: Tokenizer, sources: Container[str]
    ) -> None:
        """Remove each example of these sources that quotes a task's item, alone or with its document's next piece."""
        for name, first, examples in zip(self.names, self.firsts, self.examples, strict=False):
            for texts in chain(_whole_examples(examples), _seams(examples)) if name in sources else ():
                data, starts = tokenizer.decode_flat(texts.tokens)
                for text, (task, item) in sorted(matcher.find(data, starts[texts.offsets]).items()):
                    for i in range(texts.examples[text], texts.examples[text] + texts.spanned):
                        self.remove(first + i, "contaminated", f"quotes item {item + 1} of task {tasks[task]}")

    def limit(self, settings: PackConfig) -> None:
        """Drop or truncate examples that are longer than `seq_len`. A prefix keeps its teacher distributions."""
        for i in np.flatnonzero(self.kept & (self.length > settings.seq_len)).tolist():
            if not self.kept[i]:  # with the other half of its pair
                continue
            if settings.overlong == "error":
                source, row = self.place(i)
                raise KilnError(
                    f"sources.{source}: row {row} has {self.length[i]:,} tokens, which is past pack.seq_len "
                    f"({settings.seq_len}). Raise it, or set pack.overlong to drop or truncate."
                )
            if settings.overlong == "drop":
                self.remove(i, "longer than pack.seq_len", f"{self.length[i]:,} tokens")
            elif self.example_at(i).mask[: settings.seq_len].any():
                self.dropped_tokens[self.names[self.source[i]]][TRUNCATED] += int(self.length[i]) - settings.seq_len
                self.length[i], self.truncated[i] = settings.seq_len, True
            else:
                self.remove(i, "no target left after truncating", f"{self.length[i]:,} tokens")


def seeded_order(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return an order of the keys that looks random, and depends only on the keys and the seed."""
    salt = scramble(np.array([seed + 1], np.uint64))
    return np.argsort(scramble(keys.astype(np.uint64) + salt), kind="stable")


def shuffled(count: int, seed: int) -> np.ndarray:
    """Return `seeded_order` of the numbers below `count`, with less time and memory."""
    keys = np.arange(count, dtype=np.uint64)
    keys += scramble(np.array([seed + 1], np.uint64))
    keys = scramble(keys)
    return np.argsort(keys)


def in_validation(corpus: Corpus, fraction: float) -> np.ndarray:
    """Say which examples are held out. Only content decides, so neither new rows nor another seed move one."""
    return corpus.group < np.uint64(int(fraction * 2**64))


def mix_sources(corpus: Corpus, available: np.ndarray, shares: list[MixConfig], seed: int) -> np.ndarray:
    """Return the training examples with repeats: whole passes over each source, then a seeded part of one more."""
    chosen = [np.empty(0, np.int64)]
    for source, share in enumerate(shares):
        pool = np.flatnonzero(available & (corpus.source == source))
        if total := int(corpus.length[pool].sum()):
            passes, rest = divmod(share.tokens or round(total * (1 if share.weight is None else share.weight)), total)
            drawn = pool[seeded_order(corpus.hash[pool], seed)] if rest else pool[:0]
            chosen += [np.tile(pool, passes), np.sort(drawn[np.cumsum(corpus.length[drawn]) <= rest])]
    return np.concatenate(chosen)

"""Turn a teacher's distributions into distributions over another vocabulary, by byte-prefix marginalisation.

The method is that of arXiv 2607.22334, applied to the stored top k. For each of the student's targets:

1. Take the distribution of the teacher's token that covers the target's first byte.
2. If the target starts inside that token, keep the entries that begin with the bytes written so far, cut those bytes
   off, and divide by the sum of the kept entries.
3. If the target runs past that token's end, join the real token to each entry of the next distribution, and multiply
   their probabilities. That distribution's tail stays with the real token. Repeat until the target ends.
4. Give each entry's probability to the longest of the student's tokens that it starts with.

    teacher   Bread .4   Breads .2   Break .3   Cat .1
    student   Br .9   Cat .1,   and after Br:   ead 4/9   eads 2/9   eak 3/9

All targets of a batch go through each step together, and all their entries walk the student's trie together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tokenkiln.distill.entries import Entries, Targets, TeacherRows
from tokenkiln.distill.view import Kind
from tokenkiln.distill.vocabularies import NO_TOKEN

# In step 2 an unknown part of the tail belongs in the divisor, so the tail may be only this share of the kept sum.
_MOST_TAIL = 0.1


class _Pieces:
    """A vocabulary's bytes as arrays. A last, empty piece stands for `NO_TOKEN`."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.lengths = np.array([*map(len, pieces), 0])
        self._starts = np.cumsum(self.lengths) - self.lengths
        self._bytes = np.frombuffer(b"".join(pieces), "u1")

    def byte(self, ids: np.ndarray, at: np.ndarray | int) -> np.ndarray:
        """Return one byte of each token. Past a token's end, the value means nothing."""
        return self._bytes.take(self._starts[ids] + at, mode="clip")


@dataclass(frozen=True)
class _Places:
    """Places in the trie: each a node, and the longest token on the way to that node."""

    nodes: np.ndarray
    longest: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> "_Places":
        return _Places(self.nodes[chosen], self.longest[chosen])


class _Trie:
    """The prefix tree of a vocabulary, whose root is node 0. Of tokens with the same bytes it holds the first given."""

    def __init__(self, pieces: Sequence[bytes], order: Sequence[int]) -> None:
        children: dict[int, int] = {}  # a node * 256 + a byte → a node
        tokens: dict[int, int] = {}
        for token in order:
            node = 0
            for byte in pieces[token]:
                node = children.setdefault(node * 256 + byte, len(children) + 1)
            if node:
                tokens.setdefault(node, token)
        edges = np.fromiter(children, np.int64)  # in the order of the nodes that they lead to
        self._edges, self._children = np.sort(edges), np.argsort(edges) + 1
        self._tokens = np.full(len(edges) + 1, NO_TOKEN)
        self._tokens[list(tokens)] = list(tokens.values())

    @staticmethod
    def roots(count: int) -> _Places:
        """Return this many places at which no byte has been read."""
        return _Places(np.zeros(count, np.int64), np.full(count, NO_TOKEN))

    def walk(self, places: _Places, pieces: _Pieces, ids: np.ndarray, start: np.ndarray, end: np.ndarray) -> _Places:
        """Follow the bytes from `start` to `end` of each of these tokens, for as long as the tree has them."""
        nodes, longest, at = places.nodes.copy(), places.longest.copy(), start.copy()
        active = np.flatnonzero(at < end)
        while len(active):
            edges = nodes[active] * 256 + pieces.byte(ids[active], at[active])
            found = np.minimum(np.searchsorted(self._edges, edges), len(self._edges) - 1)
            exists = self._edges[found] == edges
            active = active[exists]
            nodes[active] = self._children[found[exists]]
            tokens = self._tokens[nodes[active]]
            longest[active] = np.where(tokens == NO_TOKEN, longest[active], tokens)
            at[active] += 1
            active = active[at[active] < end[active]]
        return _Places(nodes, longest)


class BytePrefixes:
    """The marginalisation from one vocabulary to another. Special tokens must be given as empty pieces.

    `ends` maps the teacher's end tokens to the student's. `spare` has the student's ids that spell single bytes, which
    are used only where no ordinary token has the same bytes, or where one is the target.
    """

    def __init__(
        self, student: Sequence[bytes], teacher: Sequence[bytes], ends: dict[int, int], spare: Sequence[int] = ()
    ) -> None:
        self._ours, self._theirs = _Pieces(student), _Pieces(teacher)
        is_spare = set(spare).__contains__
        self._trie = _Trie(student, sorted(range(len(student)), key=is_spare))
        self._is_whitespace = np.array([bool(piece) and not piece.strip(b" \t") for piece in student])
        self._preferred = self._longest_tokens(self._ours)  # for each of the student's ids, the one with its bytes
        self._table = self._longest_tokens(self._theirs)
        self._table[list(ends)] = list(ends.values())

    def _longest_tokens(self, pieces: _Pieces) -> np.ndarray:
        ids = np.arange(len(pieces.lengths))
        return self._trie.walk(_Trie.roots(len(ids)), pieces, ids, np.zeros_like(ids), pieces.lengths).longest

    def __call__(self, rows: TeacherRows, targets: Targets) -> tuple[Entries, np.ndarray]:
        """Return the targets' entries over the student's ids, and each target's `Kind`, which may now be a reason."""
        ids, probs, tail = rows.with_real_token(targets.rows)
        kinds = targets.kinds.copy()
        inside = np.flatnonzero(targets.cuts > 0)
        probs[inside] *= self._begin_alike(ids[inside], rows.real[targets.rows[inside]], targets.cuts[inside])
        kept = probs[inside].sum(1)
        probs[inside] /= np.maximum(kept, np.finfo(float).tiny)[:, None]
        kinds[inside[tail[inside] > _MOST_TAIL * kept]] = Kind.LARGE_TAIL
        kinds[self._is_whitespace[targets.labels]] = Kind.WHITESPACE

        entries = Entries.join(self._entries(rows, targets, ids, probs))
        labels = targets.labels[entries.targets]
        is_label = (entries.ids == self._preferred[labels]) & (entries.ids != NO_TOKEN)
        return Entries(entries.targets, np.where(is_label, labels, entries.ids), entries.probs), kinds

    def _begin_alike(self, ids: np.ndarray, real: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Say for each entry whether it begins with the first `cuts` bytes of its distribution's real token."""
        alike = self._theirs.lengths[ids] >= cuts[:, None]
        for at in range(cuts.max(initial=0)):
            some = np.flatnonzero(cuts > at)
            alike[some] &= self._theirs.byte(ids[some], at) == self._theirs.byte(real[some], at)[:, None]
        return alike

    def _entries(self, rows: TeacherRows, targets: Targets, ids: np.ndarray, probs: np.ndarray) -> Iterator[Entries]:
        """Take steps 3 and 4: yield the targets' entries from their first distributions, and from later ones."""
        active, at, cuts = np.arange(len(targets)), targets.rows, np.maximum(targets.cuts, 0)
        lead = np.maximum(-targets.cuts, 0)
        places = self._trie.walk(_Trie.roots(len(active)), self._ours, targets.labels, np.zeros_like(lead), lead)
        left = np.where(targets.kinds == Kind.END, 0, self._ours.lengths[targets.labels] - lead)  # in bytes
        # End tokens count only before the target's first byte, and most targets start where the teacher's token does.
        tokens = targets.with_own_terminator(ids, self._table[ids], rows.real[at])
        needs_walk = (targets.cuts != 0)[:, None] & (self._theirs.lengths[ids] > 0)
        while len(active):
            real = rows.real[at]
            left = left - (self._theirs.lengths[real] - cuts)
            goes_on, is_real = left > 0, ids == real[:, None]
            of, column = np.nonzero(needs_walk & (probs > 0))
            walked = ids[of, column]
            ends = self._theirs.lengths[walked]
            tokens[of, column] = self._trie.walk(places[of], self._theirs, walked, cuts[of], ends).longest
            yield Entries.from_matrices(active, tokens, np.where(is_real & goes_on[:, None], 0, probs))

            on = np.flatnonzero(goes_on)
            reached = (probs[on] * is_real[on]).sum(1)
            places = self._trie.walk(places[on], self._theirs, real[on], cuts[on], self._theirs.lengths[real[on]])
            active, at, left, cuts = active[on], at[on] + 1, left[on], np.zeros(len(on), np.int64)
            ids, probs, tail = rows.with_real_token(at)
            probs *= reached[:, None]
            yield Entries(active, places.longest, reached * tail)
            tokens, needs_walk = np.full(ids.shape, NO_TOKEN), np.ones(ids.shape, bool)

"""The arrays that a projection works on: the teacher's distributions, the student's targets, and their entries."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tokenkiln.distill.view import Kind
from tokenkiln.distill.vocabularies import NO_TOKEN


@dataclass(frozen=True)
class TeacherRows:
    """Distributions over the teacher's own tokens, in the order of its text."""

    ids: np.ndarray  # [rows, k]
    logprobs: np.ndarray  # -inf fills a short distribution
    real: np.ndarray  # the token that stands there
    actual: np.ndarray  # its log-probability at temperature 1, or NaN if that is not known
    is_complete: bool = False  # each holds the whole vocabulary, so what it lacks of 1 is only rounding

    def with_real_token(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return some distributions' ids, probabilities and tails. A last column has the real token if they lack it."""
        ids, real = self.ids[chosen], self.real[chosen]
        probs = np.exp(self.logprobs[chosen], dtype=float)
        is_stored = ((ids == real[:, None]) & (probs > 0)).any(1)
        added = np.where(is_stored, 0, np.nan_to_num(np.exp(self.actual[chosen], dtype=float)))
        ids, probs = np.column_stack([ids, real]), np.column_stack([probs, added])
        total = probs.sum(1)
        probs /= np.maximum(total, 1)[:, None]  # rounding for storage can leave a sum above 1
        return ids, probs, np.zeros(len(ids)) if self.is_complete else np.maximum(1 - total, 0)


@dataclass(frozen=True)
class Targets:
    """Some of the student's targets, with the fields of their links. `rows` counts through a `TeacherRows`."""

    labels: np.ndarray
    rows: np.ndarray
    cuts: np.ndarray
    kinds: np.ndarray
    is_special: np.ndarray  # the teacher's real token there is markup

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, chosen: np.ndarray) -> "Targets":
        return Targets(
            self.labels[chosen], self.rows[chosen], self.cuts[chosen], self.kinds[chosen], self.is_special[chosen]
        )

    def with_own_terminator(self, ids: np.ndarray, tokens: np.ndarray, real: np.ndarray) -> np.ndarray:
        """Where both turns end, give the teacher's terminator, and all that is merged with it, to the target.

        `tokens` has the student's id for each of the teacher's `ids`. This matters where only one of the two templates
        has a terminator of its own for calls.
        """
        ending = np.flatnonzero((self.kinds == Kind.END) & self.is_special)
        is_real = ids[ending] == real[ending, None]
        merged = np.where(is_real, tokens[ending], NO_TOKEN).max(1, keepdims=True, initial=NO_TOKEN)
        is_end = is_real | ((tokens[ending] == merged) & (merged != NO_TOKEN))
        tokens[ending] = np.where(is_end, self.labels[ending, None], tokens[ending])
        return tokens


@dataclass(frozen=True)
class Entries:
    """Probabilities of the student's ids, each for one target, in any order. An id may come several times."""

    targets: np.ndarray
    ids: np.ndarray
    probs: np.ndarray

    @classmethod
    def from_matrices(cls, targets: np.ndarray, ids: np.ndarray, probs: np.ndarray) -> "Entries":
        """Take a row of ids and a row of probabilities for each target."""
        return cls(np.repeat(targets, ids.shape[1]), ids.ravel(), probs.ravel())

    @classmethod
    def join(cls, parts: Iterable["Entries"]) -> "Entries":
        """Put several sets of entries together."""
        columns = zip(*((part.targets, part.ids, part.probs) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def summed(self) -> "Entries":
        """Add up each id's entries for a target, and leave out those that belong to the tail. Ids then rise."""
        kept = (self.ids != NO_TOKEN) & (self.probs > 0)
        keys, places = np.unique(self.targets[kept] << 32 | self.ids[kept], return_inverse=True)
        return Entries(keys >> 32, keys & 0xFFFFFFFF, np.bincount(places, self.probs[kept], len(keys)))

    def mass_of(self, labels: np.ndarray) -> np.ndarray:
        """Return the probability of each target's own label."""
        own = self.ids == labels[self.targets]
        return np.bincount(self.targets[own], self.probs[own], len(labels))

    def ranked(self, count: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the likeliest of `summed` entries as ids and log-probabilities of [count, width], filled with -1."""
        surprisal = np.abs(np.log(np.minimum(self.probs, 1))).astype(np.float32)
        # Positive floats are ordered as their bits are, so one sort orders by target and by probability.
        order = np.argsort(self.targets << 32 | surprisal.view(np.uint32), kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(self.targets, np.arange(count))[self.targets]
        order, ranks = order[ranks < width], ranks[ranks < width]
        ids, logprobs = np.full((count, width), NO_TOKEN, np.int32), np.full((count, width), -np.inf, np.float32)
        ids[self.targets[order], ranks], logprobs[self.targets[order], ranks] = self.ids[order], -surprisal[order]
        return ids, logprobs

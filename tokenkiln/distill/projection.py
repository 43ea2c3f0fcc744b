"""Turn a teacher's own distributions into one for each of the student's targets, over the student's ids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.distill.byte_prefix import BytePrefixes
from tokenkiln.distill.entries import Entries, Targets, TeacherRows
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.distill.view import Kind, has_row
from tokenkiln.distill.vocabularies import NO_TOKEN, VocabularyPair
from tokenkiln.preparation.records import Examples

_ENTRIES_AT_ONCE = 2**16


@dataclass(frozen=True)
class Projected:
    """A distribution for each of some targets. One whose `Kind` is a reason has no entries, and NaN as `actual`."""

    ids: np.ndarray  # [targets, width], with -1 for no entry
    logprobs: np.ndarray
    actual: np.ndarray
    kinds: np.ndarray

    @classmethod
    def empty(cls, kinds: np.ndarray, width: int) -> "Projected":
        """Make distributions without entries."""
        shape = len(kinds), width
        ids, logprobs = np.full(shape, NO_TOKEN, np.int32), np.full(shape, -np.inf, np.float32)
        return cls(ids, logprobs, np.full(len(kinds), np.nan, np.float32), kinds.copy())

    def fill(self, chosen: np.ndarray, part: "Projected") -> None:
        """Take the distributions of the chosen targets from `part`."""
        self.kinds[chosen], is_sound = part.kinds, part.kinds < Kind.MARKUP
        for name in ("ids", "logprobs", "actual"):
            getattr(self, name)[chosen[is_sound]] = getattr(part, name)[is_sound]


class Projector:
    """The projection between a pair of vocabularies. A distribution has up to `width` of the first `vocab_size` ids."""

    def __init__(self, pair: VocabularyPair, vocab_size: int, width: int, temperature: float = 1.0) -> None:
        self.pair, self._vocab_size, self._width, self._temperature = pair, vocab_size, width, temperature

    @cached_property
    def _byte_prefixes(self) -> BytePrefixes:
        student, teacher = self.pair.student.tokenizer, self.pair.teacher.tokenizer
        ends = {end: token for end, token in self.pair.ends.items() if token < self._vocab_size}
        return BytePrefixes(_text_pieces(student), _text_pieces(teacher), ends, student.byte_tokens)

    @cached_property
    def _to_student(self) -> np.ndarray:
        return np.where(self.pair.to_student < self._vocab_size, self.pair.to_student, NO_TOKEN)

    def project_links(
        self, own: TeacherLogits, sequences: Examples, links: np.ndarray, labels: np.ndarray
    ) -> tuple[Projected, np.ndarray | None]:
        """Project the targets with these links and labels. Return each one's log-sum-exp too, if the teacher has it.

        `own` has the teacher's distributions for its `sequences`.
        """
        linked, logsumexp = np.flatnonzero(has_row(links)), np.zeros(len(links), np.float32)
        projected = Projected.empty(links["kind"], self._width)
        if not len(linked):
            return projected, logsumexp
        needed, places = np.unique(links["sequence"][linked], return_inverse=True)
        rows, firsts, own_logsumexp = _read_rows(
            own, sequences, needed.tolist(), self.pair.teacher.tokenizer.vocab_size
        )
        at = firsts[places] + links["row"][linked]
        is_special = np.isin(rows.real[at], list(self.pair.teacher.tokenizer.markup))
        cuts, kinds = links["cut"][linked].astype(np.int64), links["kind"][linked]
        projected.fill(
            linked, self.project(rows, Targets(labels[linked].astype(np.int64), at, cuts, kinds, is_special))
        )
        if own_logsumexp is None:
            return projected, None
        logsumexp[linked] = own_logsumexp[at]
        return projected, logsumexp

    def project(self, rows: TeacherRows, targets: Targets) -> Projected:
        """Return the targets' distributions, working on a bounded number at a time."""
        projected, step = Projected.empty(targets.kinds, self._width), max(1, _ENTRIES_AT_ONCE // rows.ids.shape[1])
        project_some = self._by_ids if self.pair.shares_ids else self._by_bytes
        for start in range(0, len(targets), step):
            chosen = np.arange(start, min(start + step, len(targets)))
            projected.fill(chosen, project_some(rows, targets[chosen]))
        return projected

    def _by_bytes(self, rows: TeacherRows, targets: Targets) -> Projected:
        entries, kinds = self._byte_prefixes(rows, targets)
        entries = entries.summed()
        return _projected(*entries.ranked(len(targets), self._width), entries.mass_of(targets.labels), kinds)

    def _by_ids(self, rows: TeacherRows, targets: Targets) -> Projected:
        """Merge the end tokens, and rename any markup. Most distributions have neither, and keep their very values."""
        ids, logprobs, real = rows.ids[targets.rows], rows.logprobs[targets.rows], rows.real[targets.rows]
        own = np.column_stack([ids, real])
        tokens = targets.with_own_terminator(own, self._to_student[own], real)
        is_entry, n = logprobs > -np.inf, min(self._width, ids.shape[1])
        projected = Projected.empty(targets.kinds, self._width)
        projected.ids[:, :n], projected.logprobs[:, :n] = np.where(is_entry, ids, NO_TOKEN)[:, :n], logprobs[:, :n]
        projected.actual[:] = rows.actual[targets.rows]

        changed = np.flatnonzero(((tokens[:, :-1] != ids) & is_entry).any(1) | (real != targets.labels))
        ids, tokens, real, labels = ids[changed], tokens[changed], real[changed], targets.labels[changed]
        probs, actual = np.exp(logprobs[changed], dtype=float), np.exp(projected.actual[changed], dtype=float)
        of_real = (probs * (ids == real[:, None])).sum(1)
        others = probs * ((tokens[:, :-1] == labels[:, None]) & (ids != real[:, None]))
        if self._temperature != 1:  # `actual` is at temperature 1, which only the ratio to the real token leads to
            ratios = np.divide(others, of_real[:, None], out=np.zeros_like(others), where=of_real[:, None] > 0)
            others = actual[:, None] * ratios**self._temperature
        mass = np.where(np.isnan(actual), of_real, actual) * (tokens[:, -1] == labels) + others.sum(1)
        entries = Entries.from_matrices(np.arange(len(changed)), tokens[:, :-1], probs).summed()
        merged = _projected(*entries.ranked(len(changed), self._width), mass, targets.kinds[changed])
        projected.fill(changed, merged)
        return projected


def _projected(ids: np.ndarray, logprobs: np.ndarray, mass: np.ndarray, kinds: np.ndarray) -> Projected:
    """Combine ranked entries with the labels' probabilities. A distribution that rules its label out is not sound."""
    is_impossible = (kinds < Kind.MARKUP) & ~((mass > 0) & (ids[:, 0] != NO_TOKEN))
    actual = np.log(np.minimum(mass, 1), out=np.full(len(mass), np.nan), where=mass > 0)
    return Projected(ids, logprobs, actual, np.where(is_impossible, np.uint8(Kind.NO_MASS), kinds))


def _text_pieces(tokenizer: Tokenizer) -> list[bytes]:
    """Return each id's bytes. A special token has none, or <|im_end|> would feed the student's `<`."""
    return [b"" if token in tokenizer.control_ids else piece for token, piece in enumerate(tokenizer.pieces)]


def _read_rows(
    own: TeacherLogits, sequences: Examples, needed: Sequence[int], vocab_size: int
) -> tuple[TeacherRows, np.ndarray, np.ndarray | None]:
    """Return some sequences' distributions, the index of each sequence's first, and their log-sum-exps if stored."""
    stored, width = [own[index] for index in needed], own.manifest.top_k
    ids, logprobs = map(np.concatenate, zip(*(each.dense(width) for each in stored), strict=True))
    real = np.concatenate([sequence.tokens[sequence.mask == 1] for sequence in map(sequences.__getitem__, needed)])
    actual = np.concatenate([np.full(len(each), np.nan) if each.actual is None else each.actual for each in stored])
    rows = TeacherRows(ids, logprobs, real.astype(np.int64), actual, width >= vocab_size)
    sums = [each.logsumexp for each in stored if each.logsumexp is not None]
    return rows, np.cumsum([0, *map(len, stored)]), np.concatenate(sums) if len(sums) == len(stored) else None

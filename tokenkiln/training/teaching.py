"""Work out what a teacher's stored distributions can teach: which targets they cover, and which tokens they miss.

A base model has never seen `<|im_end|>` or `<think>`, and expects a newline in their place. A student that is pulled
halfway to that distribution ends only half of its turns. So a control token is taught only by a teacher that expects
it, and is otherwise learnt from its label alone.
"""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.preparation.records import SPLITS, PackedData

_EXAMPLES = 500  # of each source, from its first shards
_LEAST_SHARE_OF_ENDS = 0.1  # a token that ends this share of a source's examples is a terminator
_ENTRIES_AT_ONCE = 4096


def taught_share(data: PackedData, teachers: Mapping[int, TeacherLogits], split: str = "train") -> float:
    """Return the share of a split's targets that have a teacher distribution. `teachers` go by their sources."""
    index, mask = data.index(split), data.mask(split)
    each = [teachers.get(source) for source in range(len(data.manifest.sources))]
    is_covered = index["example"] < np.array([len(teacher or ()) for teacher in each])[index["source"]]
    has_gaps = is_covered & np.array([bool(own and own.manifest.without_row) for own in each])[index["source"]]
    if (is_covered.all() and not has_gaps.any()) or not is_covered.any():
        return float(is_covered.any())
    taught = total = 0
    for first in range(0, len(index), _ENTRIES_AT_ONCE):
        part = slice(first, first + _ENTRIES_AT_ONCE)
        starts, end = index["start"][part], index["start"][part][-1] + index["length"][part][-1]
        targets = np.add.reduceat(mask[starts[0] : end], starts - starts[0], dtype=np.int64)
        taught, total = taught + int(targets[is_covered[part]].sum()), total + int(targets.sum())
        for (source, example, _, _), count in zip(index[part][has_gaps[part]], targets[has_gaps[part]], strict=True):
            taught -= int((teachers[source].counts(example)[:count] == 0).sum())  # it may have been truncated
    return taught / max(total, 1)


def unexpected_tokens(
    data: PackedData, teachers: Mapping[int, TeacherLogits], markup: Collection[int]
) -> dict[int, dict[int, bool]]:
    """Return for each source the control tokens that its teacher does not expect, on all that it teaches."""
    by_teacher: dict[str, dict[int, TeacherLogits]] = {}  # by its weights and settings, whatever it is called
    for source, teacher in teachers.items():
        if len(teacher):
            by_teacher.setdefault(teacher.own.manifest.salt, {})[source] = teacher
    found = [(own, _unexpected_by_one(data, own, markup)) for own in by_teacher.values()]
    return {source: tokens for own, tokens in found for source in own}


def _unexpected_by_one(
    data: PackedData, teachers: Mapping[int, TeacherLogits], markup: Collection[int]
) -> dict[int, bool]:
    """Return the ids of the control tokens that a teacher does not expect, each with whether the sample holds it.

    The control tokens are `markup` and those that end the examples. One is expected if, where it is the target, the
    teacher gives it a probability like that of its other targets. The bound is loose for a teacher that is unsure of
    everything, since its figure for one token is mostly chance.
    """
    controls, labels, probs = set(markup), [], []
    for source, teacher in teachers.items():
        ends = []
        for own_labels, own_probs, last in _sample(data, source, teacher):
            labels.append(own_labels)
            probs.append(own_probs)
            ends.append(last)
        controls |= {token for token in set(ends) if ends.count(token) >= _LEAST_SHARE_OF_ENDS * len(ends)}
    if not labels:
        return {}
    all_labels, all_probs = np.concatenate(labels), np.concatenate(probs)
    is_control = np.isin(all_labels, list(controls))
    usual = 1.0 if is_control.all() else float(all_probs[~is_control].mean())
    least = max(usual / 2 - 0.05, usual / 100)
    seen = set(all_labels[is_control].tolist())
    expected = {token for token in seen if all_probs[all_labels == token].mean() >= least}
    return {token: token in seen for token in sorted(controls - expected)}


def _sample(data: PackedData, source: int, teacher: TeacherLogits) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield the taught targets of a source's first examples, their probabilities, and each example's last target."""
    covered = []
    for split in SPLITS:
        index = data.index(split)
        entries = index[(index["source"] == source) & (index["example"] < len(teacher))]
        firsts = np.unique(entries["example"], return_index=True)[1][:_EXAMPLES]  # a weight may repeat an example
        covered += [(example, split, start, length) for _, example, start, length in entries[firsts].tolist()]
    for example, split, start, length in sorted(covered)[:_EXAMPLES]:
        mask, stored = data.mask(split)[start : start + length], teacher[example]
        tokens, places = data.tokens(split)[start : start + length], np.flatnonzero(mask)
        labels, rows = tokens[places], teacher.row_positions(mask).searchsorted(places)
        labels, rows = labels[stored.counts[rows] > 0], rows[stored.counts[rows] > 0]
        if stored.actual is not None and not np.isnan(stored.actual[rows]).any():
            probs = np.exp(stored.actual[rows])
        else:
            ids, logprobs = stored.dense(teacher.manifest.top_k)
            probs = (np.exp(logprobs[rows]) * (ids[rows] == labels[:, None])).sum(1)
        if len(labels):
            yield labels, probs, int(tokens[places[-1]])

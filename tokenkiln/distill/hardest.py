"""Rank examples by how unlikely a teacher finds them, which is how bad rows are found."""

import heapq
from collections.abc import Iterator, Mapping

import numpy as np

from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.preparation.records import Examples


def hardest_first(
    covered: Mapping[str, TeacherLogits], sources: Mapping[str, Examples]
) -> Iterator[tuple[float, str, int]]:
    """Yield a teacher's mean loss, the source and the index of each example. A pair's rejected answer is left out."""

    def ranked(source: str) -> Iterator[tuple[float, str, int]]:
        losses = covered[source].losses()
        for index in np.argsort(-losses, kind="stable").tolist():
            if not (np.isnan(losses[index]) or sources[source][index].is_rejected):
                yield float(losses[index]), source, index

    return heapq.merge(
        *(ranked(source) for source in sorted(covered) if len(covered[source])), key=lambda each: -each[0]
    )

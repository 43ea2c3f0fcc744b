"""Holds each sample from the moment that it is finished, and finds those that were written before, under any name."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from tokenkiln.artifacts.earlier import earlier_results
from tokenkiln.artifacts.generated import ANSWERS, Answer, GeneratedManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.engines.journal import read_journal
from tokenkiln.rows.answered import read_answered


def is_usable(answer: Answer, limit: int) -> bool:
    """A sample's random numbers do not depend on the limit, so only one that a lower limit cut off is written again."""
    return answer.ended != "too_long" and (answer.ended != "max_new_tokens" or answer.tokens >= limit)


class Finder:
    def __init__(self, site: Site, source: str, writer: str) -> None:
        self._site, self._source, self._writer = site, source, writer
        self.earlier: list[GeneratedManifest] = []  # of the same model

    def answers(self, wanted: set[str], limit: int, remote: bool) -> Iterator[Answer]:
        """Takes each key out of `wanted` as it gives its answer, and looks no further once none is left."""
        found = self._all(remote)
        while wanted and (answer := next(found, None)):
            if answer.key in wanted and is_usable(answer, limit):
                wanted.remove(answer.key)
                yield answer

    def _all(self, remote: bool) -> Iterator[Answer]:
        for journal in sorted(self._site.work.glob("resume/generate-*.jsonl")):
            yield from (answer for _, answer in read_journal(journal, Answer))
        read = set()
        for earlier in earlier_results(self._site, ("generated", self._source), GeneratedManifest, remote):
            manifest = earlier.manifest
            if manifest.writer != self._writer or manifest.checksum in read:
                continue
            with tempfile.TemporaryDirectory(dir=self._site.work) as folder:
                if earlier.fetch(ANSWERS, copy := Path(folder) / ANSWERS):
                    read.add(manifest.checksum)
                    self.earlier.append(manifest)
                    with copy.open("rb") as lines:
                        for line in lines:
                            for question in read_answered(line).questions:
                                yield from question.answers

"""Holds each sample from the moment that it is finished, and finds those that were written before, under any name."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
from xxhash import xxh3_64_hexdigest

from tokenkiln.artifacts.earlier import earlier_results
from tokenkiln.artifacts.generated import ANSWERS, Answer, GeneratedManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.engines.base import Setup
from tokenkiln.rows.answered import read_answered, to_line
from tokenkiln.rows.values import parse
from tokenkiln.util.files import read_remembered, write_atomic


def _answers_in(journal: Path) -> Iterator[tuple[int, Answer]]:
    """Each with the place of its line. One that a kill cut short fails its checksum."""
    place = 0
    with journal.open("rb") as lines:
        for line in lines:
            checksum, _, content = line.rstrip(b"\n").partition(b" ")
            if checksum == xxh3_64_hexdigest(content).encode():
                yield place, msgspec.convert(parse(content), Answer)
            place += len(line)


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
            yield from (answer for _, answer in _answers_in(journal))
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


class AnswerJournal:
    """Only each sample's place is held in memory."""

    def __init__(self, site: Site, source: str, limit: int) -> None:
        self._path = site.work / "resume" / f"generate-{source}.jsonl"
        self._setup_file = self._path.with_suffix(".setup.json")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b")
        self._limit = limit
        self.places: dict[str, int] = {}
        self.out_of_room: dict[str, int] = {}  # each sample that a context cut off → its `max_length`
        for place, answer in _answers_in(self._path):
            if is_usable(answer, limit):
                self._index(answer, place)
        self.setup = read_remembered(self._setup_file, Setup)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, answer: Answer) -> None:
        content = to_line(answer)
        # The newline comes first, so that a line which a kill cut short cannot spoil the next one.
        self._index(answer, self._file.seek(0, os.SEEK_END) + 1)
        self._file.write(b"\n%b %b" % (xxh3_64_hexdigest(content).encode(), content))
        self._file.flush()

    def _index(self, answer: Answer, place: int) -> None:
        self.places[answer.key] = place
        self.out_of_room.pop(answer.key, None)
        if answer.ended == "context" and answer.tokens < self._limit:
            self.out_of_room[answer.key] = answer.max_length

    def __getitem__(self, key: str) -> Answer:
        self._file.seek(self.places[key])
        return msgspec.convert(parse(self._file.readline().partition(b" ")[2]), Answer)

    def note_setup(self, setup: Setup) -> None:
        if setup != self.setup:
            self.setup = setup
            write_atomic(self._setup_file, msgspec.json.encode(setup))

    def remove(self) -> None:
        self._path.unlink()
        self._setup_file.unlink(missing_ok=True)

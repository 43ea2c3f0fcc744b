"""Keep each result of a model on disk from the moment that it is finished, so that a killed stage can resume.

A journal is a file with a line for each record: a checksum, a space and the record as JSON. It is only appended to.
"""

import json
import os
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Generic, Self, TypeVar

import msgspec
from xxhash import xxh3_64_hexdigest

from tokenkiln.core.files import read_cached_json, to_json, write_atomic
from tokenkiln.core.json_values import serialize_record
from tokenkiln.models.engine import Probe, Setup
from tokenkiln.models.versions import Versions, combine_versions


class Keyed(msgspec.Struct, kw_only=True):
    """The base of a journal's records."""

    key: str

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Read a record back from its line."""
        return msgspec.convert(json.loads(content), cls)


Record = TypeVar("Record", bound=Keyed)
Input = TypeVar("Input")


def read_journal(path: Path, kind: type[Record]) -> Iterator[tuple[int, Record]]:
    """Yield each record with its offset in the file. A line that a kill cut short fails its checksum."""
    offset = 0
    with path.open("rb") as lines:
        for line in lines:
            checksum, _, content = line.rstrip(b"\n").partition(b" ")
            if checksum == xxh3_64_hexdigest(content).encode():
                yield offset, kind.from_json(content)
            offset += len(line)


class Journal(Generic[Record]):
    """Records by key, and the setup of the engine that made them. Only each record's offset is held in memory."""

    def __init__(self, path: Path, kind: type[Record], is_usable: Callable[[Record], bool] = lambda _: True) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._kind, self._setup_file = path, kind, path.with_suffix(".setup.json")
        self._file = path.open("a+b")
        self._offsets = {record.key: offset for offset, record in read_journal(path, kind) if is_usable(record)}
        self.setup = read_cached_json(self._setup_file, Setup) if self._offsets else None
        self._libraries_file = path.with_suffix(".libraries.json")
        self.libraries = (read_cached_json(self._libraries_file, Versions) if self._offsets else None) or {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, key: str) -> bool:
        return key in self._offsets

    def __getitem__(self, key: str) -> Record:
        self._file.seek(self._offsets[key])
        return self._kind.from_json(self._file.readline().partition(b" ")[2])

    @property
    def probes(self) -> list[Probe]:
        """Return the probe of the server that made the records, if one did. The next server must agree with it."""
        return [self.setup.probe] if self.setup and self.setup.probe else []

    def add(self, record: Record, setup: Setup | None = None) -> None:
        """Append a record. `setup` is that of the engine, if one has just made it."""
        if setup and setup != self.setup:
            self.setup = setup
            write_atomic(self._setup_file, msgspec.json.encode(setup))
            self.note(setup.libraries)
        content = serialize_record(record)
        # The newline comes first, so that a line which a kill cut short cannot spoil the next one.
        self._offsets[record.key] = self._file.seek(0, os.SEEK_END) + 1
        self._file.write(b"\n%b %b" % (xxh3_64_hexdigest(content).encode(), content))
        self._file.flush()

    def take(self, missing: set[str], found: Iterable[Record]) -> None:
        """Add the records with `missing` keys, and remove those keys. `found` is read only while some are missing."""
        records = iter(found)
        while missing and (record := next(records, None)):
            if record.key in missing:
                missing.remove(record.key)
                self.add(record)

    def note(self, libraries: Versions) -> None:
        """Add the versions that computed some of the records."""
        if (combined := combine_versions([self.libraries, libraries])) != self.libraries:
            self.libraries = combined
            write_atomic(self._libraries_file, to_json(combined))

    def remove(self, stored: Container[str] | None = None) -> None:
        """Delete the records once they are safe in an artifact. If that has only the keys `stored`, keep the others."""
        if stored is not None:
            with self._path.open("rb") as file:
                others = []
                for offset, record in read_journal(self._path, self._kind):
                    if record.key not in stored:
                        file.seek(offset)
                        others.append(file.readline().rstrip(b"\n"))
            if others:
                write_atomic(self._path, b"\n".join(others))
                return
        for path in (self._path, self._setup_file, self._libraries_file):
            path.unlink(missing_ok=True)


def each_once(keyed: Iterable[tuple[str, Input]], missing: set[str]) -> Iterator[tuple[str, Input]]:
    """Yield the first input that has each of the `missing` keys, with its key."""
    left = set(missing)
    for key, given in keyed:
        if key in left:
            left.remove(key)
            yield key, given

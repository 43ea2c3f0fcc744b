"""Holds each finished prediction from the moment that it is made, so that a killed run resumes."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.engines.base import Setup
from tokenkiln.util.files import digest, read_remembered, write_atomic


class Journal:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._setup_file = path, path.with_name(f"{path.name}-setup")
        self.done = dict(self._replay())
        self.setup = read_remembered(self._setup_file, Setup) if self.done else None  # of the engine that made them

    def _replay(self) -> Iterator[tuple[int, Prediction]]:
        if not self._path.exists():
            return
        for line in self._path.read_bytes().splitlines():
            try:
                index, values, check = json.loads(line)
            except (ValueError, TypeError):
                continue  # cut short by the kill
            if check == _check(index, values):
                yield index, msgspec.convert(values, Prediction)

    def note_setup(self, setup: Setup) -> None:
        self.setup = setup
        write_atomic(self._setup_file, msgspec.json.encode(setup))

    @contextmanager
    def adding(self) -> Iterator[Callable[[int, Prediction], None]]:
        def add(index: int, prediction: Prediction) -> None:
            self.done[index] = prediction
            values = msgspec.to_builtins(prediction)
            # The newline comes first, so that a line which a kill cut short cannot spoil the next one.
            file.write(b"\n" + json.dumps([index, values, _check(index, values)]).encode())

        with self._path.open("ab", buffering=0) as file:
            yield add

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._setup_file.unlink(missing_ok=True)


def _check(index: int, values: object) -> str:
    return digest([index, values])[:16]

"""A raw file in fixed chunks of whole lines. A chunk's examples do not depend on who formats it."""

import gc
import io
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenkiln.stages.format.examples import Formatted, Formatter

CHUNK_BYTES = 2**20


class Chunk(NamedTuple):
    offset: int
    n_bytes: int
    first_row: int

    def read(self, path: Path) -> bytes:
        with path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.n_bytes)


def whole_chunks(path: Path) -> int:
    return path.stat().st_size // CHUNK_BYTES


def chunks_of(path: Path) -> Iterator[Chunk]:
    offset, row = 0, 1
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES) + file.readline():
            yield Chunk(offset, len(data), row)
            offset, row = offset + len(data), row + int(np.count_nonzero(np.frombuffer(data, "u1") == ord("\n")))


def format_chunk(formatter: Formatter, data: bytes, first_row: int) -> Formatted:
    gc.disable()  # a chunk's objects all live until its end, so searching them for garbage is wasted
    try:
        return formatter(io.BytesIO(data).readlines(), first_row)
    finally:
        gc.enable()

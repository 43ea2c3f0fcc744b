"""Spread the formatting of one source over local processes or Ray workers, and return the results in order.

The input is cut into fixed chunks of whole lines, and a chunk's examples do not depend on who formats it. With Ray, the
tokenizer, rows and examples travel through Ray, so no disk is shared.
"""

import gc
import io
import multiprocessing
import os
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.context import RuntimeConfig
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.ray import connected, drive, installed_code, require_same_release
from tokenkiln.core.terminal import counted, say
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import FormatInput
from tokenkiln.preparation.formatter import Formatted, Formatter

CHUNK_BYTES = 2**20

_CHUNKS_FOR_A_WORKER = 8  # below this, starting a process costs more than it saves
_AHEAD = 16  # chunks held in memory for each worker, while an earlier one is awaited

_formatter: Formatter | None = None


class Chunk(NamedTuple):
    """A range of whole lines in a file."""

    offset: int
    n_bytes: int
    first_row: int

    def read(self, path: Path) -> bytes:
        """Return the chunk's bytes."""
        with path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.n_bytes)


def whole_chunks(path: Path) -> int:
    """Return about how many full chunks a file has."""
    return path.stat().st_size // CHUNK_BYTES


def chunks_of(path: Path) -> Iterator[Chunk]:
    """Cut a file into chunks of whole lines."""
    offset, row = 0, 1
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES) + file.readline():
            yield Chunk(offset, len(data), row)
            offset, row = offset + len(data), row + int(np.count_nonzero(np.frombuffer(data, "u1") == ord("\n")))


def format_chunk(formatter: Formatter, data: bytes, first_row: int) -> Formatted:
    """Format the lines in `data`, the first of which is the row `first_row`."""
    gc.disable()  # a chunk's objects all live until its end, so searching them for garbage is wasted
    try:
        return formatter(io.BytesIO(data).readlines(), first_row)
    finally:
        gc.enable()


def _format(formatter: Formatter, path: Path, chunk: Chunk) -> Formatted:
    return format_chunk(formatter, chunk.read(path), chunk.first_row)


def _start_worker(plan: FormatPlan, tokenizer: Path, fast: bool, given: FormatInput) -> None:
    global _formatter
    _formatter = Formatter(plan, Tokenizer(tokenizer, verify=False, fast=fast, cross_check=False), given)
    die_with_parent()


def die_with_parent() -> None:
    """Have this process of a pool end when the stage is killed."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def local_workers(path: Path, asked: int | None) -> int:
    """Return how many processes should share the lines of a file. `asked` is `runtime.workers`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    n_chunks = whole_chunks(path)
    return min(asked or min(cores, n_chunks // _CHUNKS_FOR_A_WORKER), n_chunks)


def _format_in_worker(path: Path, chunk: Chunk) -> Formatted:
    assert _formatter
    return _format(_formatter, path, chunk)


def format_file(
    given: FormatInput, plan: FormatPlan, tokenizer: Path, workers: int | None, fast: bool
) -> Generator[Formatted, None, None]:
    """Format a source on this machine, in several processes if it is large, and yield each chunk's result."""
    path, workers = given.file, local_workers(given.file, workers)
    formatter = Formatter(plan, Tokenizer(tokenizer, fast=fast), given)
    if workers <= 1:
        yield from (_format(formatter, path, chunk) for chunk in chunks_of(path))
        return

    # This process is one of the workers: it takes a chunk itself whenever the others have enough to do.
    # Its chunks are the sample that is checked against the reference tokenizer.
    os.environ.setdefault("RAYON_NUM_THREADS", "1")  # each core has a process already
    spawning = multiprocessing.get_context("spawn")  # a tokenizer's threads would not survive a fork
    pool = ProcessPoolExecutor(workers - 1, spawning, _start_worker, (plan, tokenizer, fast, given))
    results: deque[Future[Formatted]] = deque()
    try:
        for number, chunk in enumerate(chunks_of(path)):
            own_turn = number % (4 * workers) == 1
            if not own_turn and sum(not result.done() for result in results) < 2 * (workers - 1):
                results.append(pool.submit(_format_in_worker, path, chunk))
            else:
                results.append(Future())
                results[-1].set_result(_format(formatter, path, chunk))
            while results and (results[0].done() or len(results) > _AHEAD * workers):
                yield results.popleft().result()
        yield from (result.result() for result in results)
    except BrokenProcessPool:
        raise KilnError("a formatting process died, perhaps out of memory. Lower runtime.workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


class _Piece(NamedTuple):
    number: int
    first_row: int
    data: bytes


class _RayWorker:
    def __init__(self, plan: FormatPlan, given: FormatInput, files: dict[str, bytes], fast: bool, code: str) -> None:
        self._settings = plan, given, files, fast, code

    @cached_property
    def _formatter(self) -> Formatter:
        plan, given, files, fast, code = self._settings
        require_same_release(code)
        os.environ.setdefault("RAYON_NUM_THREADS", "1")  # each core has a worker already
        self._folder = tempfile.TemporaryDirectory()
        for name, content in files.items():
            Path(self._folder.name, name).write_bytes(content)
        return Formatter(plan, Tokenizer(Path(self._folder.name), fast=fast), given)

    def compute(self, piece: _Piece) -> Formatted:
        return format_chunk(self._formatter, piece.data, piece.first_row)


def suits_ray(given: FormatInput, runtime: RuntimeConfig) -> bool:
    """Say whether to format on Ray, which a small file is not worth."""
    return runtime.uses_ray and whole_chunks(given.file) > 0


def format_on_ray(
    given: FormatInput, plan: FormatPlan, tokenizer: Tokenizer, runtime: RuntimeConfig, fast: bool
) -> Generator[Formatted, None, None]:
    """Format a source on Ray's workers, and yield each chunk's result in order."""
    files = {name: (tokenizer.path / name).read_bytes() for name in (MANIFEST, *tokenizer.manifest.files)}
    pieces = (_Piece(i, chunk.first_row, chunk.read(given.file)) for i, chunk in enumerate(chunks_of(given.file)))
    with connected(runtime.ray_address) as ray:
        cores = max(1, sum(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]))
        count = min(cores, runtime.workers or cores, whole_chunks(given.file) + 1)
        worker = ray.remote(_RayWorker).options(max_restarts=-1, scheduling_strategy="SPREAD", num_cpus=1)
        arguments = (plan, given, ray.put(files), fast, installed_code())
        workers = [worker.remote(*arguments) for _ in range(count)]
        say(f"format {plan.source}: {counted(count, 'worker')} on Ray")
        early: dict[int, Formatted] = {}
        due = 0
        for piece, part in drive(ray, workers, pieces, lambda piece: f"the chunk from row {piece.first_row:,}"):
            early[piece.number] = part
            while due in early:
                yield early.pop(due)
                due += 1

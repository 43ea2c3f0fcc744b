"""Spreads a raw file over processes in fixed chunks, and gives the results back in order."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tokenkiln.config.plans import FormatPlan
from tokenkiln.errors import KilnError
from tokenkiln.format.examples import Formatted, Formatter
from tokenkiln.tokenization.tokenizer import Tokenizer

CHUNK_BYTES = 2**20
_CHUNKS_FOR_A_WORKER = 4  # below this, starting a process costs more than it saves

_formatter: Formatter | None = None
Chunk = tuple[Path, int, int, int]  # file, offset, bytes, first row


def _chunks(path: Path) -> Iterator[Chunk]:
    offset, row = 0, 1
    with path.open("rb") as file:
        while data := file.read(CHUNK_BYTES) + file.readline():
            yield path, offset, len(data), row
            offset, row = offset + len(data), row + data.count(b"\n")


def _format(formatter: Formatter, chunk: Chunk) -> Formatted:
    path, offset, n_bytes, first_row = chunk
    with path.open("rb") as file:
        file.seek(offset)
        return formatter(file.read(n_bytes).split(b"\n")[:-1], first_row)


def _start_worker(plan: FormatPlan, tokenizer: Path, fast: bool) -> None:
    global _formatter
    os.environ["RAYON_NUM_THREADS"] = "1"  # each core already has its own process
    _formatter = Formatter(plan, Tokenizer(tokenizer, verify=False, fast=fast))
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _format_in_worker(chunk: Chunk) -> Formatted:
    assert _formatter
    return _format(_formatter, chunk)


def format_file(path: Path, plan: FormatPlan, tokenizer: Path, workers: int | None, fast: bool) -> Iterator[Formatted]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = workers or min(cores, path.stat().st_size // (CHUNK_BYTES * _CHUNKS_FOR_A_WORKER))
    if workers <= 1:
        formatter = Formatter(plan, Tokenizer(tokenizer, fast=fast))
        yield from (_format(formatter, chunk) for chunk in _chunks(path))
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (plan, tokenizer, fast))
    waiting: deque[Future[Formatted]] = deque()
    try:
        for chunk in _chunks(path):
            waiting.append(pool.submit(_format_in_worker, chunk))
            if len(waiting) > 3 * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool:
        raise KilnError(
            "a formatting process died, perhaps out of memory. Lower runtime.workers and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)

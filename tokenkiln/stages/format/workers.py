"""Spreads a raw file over processes in fixed chunks, and gives the results back in order."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from tokenkiln.config.plans import FormatPlan
from tokenkiln.stages.format.chunks import Chunk, chunks_of, format_chunk, whole_chunks
from tokenkiln.stages.format.examples import Formatted, Formatter
from tokenkiln.stages.format.inputs import FormatInput
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError

_CHUNKS_FOR_A_WORKER = 8  # below this, starting a process costs more than it saves
_AHEAD = 16  # chunks held in memory for each worker, while an earlier one is awaited

_formatter: Formatter | None = None


def _format(formatter: Formatter, path: Path, chunk: Chunk) -> Formatted:
    return format_chunk(formatter, chunk.read(path), chunk.first_row)


def _start_worker(plan: FormatPlan, tokenizer: Path, fast: bool, given: FormatInput) -> None:
    global _formatter
    _formatter = Formatter(plan, Tokenizer(tokenizer, verify=False, fast=fast, cross_check=False), given)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _format_in_worker(path: Path, chunk: Chunk) -> Formatted:
    assert _formatter
    return _format(_formatter, path, chunk)


def format_file(
    given: FormatInput, plan: FormatPlan, tokenizer: Path, workers: int | None, fast: bool
) -> Generator[Formatted, None, None]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    path = given.file
    n_chunks = whole_chunks(path)
    workers = min(workers or min(cores, n_chunks // _CHUNKS_FOR_A_WORKER), n_chunks)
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

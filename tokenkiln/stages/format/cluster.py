"""Spreads a raw file over Ray workers. The tokenizer, rows and examples travel through Ray, so no disk is shared."""

import os
import tempfile
from collections.abc import Generator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tokenkiln.artifacts.ownership import MANIFEST
from tokenkiln.config.plans import FormatPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.stages.format.chunks import chunks_of, format_chunk, whole_chunks
from tokenkiln.stages.format.examples import Formatted, Formatter
from tokenkiln.stages.format.inputs import FormatInput
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.cluster import connected, drive, installed_code, require_same_release
from tokenkiln.util.terminal import say
from tokenkiln.util.text import counted


class _Piece(NamedTuple):
    number: int
    first_row: int
    data: bytes


class _Worker:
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


def suits_ray(plan: FormatPlan, given: FormatInput, runtime: Runtime) -> bool:
    """A small file is done before a worker could start, and a check's own code is only in this workspace."""
    return runtime.uses_ray and whole_chunks(given.file) > 0 and not (plan.check and plan.check._target_)


def format_on_ray(
    given: FormatInput, plan: FormatPlan, tokenizer: Tokenizer, runtime: Runtime, fast: bool
) -> Generator[Formatted, None, None]:
    files = {name: (tokenizer.path / name).read_bytes() for name in (MANIFEST, *tokenizer.manifest.files)}
    pieces = (_Piece(i, chunk.first_row, chunk.read(given.file)) for i, chunk in enumerate(chunks_of(given.file)))
    with connected(runtime.ray_address) as ray:
        cores = max(1, sum(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]))
        count = min(cores, runtime.workers or cores, whole_chunks(given.file) + 1)
        worker = ray.remote(_Worker).options(max_restarts=-1, scheduling_strategy="SPREAD", num_cpus=1)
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

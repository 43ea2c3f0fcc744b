"""Export a data set folder for the Hub: Parquet files of both splits, the tokenizer, and a card."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.terminal import counted
from tokenkiln.preparation.records import SPLITS
from tokenkiln.training.dataset import PackedDataset
from tokenkiln.training.exports.base import NOTHING, Export, Selection, TableRow, nested, record_batches
from tokenkiln.training.exports.card import write_card
from tokenkiln.training.loss import IGNORED

_FILE_BYTES = 2**29
_HUB_NAMES = {"train": "train", "val": "validation"}


def export(selection: Selection) -> Export:
    """Lay out an example in each record, with a teacher's distribution for each of its targets."""
    selection.require_unpacked()
    splits = [choose("--split", selection.split, SPLITS)] if selection.split else SPLITS
    found = {_HUB_NAMES[split]: replace(selection, split=split).dataset(selection.teacher) for split in splits}
    if not (by_split := {name: data for name, data in found.items() if len(data)}):
        raise KilnError(NOTHING)
    first = next(iter(by_split.values()))
    stored = [teacher.manifest for teacher in first.teachers.values() if len(teacher)]
    columns = [("input_ids", nested(pa.int32(), 1)), ("labels", nested(pa.int32(), 1)), ("source", pa.string())]
    if selection.teacher:
        kind = pa.float16() if all(made.store_dtype == "float16" for made in stored) else pa.float32()
        columns += [("teacher_ids", nested(pa.int32(), 2)), ("teacher_logprobs", nested(kind, 2))]
    warnings = set()
    if bare := [first.sources[number] for number, teacher in first.teachers.items() if not len(teacher)]:
        warnings.add(f"{selection.teacher} does not cover {', '.join(bare)}, whose targets have empty lists.")
    if any(made.positions == "all" for made in stored):
        warnings.add("only the distributions of targets are written, and not those of prompts.")

    def write(folder: Path) -> str:
        (folder / "data").mkdir()
        for name, data in by_split.items():
            _write_split(folder / "data", name, pa.schema(columns), _rows(data))
        sizes = {name: len(data) for name, data in by_split.items()}
        write_card(folder, selection.workspace.root, selection.teacher, sizes)
        return " and ".join(f"{counted(size, 'example')} as {name}" for name, size in sizes.items())

    return Export(write, warnings)


def _rows(data: PackedDataset) -> Iterator[TableRow]:
    for item in data:
        arrays = {name: tensor.numpy() for name, tensor in item.items()}
        row = {name: arrays[name] for name in ("input_ids", "labels")}
        row["source"] = pa.array([data.sources[arrays["sources"][0]]])
        if "teacher_mask" in arrays:
            is_stored, has_row = (
                arrays["teacher_logprobs"] > -np.inf,
                arrays["teacher_mask"][arrays["labels"] != IGNORED],
            )
            counts = np.zeros(len(has_row), np.int32)
            counts[has_row] = is_stored.sum(1)
            for name in ("teacher_ids", "teacher_logprobs"):
                ragged = pa.ListArray.from_arrays(np.append(0, counts.cumsum()), arrays[name][is_stored])
                row[name] = pa.ListArray.from_arrays([0, len(ragged)], ragged)
        yield row


def _write_split(folder: Path, name: str, schema: pa.Schema, rows: Iterator[TableRow]) -> None:
    batches, files = record_batches(schema, rows), list[Path]()
    batch = next(batches, None)
    while batch is not None:
        files.append(folder / f"{name}-{len(files):05}.parquet")
        with pq.ParquetWriter(files[-1], schema, compression="zstd") as writer:
            while batch is not None and files[-1].stat().st_size < _FILE_BYTES:
                writer.write_batch(batch)
                batch = next(batches, None)
    for file in files:  # their number is known only now
        file.rename(file.with_stem(f"{file.stem}-of-{len(files):05}"))

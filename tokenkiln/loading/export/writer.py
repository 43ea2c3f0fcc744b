"""Writes a table as a Hugging Face data set, a row at a time."""

from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from tokenkiln.loading.export.base import Cell, Table
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import new_folder

_BATCH_BYTES = 2**26


def _column(value: Cell) -> pa.Array:
    """An array of one row, made without a Python object for each number."""
    if isinstance(value, list):
        return pa.ListArray.from_arrays([0, len(value)], pa.concat_arrays([_column(item) for item in value]))
    array = pa.array(value.ravel())
    for size in reversed(value.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def write_dataset(table: Table, out: Path) -> int:
    with new_folder(out) as saved:
        stream, count = saved.with_name("rows.arrow"), 0
        with pa.ipc.new_stream(stream, table.schema) as writer:
            waiting, n_bytes = [], 0
            for count, row in enumerate(table.rows, 1):
                waiting.append(pa.record_batch([_column(row[f.name]).cast(f.type) for f in table.schema], table.schema))
                n_bytes += waiting[-1].nbytes
                if n_bytes > _BATCH_BYTES or count % 1000 == 0:
                    writer.write_batch(pa.concat_batches(waiting))
                    waiting, n_bytes = [], 0
            if waiting:
                writer.write_batch(pa.concat_batches(waiting))
        if not count:
            raise KilnError("there is nothing to export: the split is empty, or the teacher leaves this source out.")
        datasets.Dataset.from_file(str(stream)).save_to_disk(saved)
    return count

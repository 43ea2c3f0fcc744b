"""Read rows from Parquet and Arrow files."""

import math
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import EXACT_DECODER, Located, Number
from tokenkiln.core.terminal import quoted


def read_columnar(file: IO[bytes], kind: str) -> Iterator[Located]:
    """Yield each row of a Parquet or Arrow file as JSON values, with its place in the file."""
    number = 0
    try:
        for batch in _batches(file, kind):
            for start in range(0, len(batch), 1024):
                for row in batch.slice(start, 1024).to_pylist():
                    number += 1
                    yield f"row {number}", {field.name: _plain(row[field.name], field.type) for field in batch.schema}
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise KilnError(f"cannot be read as {kind} after row {number}: {quoted(error)}") from None


def _batches(file: IO[bytes], kind: str) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        # With a buffer, a large row group is read as far as its rows are wanted.
        yield from pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(batch_size=1024)
        return
    random_access = file.read(6) == b"ARROW1"
    file.seek(0)
    if random_access:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)


def _plain(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        return EXACT_DECODER.decode(value)
    if pa.types.is_struct(kind):
        # A struct has the keys of every row of the file. The nulls are other rows' keys.
        return {field.name: _plain(value[field.name], field.type) for field in kind if value[field.name] is not None}
    if pa.types.is_map(kind):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if pa.types.is_float32(kind) and not math.isnan(value):
        return Number(pa.scalar(value, kind).cast(pa.string()).as_py())  # 0.1, not 0.10000000149
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str | int | float) else str(value)

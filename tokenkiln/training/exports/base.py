"""The interface of an exporter, the layout that two of them share, and the writer of their Hugging Face data sets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import new_folder
from tokenkiln.training.dataset import PackedDataset
from tokenkiln.training.loss import IGNORED
from tokenkiln.training.workspace import Workspace

NO_PROBABILITY = -1e4  # finite, since these tools multiply it by its own exponential

Cell = np.ndarray | list[np.ndarray]  # a list holds arrays of different lengths
TableRow = Mapping[str, Cell]

_BATCH_BYTES = 2**26


@dataclass(frozen=True)
class Selection:
    """What the user asked `tokenkiln export` for."""

    workspace: Workspace
    split: str
    teacher: str | None
    source: str | None
    packed: bool

    def needed_teacher(self) -> str:
        """Return the teacher's name for a format that needs one and has no packed form, or raise an error."""
        if not self.teacher:
            raise KilnError("this format holds a teacher's distributions. Name one with --teacher.")
        if self.packed:
            raise KilnError("this format has no packed form. Leave out --packed.")
        return self.teacher

    def dataset(self, teacher: str | None) -> PackedDataset:
        """Open the chosen split of the pack, with this teacher's distributions if one is named."""
        if self.source:
            raise KilnError("this format holds a whole split of the pack. Leave out --source.")
        return self.workspace.dataset(self.split, teacher, packed=self.packed)


@dataclass(frozen=True)
class Table:
    """What an exporter returns: its columns, a stream of records, and advice for the user."""

    schema: pa.Schema
    rows: Iterator[TableRow]
    warnings: set[str]  # sentences on what the layout cannot hold. Complete only once the rows have been read
    settings: str = ""  # YAML for the trainer, in which FOLDER stands for the export


Exporter = Callable[[Selection], Table]


def nested(kind: pa.DataType, depth: int) -> pa.DataType:
    """Wrap an Arrow type in `depth` levels of lists."""
    for _ in range(depth):
        kind = pa.list_(kind)
    return kind


def by_position(data: PackedDataset) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]]:
    """Yield each example's usual columns, and its teacher's ids and log-probabilities, where i predicts i + 1."""
    for item in data:
        tokens, labels, taught = (item[name].numpy() for name in ("input_ids", "labels", "teacher_mask"))
        shape, rows = (len(tokens), item["teacher_ids"].shape[1]), np.flatnonzero(taught) - 1
        ids, logprobs = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
        ids[rows], logprobs[rows] = item["teacher_ids"].numpy(), item["teacher_logprobs"].numpy()
        if taught.any():  # some trainers learn a token only from a distribution, so an untaught one is certain there
            untaught = np.flatnonzero((labels != IGNORED) & ~taught)
            ids[untaught - 1, 0], logprobs[untaught - 1, 0] = labels[untaught], 0
        yield {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": labels}, ids, logprobs


USUAL_COLUMNS = [
    ("input_ids", nested(pa.int32(), 1)),
    ("attention_mask", nested(pa.int8(), 1)),
    ("labels", nested(pa.int32(), 1)),
]


def _column(value: Cell) -> pa.Array:
    """Make an Arrow array with one value, without a Python object for each number in that value."""
    if isinstance(value, list):
        return pa.ListArray.from_arrays([0, len(value)], pa.concat_arrays([_column(item) for item in value]))
    array = pa.array(value.ravel())
    for size in reversed(value.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def write_dataset(table: Table, out: Path) -> int:
    """Save a table as a Hugging Face data set in the new folder `out`, and return its number of records."""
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

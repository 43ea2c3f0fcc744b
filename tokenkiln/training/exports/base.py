"""The interface of an exporter, the layout that two of them share, and the writer of their Hugging Face data sets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import datasets
import numpy as np
import pyarrow as pa

from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.terminal import counted
from tokenkiln.preparation.records import SPLITS, Packed
from tokenkiln.training.dataset import PackedDataset
from tokenkiln.training.loss import IGNORED
from tokenkiln.training.workspace import Workspace

NO_PROBABILITY = -1e4  # finite, since these tools multiply it by its own exponential

Cell: TypeAlias = np.ndarray | list[np.ndarray] | pa.Array  # a list holds arrays of different lengths
TableRow = Mapping[str, Cell]

NOTHING = "there is nothing to export: the split is empty, or the teacher leaves this source out."
_BATCH_BYTES, _BATCH_ROWS = 2**26, 1000


@dataclass(frozen=True)
class Selection:
    """What the user asked `tokenkiln export` for."""

    workspace: Workspace
    split: str | None
    teacher: str | None
    source: str | None
    packed: bool

    def needed_teacher(self) -> str:
        """Return the teacher's name for a format that needs one and has no packed form, or raise an error."""
        if not self.teacher:
            raise KilnError("this format holds a teacher's distributions. Name one with --teacher.")
        self.require_unpacked()
        return self.teacher

    def require_unpacked(self) -> None:
        """Refuse --packed, for a format that has no packed form."""
        if self.packed:
            raise KilnError("this format has no packed form. Leave out --packed.")

    def dataset(self, teacher: str | None) -> PackedDataset:
        """Open the chosen split of the pack, with this teacher's distributions if one is named."""
        if self.source:
            raise KilnError("this format holds a whole split of the pack. Leave out --source.")
        return self.workspace.dataset(self.split or "train", teacher, packed=self.packed)

    def pack(self, layout: str) -> tuple[Packed, str]:
        """Return the pack and the chosen split, for a format that holds only tokens and masks."""
        if self.teacher:
            raise KilnError(
                f"{layout} has no place for a teacher's distributions. Leave out --teacher, or use parquet."
            )
        if self.source or self.packed:
            raise KilnError(
                f"{layout} holds a whole split of the pack, in its own way. Leave out --source and --packed."
            )
        packed, split = Packed(self.workspace.root / "data/packed"), choose("--split", self.split or "train", SPLITS)
        if not len(packed.index(split)):
            raise KilnError(NOTHING)
        return packed, split


@dataclass(frozen=True)
class Export:
    """What an exporter returns: a function that fills a new folder and says with what, and advice for the user."""

    write: Callable[[Path], str]
    warnings: set[str]  # sentences on what the layout cannot hold. Complete only once it is written
    settings: str = ""  # for the trainer. FOLDER stands for the export's path


Exporter = Callable[[Selection], Export]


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
    if isinstance(value, pa.Array):  # it is one already
        return value
    if isinstance(value, list):
        return pa.ListArray.from_arrays([0, len(value)], pa.concat_arrays([_column(item) for item in value]))
    array = pa.array(value.ravel())
    for size in reversed(value.shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def record_batches(schema: pa.Schema, rows: Iterable[TableRow]) -> Iterator[pa.RecordBatch]:
    """Gather a stream of records into batches of bounded size."""
    waiting, n_bytes = [], 0
    for row in rows:
        waiting.append(pa.record_batch([_column(row[field.name]).cast(field.type) for field in schema], schema))
        n_bytes += waiting[-1].nbytes
        if n_bytes > _BATCH_BYTES or len(waiting) == _BATCH_ROWS:
            yield pa.concat_batches(waiting)
            waiting, n_bytes = [], 0
    if waiting:
        yield pa.concat_batches(waiting)


def as_dataset(schema: pa.Schema, rows: Iterable[TableRow], warnings: set[str], settings: str = "") -> Export:
    """Return an export that saves records for `datasets.load_from_disk`."""

    def write(folder: Path) -> str:
        stream, count = folder.with_name("rows.arrow"), 0
        with pa.ipc.new_stream(stream, schema) as writer:
            for batch in record_batches(schema, rows):
                writer.write_batch(batch)
                count += len(batch)
        if not count:
            raise KilnError(NOTHING)
        datasets.Dataset.from_file(str(stream)).save_to_disk(folder)
        return f"{counted(count, 'row')} of {', '.join(schema.names)}"

    return Export(write, warnings, settings)

"""What an exporter is given and gives back, and the layout that two distillation tools share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tokenkiln.loading.dataset import PackedDataset
from tokenkiln.loading.workspace import Workspace
from tokenkiln.util.errors import KilnError

NO_PROBABILITY = -1e4  # finite, since these tools multiply it by its own exponential

Cell = np.ndarray | list[np.ndarray]  # a list holds arrays of different lengths
TableRow = Mapping[str, Cell]


@dataclass(frozen=True)
class Selection:
    workspace: Workspace
    split: str
    teacher: str | None
    source: str | None
    packed: bool

    def needed_teacher(self) -> str:
        if not self.teacher:
            raise KilnError("this format holds a teacher's rows. Name one with --teacher.")
        if self.packed:
            raise KilnError("this format has no packed form. Leave out --packed.")
        return self.teacher

    def dataset(self, teacher: str | None) -> PackedDataset:
        if self.source:
            raise KilnError("this format holds a whole split of the pack. Leave out --source.")
        return self.workspace.dataset(self.split, teacher, packed=self.packed)


@dataclass(frozen=True)
class Table:
    schema: pa.Schema
    rows: Iterator[TableRow]
    losses: set[str]  # sentences on what the layout cannot hold. Complete only once the rows have been read
    settings: str = ""  # YAML for the trainer, in which FOLDER stands for the export


Exporter = Callable[[Selection], Table]


def nested(kind: pa.DataType, depth: int) -> pa.DataType:
    """With a depth of 2, lists of lists of `kind`."""
    for _ in range(depth):
        kind = pa.list_(kind)
    return kind


def by_position(data: PackedDataset) -> Iterator[tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]]:
    """Each example's usual columns, with ids and log-probabilities in which row i predicts token i + 1."""
    for item in data:
        tokens, labels, taught = (item[name].numpy() for name in ("input_ids", "labels", "teacher_mask"))
        shape, rows = (len(tokens), item["teacher_ids"].shape[1]), np.flatnonzero(taught) - 1
        ids, logprobs = np.zeros(shape, np.int32), np.full(shape, -np.inf, np.float32)
        ids[rows], logprobs[rows] = item["teacher_ids"].numpy(), item["teacher_logprobs"].numpy()
        yield {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "labels": labels}, ids, logprobs


USUAL_COLUMNS = [
    ("input_ids", nested(pa.int32(), 1)),
    ("attention_mask", nested(pa.int8(), 1)),
    ("labels", nested(pa.int32(), 1)),
]

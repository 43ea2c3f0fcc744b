"""For TRL's SFTTrainer and transformers' Trainer: `input_ids`, unshifted `labels`, and `seq_lengths` if packed."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from tokenkiln.loading.export.base import Selection, Table, nested


def export(selection: Selection) -> Table:
    names = ["input_ids", "labels", *["seq_lengths"] * selection.packed]
    data = selection.dataset(None)

    def rows() -> Iterator[dict[str, Any]]:
        for item in data:
            end = item["boundaries"][-1]
            columns = (item["input_ids"][:end], item["labels"][:end], item["boundaries"].diff())
            yield {name: column.numpy() for name, column in zip(names, columns, strict=False)}

    losses = {"this format has no place for the teacher's rows."} if selection.teacher else set()
    return Table(pa.schema([(name, nested(pa.int32(), 1)) for name in names]), rows(), losses)

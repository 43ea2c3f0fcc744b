"""Export for TRL's SFTTrainer and for Trainer: `input_ids`, unshifted `labels`, and `seq_lengths` if packed."""

from collections.abc import Iterator

import pyarrow as pa

from tokenkiln.core.errors import KilnError
from tokenkiln.training.exports.base import Export, Selection, TableRow, as_dataset, nested


def export(selection: Selection) -> Export:
    """Lay out a split as tokens and labels, without padding."""
    if selection.teacher:
        raise KilnError("trl has no place for a teacher's distributions. Leave out --teacher, or choose a --format.")
    names = ["input_ids", "labels"]
    if selection.packed:
        names.append("seq_lengths")
    data = selection.dataset(None)

    def rows() -> Iterator[TableRow]:
        for item in data:
            end = item["boundaries"][-1]  # padding follows
            row = {"input_ids": item["input_ids"][:end].numpy(), "labels": item["labels"][:end].numpy()}
            if selection.packed:
                row["seq_lengths"] = item["boundaries"].diff().numpy()
            yield row

    settings = f"# for SFTConfig\npacking: false\npadding_free: {str(selection.packed).lower()}\nmax_length: null"
    return as_dataset(pa.schema([(name, nested(pa.int32(), 1)) for name in names]), rows(), set(), settings)

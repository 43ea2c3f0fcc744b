"""For DistillKit's uncompressed columns, in which row i predicts token i + 1."""

import numpy as np
import pyarrow as pa

from tokenkiln.loading.export.base import NO_PROBABILITY, USUAL_COLUMNS, Selection, Table, by_position, nested


def export(selection: Selection) -> Table:
    losses = {
        "DistillKit expects a row at every position. Rows that predict no target hold no probability, "
        "so keep its missing_probability_handling at zero."
    }
    rows = (
        columns | {"token_ids": ids, "top_values": np.maximum(logprobs, NO_PROBABILITY)}
        for columns, ids, logprobs in by_position(selection, losses)
    )
    return Table(
        pa.schema([*USUAL_COLUMNS, ("token_ids", nested(pa.int32(), 2)), ("top_values", nested(pa.float32(), 2))]),
        rows,
        losses,
    )

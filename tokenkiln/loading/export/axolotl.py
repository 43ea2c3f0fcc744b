"""For axolotl's distillation loss, which pairs row i with the student's position i, and so with token i + 1."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenkiln.loading.export.base import NO_PROBABILITY, USUAL_COLUMNS, Selection, Table, TableRow, by_position, nested


def export(selection: Selection) -> Table:
    losses = {"axolotl has no tail bucket, so each row is renormalised over its entries."}

    def rows() -> Iterator[TableRow]:
        for columns, ids, logprobs in by_position(selection, losses):
            stored = logprobs > -np.inf
            filled = stored.any(1)
            if not stored[filled].all():
                losses.add("kd_normalize_topk counts the filler of short rows. For axolotl, store with min_prob: 0.")
            logprobs[filled] -= np.logaddexp.reduce(logprobs[filled], axis=1, keepdims=True)
            values = {
                "target_logprobs": np.maximum(logprobs, NO_PROBABILITY),
                "target_token_ids": ids,
                "target_mask": stored.astype(np.int8),
            }
            yield columns | values

    columns = [
        *USUAL_COLUMNS,
        ("target_logprobs", nested(pa.float32(), 2)),
        ("target_token_ids", nested(pa.int32(), 2)),
        ("target_mask", nested(pa.int8(), 2)),
    ]
    return Table(pa.schema(columns), rows(), losses)

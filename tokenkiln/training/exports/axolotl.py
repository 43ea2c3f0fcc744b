"""Export for axolotl's distillation loss, which pairs distribution i with position i, and so with token i + 1."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenkiln.training.exports.base import (
    NO_PROBABILITY,
    USUAL_COLUMNS,
    Export,
    Selection,
    TableRow,
    as_dataset,
    by_position,
    nested,
)

_SETTINGS = """\
plugins: [axolotl.integrations.kd.KDPlugin]
kd_trainer: true
kd_alpha: 0.5
kd_ce_alpha: 0.5
kd_temperature: {temperature}
kd_normalize_topk: true
sequence_len: {longest}  # or more, since axolotl cannot truncate these rows
datasets:
  - path: FOLDER
    type:  # empty, since the rows are tokens already
# The tokenizer must pad on the right. For Mistral, axolotl pads on the left."""


def export(selection: Selection) -> Export:
    """Lay out a split with its teacher's distributions, renormalised over their entries, as axolotl reads them."""
    data = selection.dataset(selection.needed_teacher())
    warnings = {"axolotl has no tail bucket, so each distribution is renormalised over its entries."}

    def rows() -> Iterator[TableRow]:
        for columns, ids, logprobs in by_position(data):
            stored = logprobs > -np.inf
            filled = stored.any(1)
            if not filled.any():
                warnings.add("examples that the teacher does not cover have no teacher distributions.")
            if not stored[filled].all():
                warnings.add("kd_normalize_topk counts the filler of short distributions, as min_prob makes them.")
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
    return as_dataset(
        pa.schema(columns), rows(), warnings, _SETTINGS.format(temperature=data.temperature, longest=data.longest)
    )

"""Export for DistillKit's uncompressed columns, in which distribution i predicts token i + 1.

DistillKit takes the KL at every position whose own label is set, and renormalises whatever distribution it finds there.
So a label is kept only where the teacher has a distribution over the next token:

    tokens     Q    ?    Par  is   END
    labels               Par  is             Par is trained by cross-entropy, END by the KL, and `is` by both
    KL over              is   END
"""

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
from tokenkiln.training.loss import IGNORED

_SETTINGS = """\
dataset:
  train_dataset: {{disk_path: FOLDER}}
  prepacked: true
sequence_length: {data.longest}
teacher:
  kind: dataset
  logprob_compressor: {{d: {data.vocab_size}, k: {data.top_k}, exact_k: {data.top_k}, residual_bins: []}}
loss_functions:
  - {{function: cross_entropy, weight: 0.5}}
  - {{function: kl, weight: 0.5, temperature: {data.temperature}, missing_probability_handling: {missing}}}
training_args: {{remove_unused_columns: false}}"""


def export(selection: Selection) -> Export:
    """Lay out a split with its teacher's distributions, padded to one length, as DistillKit reads them."""
    data = selection.dataset(selection.needed_teacher())
    warnings = {
        "DistillKit picks rows by unshifted labels. So an answer's first token is trained by cross-entropy alone, and "
        "its last by the KL alone: give both losses a weight."
    }

    def rows() -> Iterator[TableRow]:
        left_out = 0
        for columns, ids, logprobs in by_position(data):
            labels = np.where(logprobs[:, 0] > -np.inf, columns["labels"], IGNORED)
            if (labels == IGNORED).all():
                left_out += 1
                continue
            padding = (0, data.longest - len(labels))  # it drops or cannot stack rows of another length
            # It takes the values to be at temperature 1, and applies its own.
            values = np.maximum(logprobs * data.temperature, NO_PROBABILITY)
            yield {
                "input_ids": np.pad(columns["input_ids"], padding, constant_values=data.pad_id),
                "attention_mask": np.pad(columns["attention_mask"], padding),
                "labels": np.pad(labels, padding, constant_values=IGNORED),
                "token_ids": np.pad(ids, (padding, (0, 0))),
                "top_values": np.pad(values, (padding, (0, 0)), constant_values=NO_PROBABILITY),
            }
        if left_out:
            warnings.add(
                f"{left_out:,} examples are left out: the teacher does not cover them, or they have one target."
            )

    schema = pa.schema([*USUAL_COLUMNS, ("token_ids", nested(pa.int32(), 2)), ("top_values", nested(pa.float32(), 2))])
    missing = "symmetric_uniform" if data.temperature == 1 else "zero"  # the first is a tail bucket, like ours
    return as_dataset(schema, rows(), warnings, _SETTINGS.format(data=data, missing=missing))

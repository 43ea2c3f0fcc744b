"""Export one record for each context, with a list entry for each of its questions: raw logits of [1, tokens, k].

Position i predicts token i + 1, and `responses_mask` marks the answer's own tokens.
"""

from collections.abc import Iterator
from itertools import groupby

import numpy as np
import pyarrow as pa

from tokenkiln.core.errors import KilnError
from tokenkiln.training.exports.base import NO_PROBABILITY, Export, Selection, TableRow, as_dataset, nested

_SCHEMA = pa.schema(
    [
        ("input_ids", nested(pa.int32(), 2)),
        ("labels_logits_values", nested(pa.float32(), 4)),
        ("labels_logits_positions", nested(pa.int32(), 4)),
        ("responses_mask", nested(pa.bool_(), 2)),
    ]
)


def export(selection: Selection) -> Export:
    """Lay out one source with its teacher's raw logits, grouped by context."""
    if not selection.source:
        raise KilnError("this format holds one source, in row order. Name it with --source.")
    examples = selection.workspace.examples(selection.source)
    logits = selection.workspace.teacher(selection.needed_teacher(), selection.source)
    if len(logits) and logits[0].logsumexp is None:
        raise KilnError(
            f"this format holds raw logits, and {selection.teacher} ran on a server, which gives no "
            "log-sum-exp to recover them with. Use another format, or a teacher with engine: transformers."
        )
    warnings = set()
    if len(logits) < len(examples):
        warnings.add(f"only the {len(logits):,} examples that the teacher covers are written.")
    if examples.manifest.has_pairs:
        warnings.add("only the chosen answer of each pair is written.")
    if logits.manifest.without_row:
        warnings.add("a target that has no row gets all the probability at its own position.")
    stored = "any position but the last" if logits.manifest.positions == "all" else "positions that predict a target"
    warnings.add(
        f"logits are stored for {stored}; all other cells, such as those below min_prob, hold {NO_PROBABILITY:g}."
    )

    def entry(index: int) -> dict[str, np.ndarray]:
        example, rows, width = examples[index], logits[index], logits.manifest.top_k
        assert rows.logsumexp is not None
        ids, logprobs = rows.dense(width)
        shape, at = (1, len(example.tokens), width), logits.row_positions(example.mask) - 1
        values, positions = np.full(shape, NO_PROBABILITY, np.float32), np.zeros(shape, np.int32)
        raw = logits.manifest.temperature * (logprobs + rows.logsumexp[:, None])
        values[0, at], positions[0, at] = np.maximum(raw, NO_PROBABILITY), ids
        untaught = at[rows.counts == 0]
        values[0, untaught, 0], positions[0, untaught, 0] = 0, example.tokens[untaught + 1]
        return {
            "input_ids": example.tokens.astype(np.int32),
            "labels_logits_values": values,
            "labels_logits_positions": positions,
            "responses_mask": example.mask == 1,
        }

    def rows() -> Iterator[TableRow]:
        for _, questions in groupby(
            range(0, len(logits), 2 if examples.manifest.has_pairs else 1), key=lambda index: examples.groups[index]
        ):
            entries = [entry(index) for index in questions]
            yield {name: [each[name] for each in entries] for name in _SCHEMA.names}

    return as_dataset(_SCHEMA, rows(), warnings)

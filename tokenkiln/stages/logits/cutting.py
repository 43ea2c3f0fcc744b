"""Makes a shard from stored rows that hold more than is wanted, with no model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.teacher import Shard
from tokenkiln.config.schema import Storing
from tokenkiln.stages.logits.encoding import DenseRows, encode_shard
from tokenkiln.stages.logits.work import Work


def cut_down(
    work: Work, pieces: Sequence[tuple[Path, range]], stored: Storing, wanted: Storing, vocab_size: int
) -> bytes:
    """`pieces` are shards made with `stored`, each with those of its examples that make up `work`."""
    shards = [(Shard(path), examples) for path, examples in pieces]
    width = min(wanted.top_k, vocab_size)
    parts = [_rows(shard, examples, width) for shard, examples in shards]
    chosen = slice(None) if stored.positions == wanted.positions else np.delete(work.mask, work.offsets[:-1]) == 1
    columns = {
        name: np.concatenate([part[name] for part in parts])[chosen] for name in set.intersection(*map(set, parts))
    }
    losses = np.concatenate([shard.arrays["losses"][examples.start : examples.stop] for shard, examples in shards])
    rows = DenseRows(columns["ids"], columns["logprobs"], columns.get("logsumexp"), columns.get("actual"), losses)
    # An entry that passed the same threshold before it was rounded stays.
    storing = wanted if wanted.min_prob > stored.min_prob else replace(wanted, min_prob=0)
    facts = shards[0][0].facts
    return encode_shard(work, rows, storing, vocab_size, facts.dtype, facts.route, facts.probe)


def _rows(shard: Shard, examples: range, width: int) -> dict[str, np.ndarray]:
    """As matrices of `width` columns, in which an id of -1 stands for no entry."""
    rows = slice(*shard.arrays["row_offsets"][[examples.start, examples.stop]])
    start, end = shard.arrays["entry_offsets"][[examples.start, examples.stop]]
    counts = shard.arrays["counts"][rows].astype(np.int64)
    filled = np.arange(width) < counts[:, None]
    entries = ((np.cumsum(counts) - counts)[:, None] + np.arange(width))[filled]
    ids, logprobs = np.full(filled.shape, -1, np.int32), np.full(filled.shape, -np.inf, np.float32)
    ids[filled], logprobs[filled] = shard.arrays["ids"][start:end][entries], shard.logprobs(start, end)[entries]
    for_each_row = {name: shard.arrays[name][rows] for name in ("logsumexp", "actual") if name in shard.arrays}
    return {"ids": ids, "logprobs": logprobs, **for_each_row}

"""From a teacher's rows to a shard's bytes."""

from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch

from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.shard_facts import ShardFacts
from tokenkiln.config.schema import Storing
from tokenkiln.stages.logits.work import Work

COVERAGE_AT = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


@dataclass(frozen=True)
class DenseRows:
    ids: np.ndarray  # [rows, k], with -1 for no entry
    logprobs: np.ndarray
    logsumexp: np.ndarray | None
    actual: np.ndarray | None
    losses: np.ndarray  # each example's mean over its targets


def row_layout(work: Work, positions: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each example's rows start, and the end; and whether each row describes a target."""
    if positions == "all":
        return work.offsets - np.arange(len(work.offsets)), np.delete(work.mask, work.offsets[:-1]) == 1
    offsets = np.append(0, np.cumsum(work.mask, dtype=np.int64))[work.offsets]
    return offsets, np.ones(offsets[-1], bool)


def encode_shard(
    work: Work, rows: DenseRows, storing: Storing, vocab_size: int, dtype: str, route: str | None, probe: Probe | None
) -> bytes:
    row_offsets, is_target = row_layout(work, storing.positions)
    probs = np.exp(rows.logprobs)
    kept = (probs >= storing.min_prob) & (rows.ids >= 0)
    kept[:, 0] = True
    counts = kept.sum(1)
    targets = np.add.reduceat(is_target.astype(np.int64), row_offsets[:-1])
    mass = np.cumsum(np.where(kept, probs, 0)[is_target].sum(0, dtype=np.float64))
    ranks = [*(rank for rank in COVERAGE_AT if rank < len(mass)), len(mass)]
    facts = ShardFacts(
        dtype=dtype,
        route=route,
        targets=int(targets.sum()),
        loss=min(float((rows.losses * targets).sum()), 1e30),  # JSON has no infinity
        mass={str(k): round(float(mass[k - 1]), 3) for k in ranks},
        probe=probe,
    )
    arrays = {
        "ids": rows.ids[kept].astype(np.min_scalar_type(vocab_size - 1)),
        "counts": counts.astype(np.min_scalar_type(kept.shape[1])),
        "actual": rows.actual,
        "logsumexp": rows.logsumexp,
        "losses": rows.losses.astype(np.float32),
        "row_offsets": row_offsets.astype(np.uint32),
        "entry_offsets": np.append(0, np.cumsum(counts))[row_offsets].astype(np.int64),
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
    tensors["logprobs"] = torch.from_numpy(rows.logprobs[kept]).to(getattr(torch, storing.store_dtype))
    return safetensors.torch.save(tensors, {"tokenkiln": facts.to_json()})

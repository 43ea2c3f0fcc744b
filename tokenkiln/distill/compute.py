"""From a teacher's rows to a shard's bytes.

From one shard's examples to its file's bytes.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import safetensors.torch
import torch

from tokenkiln.core.errors import KilnError
from tokenkiln.distill.config import TopKConfig
from tokenkiln.distill.shard_parts import ShardFacts, ShardInput
from tokenkiln.models.engine import Engine, Probe
from tokenkiln.models.inference.devices import return_freed_memory
from tokenkiln.models.inference.requests import Request, Scores

COVERAGE_AT = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

Sink = Callable[[ShardInput, bytes], None]


@dataclass(frozen=True)
class DenseDistributions:
    ids: np.ndarray  # [rows, k], with -1 for no entry
    logprobs: np.ndarray
    logsumexp: np.ndarray | None
    actual: np.ndarray | None
    losses: np.ndarray  # each example's mean over its targets


def _distribution_layout(work: ShardInput, positions: str) -> tuple[np.ndarray, np.ndarray]:
    """Where each example's rows start, and the end; and whether each row describes a target."""
    if positions == "all":
        return work.offsets - np.arange(len(work.offsets)), np.delete(work.mask, work.offsets[:-1]) == 1
    offsets = np.append(0, np.cumsum(work.mask, dtype=np.int64))[work.offsets]
    return offsets, np.ones(offsets[-1], bool)


def encode_shard(
    work: ShardInput,
    rows: DenseDistributions,
    storing: TopKConfig,
    vocab_size: int,
    dtype: str,
    route: str | None,
    probe: Probe | None,
) -> bytes:
    row_offsets, is_target = _distribution_layout(work, storing.positions)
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


class ShardMaker:
    def __init__(self, engine: Engine, storing: TopKConfig, vocab_size: int) -> None:
        """The engine has been started."""
        self._engine, self._key, self._storing, self._vocab_size = engine, engine.key, storing, vocab_size

    def submit(self, work: ShardInput) -> Callable[[], bytes]:
        self._engine.require_known_ids(int(work.tokens.max()))
        everywhere = self._storing.positions == "all"
        requests = [
            Request(
                work.tokens[start:end],
                np.arange(1, end - start) if everywhere else np.flatnonzero(work.mask[start:end]),
            )
            for start, end in pairwise(work.offsets.tolist())
        ]
        wait = self._engine.score(requests, self._storing.top_k, self._storing.temperature, self._vocab_size)
        return lambda: self._encode(work, wait())

    def run(self, works: Iterable[ShardInput], sink: Sink) -> None:
        """A second thread waits for each shard's results and writes them, while later shards are being computed."""

        def finish(work: ShardInput, encode: Callable[[], bytes]) -> None:
            sink(work, encode())
            return_freed_memory()

        writer = ThreadPoolExecutor(1)
        pending: deque[tuple[Future[None], int]] = deque()
        try:
            for work in works:
                pending.append((writer.submit(finish, work, self.submit(work)), len(work.tokens)))
                while sum(tokens for _, tokens in pending) - pending[0][1] > self._engine.tokens_ahead:
                    pending.popleft()[0].result()
            while pending:
                pending.popleft()[0].result()
        except BaseException:
            self._engine.close()  # or the writer would go on waiting for a server
            raise
        finally:
            writer.shutdown()

    def _encode(self, work: ShardInput, scores: Scores) -> bytes:
        (row_offsets, is_target), setup = _distribution_layout(work, self._storing.positions), self._engine.setup
        if len(bad := np.flatnonzero(~np.isfinite(scores.logprobs[:, 0]) | np.isnan(scores.actual))):
            row = work.rows[np.searchsorted(row_offsets, bad[0], side="right") - 1]
            advice = "Start vLLM with another --dtype" if setup.probe else f"Try {self._key}.dtype: float32"
            raise KilnError(f"{self._key}: its logits for row {row} are NaN or infinite. {advice}.")
        losses = np.add.reduceat(np.where(is_target, -scores.actual.astype(np.float64), 0), row_offsets[:-1])
        losses /= np.add.reduceat(is_target.astype(np.int64), row_offsets[:-1])
        rows = DenseDistributions(scores.ids, scores.logprobs, scores.logsumexp, scores.actual, losses)
        return encode_shard(work, rows, self._storing, self._vocab_size, setup.dtype, setup.route, setup.probe)


def shard_job(storing: TopKConfig, vocab_size: int, engine: Engine, work: ShardInput) -> Callable[[], bytes]:
    """What a Ray worker does with a shard."""
    return ShardMaker(engine, storing, vocab_size).submit(work)

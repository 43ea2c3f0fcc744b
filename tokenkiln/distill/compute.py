"""Have an engine score a shard's examples, and encode the teacher's distributions as the shard's file."""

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
    """A shard's top-k distributions as matrices, before they are encoded."""

    ids: np.ndarray  # [distributions, k], with -1 for no entry
    logprobs: np.ndarray
    logsumexp: np.ndarray | None
    actual: np.ndarray | None
    losses: np.ndarray  # each example's mean over its targets that have a distribution, or NaN if none has
    without_row: dict[str, int] | None = None


def _distribution_layout(shard_input: ShardInput, positions: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets of each example's distributions, and whether each distribution is for a target."""
    if positions == "all":
        return shard_input.offsets - np.arange(len(shard_input.offsets)), np.delete(
            shard_input.mask, shard_input.offsets[:-1]
        ) == 1
    offsets = np.append(0, np.cumsum(shard_input.mask, dtype=np.int64))[shard_input.offsets]
    return offsets, np.ones(offsets[-1], bool)


def encode_shard(
    shard_input: ShardInput,
    dense: DenseDistributions,
    storing: TopKConfig,
    vocab_size: int,
    dtype: str,
    route: str | None,
    probe: Probe | None,
) -> bytes:
    """Apply `min_prob` and `store_dtype` to a shard's distributions, and return its safetensors file.

    `dtype`, `route` and `probe` say how the teacher computed them, and go into the file's header.
    """
    row_offsets, is_target = _distribution_layout(shard_input, storing.positions)
    probs = np.exp(dense.logprobs)
    kept = (probs >= storing.min_prob) & (dense.ids >= 0)
    kept[:, 0] = dense.ids[:, 0] >= 0
    counts = kept.sum(1)
    targets = np.add.reduceat((is_target & kept[:, 0]).astype(np.int64), row_offsets[:-1])
    mass = np.cumsum(np.where(kept, probs, 0)[is_target].sum(0, dtype=np.float64))
    ranks = [*(rank for rank in COVERAGE_AT if rank < len(mass)), len(mass)]
    facts = ShardFacts(
        dtype=dtype,
        route=route,
        targets=int(targets.sum()),
        loss=min(float((dense.losses * targets).sum(where=targets > 0)), 1e30),  # JSON has no infinity
        mass={str(k): round(float(mass[k - 1]), 3) for k in ranks},
        probe=probe,
        without_row=dense.without_row,
    )
    arrays = {
        "ids": dense.ids[kept].astype(np.min_scalar_type(vocab_size - 1)),
        "counts": counts.astype(np.min_scalar_type(kept.shape[1])),
        "actual": dense.actual,
        "logsumexp": dense.logsumexp,
        "losses": dense.losses.astype(np.float32),
        "row_offsets": row_offsets.astype(np.uint32),
        "entry_offsets": np.append(0, np.cumsum(counts))[row_offsets].astype(np.int64),
    }
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items() if array is not None}
    tensors["logprobs"] = torch.from_numpy(dense.logprobs[kept]).to(getattr(torch, storing.store_dtype))
    return safetensors.torch.save(tensors, {"tokenkiln": facts.to_json()})


class ShardMaker:
    """A maker of shards from a started engine. Ids from `vocab_size` on get no probability."""

    def __init__(self, engine: Engine, storing: TopKConfig, vocab_size: int) -> None:
        """Take an engine that has been started, and the settings for what to store."""
        self._engine, self._key, self._storing, self._vocab_size = engine, engine.key, storing, vocab_size

    def submit(self, shard_input: ShardInput) -> Callable[[], bytes]:
        """Queue a shard's examples on the engine, and return a function that waits for the shard's file."""
        self._engine.require_known_ids(int(shard_input.tokens.max()))
        everywhere = self._storing.positions == "all"
        requests = [
            Request(
                shard_input.tokens[start:end],
                np.arange(1, end - start) if everywhere else np.flatnonzero(shard_input.mask[start:end]),
            )
            for start, end in pairwise(shard_input.offsets.tolist())
        ]
        wait = self._engine.score(requests, self._storing.top_k, self._storing.temperature, self._vocab_size)
        return lambda: self._encode(shard_input, wait())

    def run(self, inputs: Iterable[ShardInput], sink: Sink) -> None:
        """Compute each shard and hand its file to `sink`, in a second thread, while later shards are computed."""

        def finish(shard_input: ShardInput, encode: Callable[[], bytes]) -> None:
            sink(shard_input, encode())
            return_freed_memory()

        writer = ThreadPoolExecutor(1)
        pending: deque[tuple[Future[None], int]] = deque()
        try:
            for shard_input in inputs:
                pending.append((writer.submit(finish, shard_input, self.submit(shard_input)), len(shard_input.tokens)))
                while sum(tokens for _, tokens in pending) - pending[0][1] > self._engine.tokens_ahead:
                    pending.popleft()[0].result()
            while pending:
                pending.popleft()[0].result()
        except BaseException:
            self._engine.close()  # or the writer would go on waiting for a server
            raise
        finally:
            writer.shutdown()

    def _encode(self, shard_input: ShardInput, scores: Scores) -> bytes:
        (row_offsets, is_target), setup = _distribution_layout(shard_input, self._storing.positions), self._engine.setup
        if len(bad := np.flatnonzero(~np.isfinite(scores.logprobs[:, 0]) | np.isnan(scores.actual))):
            row = shard_input.rows[np.searchsorted(row_offsets, bad[0], side="right") - 1]
            advice = "Start vLLM with another --dtype" if setup.probe else f"Try {self._key}.dtype: float32"
            raise KilnError(f"{self._key}: its logits for row {row} are NaN or infinite. {advice}.")
        losses = np.add.reduceat(np.where(is_target, -scores.actual.astype(np.float64), 0), row_offsets[:-1])
        losses /= np.add.reduceat(is_target.astype(np.int64), row_offsets[:-1])
        dense = DenseDistributions(scores.ids, scores.logprobs, scores.logsumexp, scores.actual, losses)
        return encode_shard(shard_input, dense, self._storing, self._vocab_size, setup.dtype, setup.route, setup.probe)


def shard_job(storing: TopKConfig, vocab_size: int, engine: Engine, shard_input: ShardInput) -> Callable[[], bytes]:
    """Queue one shard on a Ray worker's engine, as `ShardMaker.submit` does."""
    return ShardMaker(engine, storing, vocab_size).submit(shard_input)

"""From one shard's examples to its file's bytes."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import safetensors.torch
import torch

from tokenkiln.artifacts.shard_facts import ShardFacts
from tokenkiln.config.schema import Storing
from tokenkiln.engines.base import Engine
from tokenkiln.inference.devices import return_freed_memory
from tokenkiln.inference.requests import Request, Scores
from tokenkiln.stages.logits.work import Work
from tokenkiln.util.errors import KilnError

Sink = Callable[[Work, bytes], None]
COVERAGE_AT = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)


class ShardMaker:
    def __init__(self, engine: Engine, storing: Storing, vocab_size: int) -> None:
        """The engine has been started."""
        self._engine, self._key, self._storing, self._vocab_size = engine, engine.key, storing, vocab_size

    def submit(self, work: Work) -> Callable[[], bytes]:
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
        return lambda: self._encode(work, requests, wait())

    def run(self, works: Iterable[Work], sink: Sink) -> None:
        """A second thread waits for each shard's results and writes them, while later shards are being computed."""

        def finish(work: Work, encode: Callable[[], bytes]) -> None:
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

    def _encode(self, work: Work, requests: list[Request], scores: Scores) -> bytes:
        row_offsets = np.cumsum([0, *(len(request.at) for request in requests)])
        logprobs, setup = scores.logprobs, self._engine.setup
        if len(bad := np.flatnonzero(~np.isfinite(logprobs[:, 0]) | np.isnan(scores.actual))):
            row = work.rows[np.searchsorted(row_offsets, bad[0], side="right") - 1]
            advice = "Start vLLM with another --dtype" if setup.probe else f"Try {self._key}.dtype: float32"
            raise KilnError(f"{self._key}: its logits for row {row} are NaN or infinite. {advice}.")
        probs = np.exp(logprobs)
        kept = (probs >= self._storing.min_prob) & (scores.ids >= 0)
        kept[:, 0] = True
        counts = kept.sum(1)
        is_target = (
            np.concatenate([work.mask[start + r.at] for start, r in zip(work.offsets, requests, strict=False)]) == 1
        )
        losses = np.add.reduceat(np.where(is_target, -scores.actual.astype(np.float64), 0), row_offsets[:-1])
        mass = np.cumsum(np.where(kept, probs, 0)[is_target].sum(0, dtype=np.float64))
        facts = ShardFacts(
            dtype=setup.dtype,
            route=setup.route,
            targets=int(is_target.sum()),
            loss=min(float(losses.sum()), 1e30),  # JSON has no infinity
            mass={str(k): round(float(mass[k - 1]), 3) for k in _ranks(len(mass))},
            probe=setup.probe,
        )
        arrays = {
            "ids": scores.ids[kept].astype(np.min_scalar_type(self._vocab_size - 1)),
            "counts": counts.astype(np.min_scalar_type(kept.shape[1])),
            "actual": scores.actual,
            "losses": (losses / np.add.reduceat(is_target.astype(np.int64), row_offsets[:-1])).astype(np.float32),
            "row_offsets": row_offsets.astype(np.uint32),
            "entry_offsets": np.append(0, np.cumsum(counts))[row_offsets].astype(np.int64),
        }
        if scores.logsumexp is not None:
            arrays["logsumexp"] = scores.logsumexp
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        tensors["logprobs"] = torch.from_numpy(logprobs[kept]).to(getattr(torch, self._storing.store_dtype))
        return safetensors.torch.save(tensors, {"tokenkiln": facts.to_json()})


def _ranks(k: int) -> Iterator[int]:
    yield from (rank for rank in COVERAGE_AT if rank < k)
    yield k

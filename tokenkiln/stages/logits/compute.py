"""From one shard's examples to its file's bytes."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from tokenkiln.config.schema import Storing
from tokenkiln.engines.base import Engine
from tokenkiln.inference.devices import return_freed_memory
from tokenkiln.inference.requests import Request, Scores
from tokenkiln.stages.logits.encoding import DenseRows, encode_shard, row_layout
from tokenkiln.stages.logits.work import Work
from tokenkiln.util.errors import KilnError

Sink = Callable[[Work, bytes], None]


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
        return lambda: self._encode(work, wait())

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

    def _encode(self, work: Work, scores: Scores) -> bytes:
        (row_offsets, is_target), setup = row_layout(work, self._storing.positions), self._engine.setup
        if len(bad := np.flatnonzero(~np.isfinite(scores.logprobs[:, 0]) | np.isnan(scores.actual))):
            row = work.rows[np.searchsorted(row_offsets, bad[0], side="right") - 1]
            advice = "Start vLLM with another --dtype" if setup.probe else f"Try {self._key}.dtype: float32"
            raise KilnError(f"{self._key}: its logits for row {row} are NaN or infinite. {advice}.")
        losses = np.add.reduceat(np.where(is_target, -scores.actual.astype(np.float64), 0), row_offsets[:-1])
        losses /= np.add.reduceat(is_target.astype(np.int64), row_offsets[:-1])
        rows = DenseRows(scores.ids, scores.logprobs, scores.logsumexp, scores.actual, losses)
        return encode_shard(work, rows, self._storing, self._vocab_size, setup.dtype, setup.route, setup.probe)


def shard_job(storing: Storing, vocab_size: int, engine: Engine, work: Work) -> Callable[[], bytes]:
    """What a Ray worker does with a shard."""
    return ShardMaker(engine, storing, vocab_size).submit(work)

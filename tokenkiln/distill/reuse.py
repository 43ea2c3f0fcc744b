"""Holds a run's finished shards, as CHECKSUM-NAME, until the stage ends. So a killed run resumes.

Finds a teacher's rows among those that it has stored before, under any name and with any settings that hold more.

A shard's name is a hash of the teacher, its settings and the tokens. So for each earlier result, we work out what the
wanted examples' shards would have been called under that result's settings, and look whether it has them.

Makes a shard from stored rows that hold more than is wanted, with no model.
"""

import dataclasses
import hashlib
import shutil
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.core.files import digest, file_sha256, read_cached_json, to_json, write_atomic
from tokenkiln.core.result_cache import CachedResult, cached_results
from tokenkiln.core.terminal import progress, warn
from tokenkiln.distill.config import LogitsPlan, TopKConfig
from tokenkiln.distill.shard_parts import ShardInput
from tokenkiln.distill.sharding import Sharder, Span, salt_of, spans
from tokenkiln.distill.shards import Shard, TeacherManifest
from tokenkiln.models.config import Dtype
from tokenkiln.models.engine import Probe
from tokenkiln.prepare.records import Examples

_PRECISIONS = ("bfloat16", "float16", "float32")  # of a log-probability, the coarsest first


class PartialShards:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = {path.name.partition("-")[2]: path for path in path.glob("[!.]*.safetensors")}

    @classmethod
    def of(cls, ctx: RunContext, plan: LogitsPlan) -> "PartialShards":
        return cls(ctx.work / "resume" / f"logits-{plan.teacher}-{plan.source}")

    @classmethod
    def all(cls, ctx: RunContext) -> list["PartialShards"]:
        return [cls(path) for path in sorted(ctx.work.glob("resume/logits-*"))]

    def begin(self, storing: TopKConfig) -> None:
        values = dataclasses.asdict(storing)
        write_atomic(self.path / f"storing-{digest(values)[:16]}.json", to_json(values))
        for name in [name for name in self.shards if not self.is_intact(name)]:
            self.shards.pop(name).unlink()

    def storings(self) -> list[TopKConfig]:
        """The settings of each run that has worked here."""
        return [storing for path in sorted(self.path.glob("*.json")) if (storing := read_cached_json(path, TopKConfig))]

    def checksum(self, name: str) -> str:
        return self.shards[name].name.partition("-")[0]

    def is_intact(self, name: str) -> bool:
        return self.shards[name].exists() and file_sha256(self.shards[name]) == self.checksum(name)

    def add(self, name: str, content: bytes) -> None:
        path = self.path / f"{hashlib.sha256(content).hexdigest()}-{name}"
        write_atomic(path, content)
        self.shards[name] = path

    def fetch(self, name: str, target: Path) -> bool:
        if not self.is_intact(name):
            return False
        shutil.copyfile(self.shards[name], target)
        return True


@dataclass(frozen=True)
class _ShardSource:
    """Shards that were stored with one set of settings."""

    storing: TopKConfig
    names: Container[str]
    fetch: Callable[[str, Path], bool]
    dtypes: frozenset[str] = frozenset()  # that the teacher computed in
    spans: list[Span] | None = None  # known if it was made from the very same examples


@dataclass(frozen=True)
class _Match:
    work: ShardInput
    stock: _ShardSource
    pieces: list[tuple[str, range]]  # the stock's shards, each with those of its examples that are wanted


def _holds_enough(stored: TopKConfig, wanted: TopKConfig, vocab_size: int) -> bool:
    return (
        stored.temperature == wanted.temperature
        and stored.positions in ("all", wanted.positions)
        and stored.top_k >= min(wanted.top_k, vocab_size)
        and stored.min_prob <= wanted.min_prob
        and _PRECISIONS.index(stored.store_dtype) >= _PRECISIONS.index(wanted.store_dtype)
    )


class ShardReuse:
    def __init__(self, plan: LogitsPlan, ctx: RunContext, examples: Examples, vocab_size: int) -> None:
        assert plan.scoring
        self._parts, self._plan = ("logits", plan.teacher, plan.source), plan.scoring
        self._ctx, self._examples, self._vocab_size = ctx, examples, vocab_size
        self._sharder, self.side = Sharder(examples), PartialShards.of(ctx, plan)
        salt = salt_of(plan.scoring, vocab_size)
        self._spans = list(spans(examples, plan.scoring, vocab_size))
        self.works = [self._sharder.work(span, salt) for span in self._spans]
        self.probes: list[Probe] = []  # of the earlier results that were looked at
        self._found: set[str] = set()

    def _missing(self) -> dict[str, tuple[Span, ShardInput]]:
        pairs = zip(self._spans, self.works, strict=True)
        done = self._found | self.side.shards.keys()
        return {work.file: (span, work) for span, work in pairs if work.file not in done}

    def missing(self) -> list[ShardInput]:
        return [work for _, work in self._missing().values()]

    def look(self) -> None:
        """Counts what this machine holds as done, without copying it."""
        for matches in self._matches(remote=False):
            self._found.update(match.work.file for match in matches)

    def gather(self, label: str) -> None:
        """Puts every shard that needs no model into the side folder."""
        lost = set()
        for matches in self._matches(remote=True):
            with progress(f"{label}: reusing", len(matches), "shards") as advance:
                for match in matches:
                    if not self._take(match):
                        lost.add(match.work.file)
                    advance(1)
        if lost := lost - self.side.shards.keys():
            warn(f"{label}: {len(lost):,} earlier shards are missing or damaged, and are computed again.")

    def _take(self, match: _Match) -> bool:
        with tempfile.TemporaryDirectory(prefix=".", dir=self.side.path) as folder:
            pieces = [(Path(folder) / name, examples) for name, examples in match.pieces]
            if not all(match.stock.fetch(path.name, path) for path, _ in pieces):
                return False
            if pieces[0][0].name == match.work.file:
                content = pieces[0][0].read_bytes()
            else:
                content = _cut_down(match.work, pieces, match.stock.storing, self._plan.storing, self._vocab_size)
        self.side.add(match.work.file, content)
        return True

    def _matches(self, remote: bool) -> Iterator[list[_Match]]:
        """Each stock is asked only for what is still missing by then, and no more are looked for once nothing is."""
        stocks = self._stocks(remote)
        while self._missing() and (stock := next(stocks, None)):
            yield from self._match(stock)

    def _stocks(self, remote: bool) -> Iterator[_ShardSource]:
        """On this machine, those that need no cutting come first."""
        yield from sorted([*self._unfinished(), *self._finished(False)], key=lambda s: s.storing != self._plan.storing)
        if remote:
            yield from self._finished(True)

    def _unfinished(self) -> list[_ShardSource]:
        return [
            _ShardSource(storing, side.shards, side.fetch)
            for side in PartialShards.all(self._ctx)
            for storing in side.storings() or [self._plan.storing]
        ]

    def _finished(self, remote: bool) -> Iterator[_ShardSource]:
        for earlier in cached_results(self._ctx, self._parts, TeacherManifest, remote):
            if isinstance(earlier.manifest.probe, Probe):
                self.probes.append(earlier.manifest.probe)
            if earlier.manifest.shards:
                yield from self._stocks_of(earlier)

    def _stocks_of(self, earlier: CachedResult[TeacherManifest]) -> Iterator[_ShardSource]:
        manifest, known = earlier.manifest, None
        if manifest.tokens_hash == self._examples.tokens_hash:
            known = list(pairwise(accumulate((shard.examples for shard in manifest.shards), initial=0)))
        # A manifest has the width of its rows, and a shard's name the top_k that was asked for.
        asked = [manifest.asked_top_k or manifest.top_k]
        if manifest.top_k == self._vocab_size:
            asked += [self._plan.storing.top_k, TopKConfig().top_k]
        settings = {name: getattr(manifest, name) for name in ("min_prob", "temperature", "positions", "store_dtype")}
        dtypes = frozenset(shard.dtype for shard in manifest.shards)
        for top_k in dict.fromkeys(top_k for top_k in asked if top_k >= manifest.top_k):
            yield _ShardSource(TopKConfig(top_k=top_k, **settings), manifest.files, earlier.fetch, dtypes, known)

    def _match(self, stock: _ShardSource) -> Iterator[list[_Match]]:
        if not _holds_enough(stock.storing, self._plan.storing, self._vocab_size):
            return
        plan = replace(self._plan, storing=stock.storing)
        theirs = stock.spans or list(spans(self._examples, plan, self._vocab_size))
        for dtype in self._dtypes(stock):
            model = replace(plan.model, loading=replace(plan.model.loading, dtype=dtype))
            salt = salt_of(replace(plan, model=model), self._vocab_size)
            matches = []
            for span, work in self._missing().values():
                pieces = [
                    (self._sharder.name(piece, salt), wanted) for piece, wanted in _overlapping_shards(theirs, span)
                ]
                if pieces and all(name in stock.names for name, _ in pieces):
                    matches.append(_Match(work, stock, pieces))
            if matches:
                yield matches

    def _dtypes(self, stock: _ShardSource) -> list[Dtype]:
        """`dtype: auto` and the dtype that it stood for are the same computation."""
        own = self._plan.model.loading.dtype
        if own != "auto":
            return [own, "auto"] if stock.dtypes == {own} else [own]
        return ["auto", "float32"] if stock.dtypes == {"float32"} else ["auto"]


def _overlapping_shards(theirs: list[Span], span: Span) -> list[tuple[Span, range]]:
    """Those of `theirs` that make up the span, each with its part of it. Empty if they end too early."""
    first, end = span
    if not theirs or theirs[-1][1] < end:
        return []
    low = bisect_right(theirs, first, key=lambda piece: piece[1])
    high = bisect_left(theirs, end, key=lambda piece: piece[0])
    return [((a, b), range(max(first, a) - a, min(end, b) - a)) for a, b in theirs[low:high]]


def _cut_down(
    work: ShardInput, pieces: Sequence[tuple[Path, range]], stored: TopKConfig, wanted: TopKConfig, vocab_size: int
) -> bytes:
    """`pieces` are shards made with `stored`, each with those of its examples that make up `work`."""
    from tokenkiln.distill.compute import DenseDistributions, encode_shard  # it imports torch

    shards = [(Shard(path), examples) for path, examples in pieces]
    width = min(wanted.top_k, vocab_size)
    parts = [_dense_arrays(shard, examples, width) for shard, examples in shards]
    chosen = slice(None) if stored.positions == wanted.positions else np.delete(work.mask, work.offsets[:-1]) == 1
    columns = {
        name: np.concatenate([part[name] for part in parts])[chosen] for name in set.intersection(*map(set, parts))
    }
    losses = np.concatenate([shard.arrays["losses"][examples.start : examples.stop] for shard, examples in shards])
    rows = DenseDistributions(
        columns["ids"], columns["logprobs"], columns.get("logsumexp"), columns.get("actual"), losses
    )
    # An entry that passed the same threshold before it was rounded stays.
    storing = wanted if wanted.min_prob > stored.min_prob else replace(wanted, min_prob=0)
    facts = shards[0][0].facts
    return encode_shard(work, rows, storing, vocab_size, facts.dtype, facts.route, facts.probe)


def _dense_arrays(shard: Shard, examples: range, width: int) -> dict[str, np.ndarray]:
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

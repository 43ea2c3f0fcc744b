"""Finds a teacher's rows among those that it has stored before, under any name and with any settings that hold more.

A shard's name is a hash of the teacher, its settings and the tokens. So for each earlier result, we work out what the
wanted examples' shards would have been called under that result's settings, and look whether it has them.
"""

import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

from tokenkiln.artifacts.earlier import Earlier, earlier_results
from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import TeacherManifest
from tokenkiln.config.plans import LogitsPlan
from tokenkiln.config.schema import Dtype, Storing
from tokenkiln.stages.logits.sharding import Sharder, Span, salt_of, spans
from tokenkiln.stages.logits.side import SideFolder
from tokenkiln.stages.logits.work import Work
from tokenkiln.util.terminal import progress, warn

_PRECISIONS = ("bfloat16", "float16", "float32")  # of a log-probability, the coarsest first


@dataclass(frozen=True)
class _Stock:
    """Shards that were stored with one set of settings."""

    storing: Storing
    names: Container[str]
    fetch: Callable[[str, Path], bool]
    dtypes: frozenset[str] = frozenset()  # that the teacher computed in
    spans: list[Span] | None = None  # known if it was made from the very same examples


@dataclass(frozen=True)
class _Match:
    work: Work
    stock: _Stock
    pieces: list[tuple[str, range]]  # the stock's shards, each with those of its examples that are wanted


def _holds_enough(stored: Storing, wanted: Storing, vocab_size: int) -> bool:
    return (
        stored.temperature == wanted.temperature
        and stored.positions in ("all", wanted.positions)
        and stored.top_k >= min(wanted.top_k, vocab_size)
        and stored.min_prob <= wanted.min_prob
        and _PRECISIONS.index(stored.store_dtype) >= _PRECISIONS.index(wanted.store_dtype)
    )


class Reuse:
    def __init__(self, plan: LogitsPlan, site: Site, examples: Examples, vocab_size: int) -> None:
        assert plan.scoring
        self._parts, self._plan = ("logits", plan.teacher, plan.source), plan.scoring
        self._site, self._examples, self._vocab_size = site, examples, vocab_size
        self._sharder, self.side = Sharder(examples), SideFolder.of(site, plan)
        salt = salt_of(plan.scoring, vocab_size)
        self._spans = list(spans(examples, plan.scoring, vocab_size))
        self.works = [self._sharder.work(span, salt) for span in self._spans]
        self.probes: list[Probe] = []  # of the earlier results that were looked at
        self._found: set[str] = set()

    def _missing(self) -> dict[str, tuple[Span, Work]]:
        pairs = zip(self._spans, self.works, strict=True)
        done = self._found | self.side.shards.keys()
        return {work.file: (span, work) for span, work in pairs if work.file not in done}

    def missing(self) -> list[Work]:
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
                from tokenkiln.stages.logits.cutting import cut_down  # it needs torch

                content = cut_down(match.work, pieces, match.stock.storing, self._plan.storing, self._vocab_size)
        self.side.add(match.work.file, content)
        return True

    def _matches(self, remote: bool) -> Iterator[list[_Match]]:
        """Each stock is asked only for what is still missing by then, and no more are looked for once nothing is."""
        stocks = self._stocks(remote)
        while self._missing() and (stock := next(stocks, None)):
            yield from self._match(stock)

    def _stocks(self, remote: bool) -> Iterator[_Stock]:
        """On this machine, those that need no cutting come first."""
        yield from sorted([*self._unfinished(), *self._finished(False)], key=lambda s: s.storing != self._plan.storing)
        if remote:
            yield from self._finished(True)

    def _unfinished(self) -> list[_Stock]:
        return [
            _Stock(storing, side.shards, side.fetch)
            for side in SideFolder.all(self._site)
            for storing in side.storings() or [self._plan.storing]
        ]

    def _finished(self, remote: bool) -> Iterator[_Stock]:
        for earlier in earlier_results(self._site, self._parts, TeacherManifest, remote):
            if isinstance(earlier.manifest.probe, Probe):
                self.probes.append(earlier.manifest.probe)
            if earlier.manifest.shards:
                yield from self._stocks_of(earlier)

    def _stocks_of(self, earlier: Earlier[TeacherManifest]) -> Iterator[_Stock]:
        manifest, known = earlier.manifest, None
        if manifest.tokens_hash == self._examples.tokens_hash:
            known = list(pairwise(accumulate((shard.examples for shard in manifest.shards), initial=0)))
        # A manifest has the width of its rows, and a shard's name the top_k that was asked for.
        asked = [manifest.asked_top_k or manifest.top_k]
        if manifest.top_k == self._vocab_size:
            asked += [self._plan.storing.top_k, Storing().top_k]
        settings = {name: manifest[name] for name in ("min_prob", "temperature", "positions", "store_dtype")}
        dtypes = frozenset(shard.dtype for shard in manifest.shards)
        for top_k in dict.fromkeys(top_k for top_k in asked if top_k >= manifest.top_k):
            yield _Stock(Storing(top_k=top_k, **settings), manifest.files, earlier.fetch, dtypes, known)

    def _match(self, stock: _Stock) -> Iterator[list[_Match]]:
        if not _holds_enough(stock.storing, self._plan.storing, self._vocab_size):
            return
        plan = replace(self._plan, storing=stock.storing)
        theirs = stock.spans or list(spans(self._examples, plan, self._vocab_size))
        for dtype in self._dtypes(stock):
            model = replace(plan.model, loading=replace(plan.model.loading, dtype=dtype))
            salt = salt_of(replace(plan, model=model), self._vocab_size)
            matches = []
            for span, work in self._missing().values():
                pieces = [(self._sharder.name(piece, salt), wanted) for piece, wanted in _covering(theirs, span)]
                if pieces and all(name in stock.names for name, _ in pieces):
                    matches.append(_Match(work, stock, pieces))
            if matches:
                yield matches

    def _dtypes(self, stock: _Stock) -> list[Dtype]:
        """`dtype: auto` and the dtype that it stood for are the same computation."""
        own = self._plan.model.loading.dtype
        if own != "auto":
            return [own, "auto"] if stock.dtypes == {own} else [own]
        return ["auto", "float32"] if stock.dtypes == {"float32"} else ["auto"]


def _covering(theirs: list[Span], span: Span) -> list[tuple[Span, range]]:
    """Those of `theirs` that make up the span, each with its part of it. Empty if they end too early."""
    first, end = span
    if not theirs or theirs[-1][1] < end:
        return []
    low = bisect_right(theirs, first, key=lambda piece: piece[1])
    high = bisect_left(theirs, end, key=lambda piece: piece[0])
    return [((a, b), range(max(first, a) - a, min(end, b) - a)) for a, b in theirs[low:high]]

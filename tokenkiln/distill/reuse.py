"""Find the shards that a teacher has stored before, under any name and with any settings that hold at least as much.

A shard's name is a hash of the teacher, its settings and the tokens. So for each earlier result, we work out what the
wanted examples' shards would have been called under that result's settings, and look whether it has them. A shard that
holds more than is wanted, such as a larger top k, is cut down without a model. Last, a shard whose examples lie
scattered over several results, as after two teammates' edits are merged, is put together from those.
"""

import dataclasses
import hashlib
import shutil
import tempfile
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count, pairwise
from pathlib import Path

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.core.files import digest, file_sha256, read_cached_json, to_json, write_atomic
from tokenkiln.core.result_cache import CachedResult, cached_results
from tokenkiln.core.retired import unfinished_work
from tokenkiln.core.terminal import progress, warn
from tokenkiln.distill.config import TopKConfig
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.distill.shard_parts import ShardInput
from tokenkiln.distill.sharding import (
    EXAMPLE_KEY,
    EXAMPLE_KEYS,
    Sharder,
    Span,
    covered,
    example_keys,
    part_of,
    salt_of,
    spans,
)
from tokenkiln.distill.shards import OWN, Shard, TeacherManifest
from tokenkiln.distill.view import TeacherView
from tokenkiln.distill.viewing import Viewing
from tokenkiln.models.config import Dtype
from tokenkiln.models.engine import Probe
from tokenkiln.models.versions import Versions, combine_versions

_PRECISIONS = ("bfloat16", "float16", "float32")  # types that a log-probability is stored in, the coarsest first


class PartialShards:
    """A folder with a run's finished shards, named CHECKSUM-NAME, from which a killed run resumes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shards = {path.name.partition("-")[2]: path for path in path.glob("[!.]*.safetensors")}

    @classmethod
    def of(cls, ctx: RunContext, plan: LogitsPlan) -> "PartialShards":
        """Open the folder of one teacher and source."""
        return cls(ctx.work / "resume" / f"logits-{plan.teacher}-{plan.source}")

    @classmethod
    def all(cls, ctx: RunContext) -> list["PartialShards"]:
        """Open the folders of all unfinished runs in the workspace."""
        return [cls(path) for path in unfinished_work(ctx, "logits-*")]

    def begin(self, storing: TopKConfig) -> None:
        """Record this run's settings in the folder, and delete any damaged shards there."""
        values = dataclasses.asdict(storing)
        write_atomic(self.path / f"storing-{digest(values)[:16]}.json", to_json(values))
        for name in [name for name in self.shards if not self.is_intact(name)]:
            self.shards.pop(name).unlink()

    def storings(self) -> list[TopKConfig]:
        """Return the settings of each run that has written to the folder."""
        return [storing for path in sorted(self.path.glob("*.json")) if (storing := read_cached_json(path, TopKConfig))]

    @property
    def libraries(self) -> Versions:
        """Return the versions that computed the shards. They are kept apart, so as not to change a shard's bytes."""
        return read_cached_json(self.path / "libraries", Versions) or {}

    def note(self, libraries: Versions) -> None:
        """Add the versions that compute some of the shards."""
        if (combined := combine_versions([self.libraries, libraries])) != self.libraries:
            write_atomic(self.path / "libraries", to_json(combined))

    def checksum(self, name: str) -> str:
        """Return the SHA-256 that a shard had when it was written."""
        return self.shards[name].name.partition("-")[0]

    def is_intact(self, name: str) -> bool:
        """Say whether a shard's file still has its checksum."""
        return self.shards[name].exists() and file_sha256(self.shards[name]) == self.checksum(name)

    def add(self, name: str, content: bytes) -> None:
        """Store a finished shard."""
        path = self.path / f"{hashlib.sha256(content).hexdigest()}-{name}"
        write_atomic(path, content)
        self.shards[name] = path

    def fetch(self, name: str, target: Path) -> bool:
        """Copy a shard to `target`. Return False if it is damaged."""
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
    libraries: Versions
    dtypes: frozenset[str] = frozenset()  # the types that the teacher computed in
    spans: list[Span] | None = None  # known if it was made from the very same examples


@dataclass(frozen=True)
class _Piece:
    """Consecutive examples of a stored shard."""

    fetch: Callable[[str, Path], bool]
    libraries: Versions
    shard: str
    examples: range


@dataclass(frozen=True)
class _Match:
    shard_input: ShardInput
    storing: TopKConfig  # the settings that the pieces were stored with
    pieces: list[_Piece]


def _holds_enough(stored: TopKConfig, wanted: TopKConfig, vocab_size: int) -> bool:
    return (
        stored.temperature == wanted.temperature
        and stored.positions in ("all", wanted.positions)
        and stored.top_k >= min(wanted.top_k, vocab_size)
        and stored.min_prob <= wanted.min_prob
        and _PRECISIONS.index(stored.store_dtype) >= _PRECISIONS.index(wanted.store_dtype)
    )


class ShardReuse:
    """The shards that one run of `logits` needs, and a search for them among stored results."""

    def __init__(self, plan: LogitsPlan, ctx: RunContext, viewing: Viewing) -> None:
        self._parts, self._plan = ("logits", plan.teacher, plan.source), viewing.plan
        self._ctx, self._examples, self._vocab_size = ctx, viewing.sequences, viewing.vocab_size
        self._sharder, self.partial_shards = Sharder(self._examples), PartialShards.of(ctx, plan)
        self._salt = salt_of(self._plan, self._vocab_size)
        self._spans = list(spans(self._examples, self._plan, self._vocab_size))
        self.inputs = [self._sharder.input_for(span, self._salt) for span in self._spans]
        self.probes: list[Probe] = []  # the probes of the stored results seen so far
        self._found: set[str] = set()
        self._places: dict[bytes, _Piece] = {}  # where each example of a missing shard is stored, if anywhere
        self._alike: list[CachedResult[TeacherManifest]] = []  # those seen so far with this teacher and these settings

    @cached_property
    def example_keys(self) -> np.ndarray:
        """Return the key of each example that the shards cover."""
        return example_keys(self._examples, covered(self._examples, self._plan))

    def _missing(self) -> dict[str, tuple[Span, ShardInput]]:
        pairs = zip(self._spans, self.inputs, strict=True)
        done = self._found | self.partial_shards.shards.keys()
        return {shard_input.file: (span, shard_input) for span, shard_input in pairs if shard_input.file not in done}

    def missing(self) -> list[ShardInput]:
        """Return what the teacher has to compute: the shards that have not been found, or their new examples."""
        inputs = [self._unknown_part(span, shard_input) for span, shard_input in self._missing().values()]
        return [shard_input for shard_input in inputs if shard_input.file not in self.partial_shards.shards]

    def _unknown_part(self, span: Span, shard_input: ShardInput) -> ShardInput:
        """Cut a view's shard down to the examples that are stored nowhere.

        Another template for the student may change a few answers in every shard. The student's own examples are
        computed as whole shards, which gives the same bytes as a first run.
        """
        if not (self._places and isinstance(self._examples, TeacherView)):
            return shard_input
        is_new = np.array([key not in self._places for key in self.example_keys[slice(*span)]])
        return part_of(shard_input, is_new) if is_new.any() and not is_new.all() else shard_input

    def complete(self) -> None:
        """Put together each shard whose new examples have been computed. One that fails is then `missing` whole."""
        stored = self.partial_shards
        for span, shard_input in self._missing().values():
            part = self._unknown_part(span, shard_input).file
            new = (_Piece(stored.fetch, {}, part, range(number, number + 1)) for number in count())
            pieces = [self._places.get(key) or next(new) for key in self.example_keys[slice(*span)]]
            self._take(_Match(shard_input, self._plan.storing, pieces))
        self._places = {}

    def look(self) -> None:
        """Count the shards that this machine holds as found, without copying them."""
        for matches in self._matches(remote=False):
            self._found.update(match.shard_input.file for match in matches)

    def gather(self, label: str) -> None:
        """Copy or cut every shard that needs no model into this run's `PartialShards`."""
        lost = set()
        for matches in self._matches(remote=True):
            with progress(f"{label}: reusing", len(matches), "shards") as advance:
                for match in matches:
                    if not self._take(match):
                        lost.add(match.shard_input.file)
                    advance(1)
        if lost := lost - self.partial_shards.shards.keys():
            warn(f"{label}: {len(lost):,} earlier shards are missing or damaged, and are computed again.")

    def _take(self, match: _Match) -> bool:
        with tempfile.TemporaryDirectory(prefix=".", dir=self.partial_shards.path) as folder:
            pieces = [(Path(folder) / piece.shard, piece.examples) for piece in match.pieces]
            for piece, (path, _) in zip(match.pieces, pieces, strict=True):
                if not (path.exists() or piece.fetch(piece.shard, path)):
                    return False
            if pieces[0][0].name == match.shard_input.file:
                content = pieces[0][0].read_bytes()
            else:
                content = _cut_down(match.shard_input, pieces, match.storing, self._plan.storing, self._vocab_size)
        self.partial_shards.note(combine_versions(piece.libraries for piece in match.pieces))
        self.partial_shards.add(match.shard_input.file, content)
        return True

    def _matches(self, remote: bool) -> Iterator[list[_Match]]:
        """Yield what each source of shards has of those still missing, and stop once none is missing."""
        sources = self._sources(remote)
        while self._missing() and (source := next(sources, None)):
            yield from self._match(source)
        if self._missing() and self._alike:
            yield list(self._from_single_examples())

    def _sources(self, remote: bool) -> Iterator[_ShardSource]:
        """Yield every source of stored shards. Local ones that need no cutting come first, and the remote's last."""
        yield from sorted([*self._unfinished(), *self._finished(False)], key=lambda s: s.storing != self._plan.storing)
        if remote:
            yield from self._finished(True)

    def _unfinished(self) -> list[_ShardSource]:
        return [
            _ShardSource(storing, partial_shards.shards, partial_shards.fetch, partial_shards.libraries)
            for partial_shards in PartialShards.all(self._ctx)
            for storing in partial_shards.storings() or [self._plan.storing]
        ]

    def _finished(self, remote: bool) -> Iterator[_ShardSource]:
        for whole in cached_results(self._ctx, self._parts, TeacherManifest, remote):
            earlier = whole.inner(OWN, self._ctx.work) or whole
            if isinstance(earlier.manifest.probe, Probe):
                self.probes.append(earlier.manifest.probe)
            if earlier.manifest.salt == self._salt.decode():
                self._alike.append(earlier)
            if earlier.manifest.shards:
                yield from self._sources_in(earlier)

    def _sources_in(self, earlier: CachedResult[TeacherManifest]) -> Iterator[_ShardSource]:
        manifest, known = earlier.manifest, None
        if manifest.tokens_hash == self._examples.tokens_hash:
            known = list(pairwise(accumulate((shard.examples for shard in manifest.shards), initial=0)))
        # A manifest has the number of entries stored, and a shard's name the top_k that was asked for.
        asked = [manifest.asked_top_k or manifest.top_k]
        if manifest.top_k == self._vocab_size:
            asked += [self._plan.storing.top_k, TopKConfig().top_k]
        settings = {name: getattr(manifest, name) for name in ("min_prob", "temperature", "positions", "store_dtype")}
        dtypes = frozenset(shard.dtype for shard in manifest.shards)
        for top_k in dict.fromkeys(top_k for top_k in asked if top_k >= manifest.top_k):
            yield _ShardSource(
                TopKConfig(top_k=top_k, **settings), manifest.files, earlier.fetch, manifest.libraries, dtypes, known
            )

    def _match(self, source: _ShardSource) -> Iterator[list[_Match]]:
        if not _holds_enough(source.storing, self._plan.storing, self._vocab_size):
            return
        plan = replace(self._plan, storing=source.storing)
        stored = source.spans or list(spans(self._examples, plan, self._vocab_size))
        for dtype in self._dtypes(source):
            model = replace(plan.model, loading=replace(plan.model.loading, dtype=dtype))
            salt = salt_of(replace(plan, model=model), self._vocab_size)
            matches = []
            for span, shard_input in self._missing().values():
                pieces = [
                    _Piece(source.fetch, source.libraries, self._sharder.name(piece, salt), wanted)
                    for piece, wanted in _overlapping_shards(stored, span)
                ]
                if pieces and all(piece.shard in source.names for piece in pieces):
                    matches.append(_Match(shard_input, source.storing, pieces))
            if matches:
                yield matches

    def _from_single_examples(self) -> Iterator[_Match]:
        """Yield a match for each missing shard all of whose examples are stored somewhere."""
        missing = self._missing().values()
        wanted = np.concatenate([self.example_keys[slice(*span)] for span, _ in missing])
        places = self._places
        for earlier in self._alike:
            with tempfile.TemporaryDirectory(dir=self._ctx.work) as folder:
                if not earlier.fetch(EXAMPLE_KEYS, file := Path(folder) / EXAMPLE_KEYS):
                    continue
                keys = np.fromfile(file, EXAMPLE_KEY)
            shards = earlier.manifest.shards
            firsts = list(accumulate((shard.examples for shard in shards), initial=0))
            for index in np.flatnonzero(np.isin(keys, wanted)).tolist():
                number = bisect_right(firsts, index) - 1
                start = index - firsts[number]
                places.setdefault(
                    keys[index],
                    _Piece(earlier.fetch, earlier.manifest.libraries, shards[number].file, range(start, start + 1)),
                )
        for span, shard_input in missing:
            if all(key in places for key in self.example_keys[slice(*span)]):
                yield _Match(shard_input, self._plan.storing, [places[key] for key in self.example_keys[slice(*span)]])

    def _dtypes(self, source: _ShardSource) -> list[Dtype]:
        """Return the `dtype` settings under which equal shards may be named: `auto`, and the type it stood for."""
        own = self._plan.model.loading.dtype
        if own != "auto":
            return [own, "auto"] if source.dtypes == {own} else [own]
        return ["auto", "float32"] if source.dtypes == {"float32"} else ["auto"]


def _overlapping_shards(stored: list[Span], span: Span) -> list[tuple[Span, range]]:
    """Return each stored shard that overlaps `span`, with the range of examples to take from that shard.

    The result is empty if the stored shards end before the span does.
    """
    first, end = span
    if not stored or stored[-1][1] < end:
        return []
    low = bisect_right(stored, first, key=lambda piece: piece[1])
    high = bisect_left(stored, end, key=lambda piece: piece[0])
    return [((a, b), range(max(first, a) - a, min(end, b) - a)) for a, b in stored[low:high]]


def _cut_down(
    shard_input: ShardInput,
    pieces: Sequence[tuple[Path, range]],
    stored: TopKConfig,
    wanted: TopKConfig,
    vocab_size: int,
) -> bytes:
    """Build a shard with the `wanted` settings from `pieces`: shards made with `stored`, and their wanted examples."""
    from tokenkiln.distill.compute import DenseDistributions, encode_shard  # it imports torch

    opened = {path: Shard(path) for path in dict(pieces)}
    shards = [(opened[path], examples) for path, examples in pieces]
    width = min(wanted.top_k, vocab_size)
    parts = [_dense_arrays(shard, examples, width) for shard, examples in shards]
    chosen = (
        slice(None)
        if stored.positions == wanted.positions
        else np.delete(shard_input.mask, shard_input.offsets[:-1]) == 1
    )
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
    return encode_shard(shard_input, rows, storing, vocab_size, facts.dtype, facts.route, facts.probe)


def _dense_arrays(shard: Shard, examples: range, width: int) -> dict[str, np.ndarray]:
    """Read some examples of a shard as matrices of `width` columns, in which an id of -1 is no entry."""
    rows = slice(*shard.arrays["row_offsets"][[examples.start, examples.stop]])
    start, end = shard.arrays["entry_offsets"][[examples.start, examples.stop]]
    counts = shard.arrays["counts"][rows].astype(np.int64)
    filled = np.arange(width) < counts[:, None]
    entries = ((np.cumsum(counts) - counts)[:, None] + np.arange(width))[filled]
    ids, logprobs = np.full(filled.shape, -1, np.int32), np.full(filled.shape, -np.inf, np.float32)
    ids[filled], logprobs[filled] = shard.arrays["ids"][start:end][entries], shard.logprobs(start, end)[entries]
    per_distribution = {name: shard.arrays[name][rows] for name in ("logsumexp", "actual") if name in shard.arrays}
    return {"ids": ids, "logprobs": logprobs, **per_distribution}

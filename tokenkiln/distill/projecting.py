"""Make the student's shards of a source from the teacher's own.

A shard's name is a hash of all that it is made from, so an edit to one row projects only the shards near that row.
"""

import hashlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.core.files import digest
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.terminal import progress
from tokenkiln.distill.plans import LogitsPlan, TeacherPlan
from tokenkiln.distill.projection import Projector
from tokenkiln.distill.reuse import PartialShards
from tokenkiln.distill.shard_parts import ShardFacts, ShardInput
from tokenkiln.distill.sharding import Sharder, Span, spans
from tokenkiln.distill.shards import TeacherLogits, TeacherManifest
from tokenkiln.distill.view import REASONS, Kind, has_row, links_of
from tokenkiln.distill.viewing import Viewing
from tokenkiln.preparation.records import Examples

# Every projected shard's name holds this. Raise it, with the stage's version, when the projection gives other values.
PROJECTION_VERSION = 1


class ShardProjection:
    """The student's shards for one teacher and source. `own` has the teacher's distributions for its `viewing`."""

    def __init__(
        self, own: TeacherLogits, viewing: Viewing, examples: Examples, plan: TeacherPlan, vocab_size: int
    ) -> None:
        assert viewing.pair
        self._own, self._sequences, self._examples, self._vocab_size = own, viewing.sequences, examples, vocab_size
        # With one vocabulary, the teacher's own entries have passed `min_prob` already, before they were rounded.
        self._storing = replace(plan.storing, min_prob=0) if viewing.pair.shares_ids else plan.storing
        width = min(plan.storing.top_k, vocab_size)
        self._projector = Projector(viewing.pair, vocab_size, width, plan.storing.temperature)
        self._salt = digest([PROJECTION_VERSION, viewing.pair.key, asdict(self._storing), vocab_size]).encode()
        self._spans = list(spans(examples, plan, vocab_size))

    @cached_property
    def inputs(self) -> list[ShardInput]:
        """Return the name and the examples of each shard, in order."""
        sharder = Sharder(self._examples)
        return [sharder.input_for(span, self._salt + self._made_from(links)) for span, links in self._with_links()]

    def store(self, stored: PartialShards, label: str) -> None:
        """Project each shard that `stored` lacks, and add it there."""
        with progress(f"{label}: projecting", len(self.inputs), "shards") as advance:
            for shard_input, (_, links) in zip(self.inputs, self._with_links(), strict=True):
                if shard_input.file not in stored.shards:
                    stored.add(shard_input.file, self._encode(shard_input, links))
                advance(1)

    def _with_links(self) -> Iterator[tuple[Span, np.ndarray]]:
        done = 0
        for first, end in self._spans:
            links = links_of(self._sequences, self._examples, range(first, end), done)
            yield (first, end), links
            done += len(links)

    def _made_from(self, links: np.ndarray) -> bytes:
        """Hash a shard's links, and the teacher's shards that they lead to, wherever in the source those lie."""
        relative, linked, manifest = links.copy(), has_row(links), self._own.manifest
        checksums = []
        if linked.any():
            lowest = int(links["sequence"][linked].min())
            (first, local), (last, _) = self._own.place_of(lowest), self._own.place_of(links["sequence"].max())
            relative["sequence"][linked] -= lowest - local
            checksums = [(each.file, manifest.files[each.file].sha256) for each in manifest.shards[first : last + 1]]
        return hashlib.sha256(relative.tobytes() + digest(checksums).encode()).digest()

    def _encode(self, shard_input: ShardInput, links: np.ndarray) -> bytes:
        from tokenkiln.distill.compute import DenseDistributions, encode_shard  # it imports torch

        labels = shard_input.tokens[shard_input.mask == 1]
        made, logsumexp = self._projector.project_links(self._own, self._sequences, links, labels)
        starts = np.append(0, np.cumsum(shard_input.mask, dtype=np.int64))[shard_input.offsets[:-1]]
        is_known = ~np.isnan(made.actual)
        totals = np.add.reduceat(np.where(is_known, -made.actual.astype(float), 0), starts)
        counts = np.add.reduceat(is_known.astype(np.int64), starts)
        losses = np.divide(totals, counts, out=np.full(len(totals), np.nan), where=counts > 0)
        without_row = Counter(REASONS[Kind(kind)] for kind in made.kinds[made.kinds >= Kind.MARKUP].tolist())
        dense = DenseDistributions(made.ids, made.logprobs, logsumexp, made.actual, losses, dict(without_row))
        facts = self._facts_behind(links)
        return encode_shard(shard_input, dense, self._storing, self._vocab_size, facts.dtype, facts.route, facts.probe)

    def _facts_behind(self, links: np.ndarray) -> ShardFacts:
        """Return the header of one of the teacher's shards that the links lead to, which says how it was computed."""
        if not has_row(links).any():
            return ShardFacts(dtype="float32", targets=0, loss=0, mass={})
        return self._own.shard(self._own.place_of(links["sequence"].max())[0]).facts


def take_earlier(names: set[str], stored: PartialShards, ctx: RunContext, plan: LogitsPlan) -> None:
    """Copy the shards with these names from earlier results on this machine. Others are quicker made than fetched."""
    for earlier in cached_results(ctx, ("logits", plan.teacher, plan.source), TeacherManifest, remote=False):
        for name in sorted(names & earlier.manifest.files.keys() - stored.shards.keys()):
            with tempfile.TemporaryDirectory(prefix=".", dir=stored.path) as folder:
                if earlier.fetch(name, file := Path(folder) / name):
                    stored.add(name, file.read_bytes())
        if names <= stored.shards.keys():
            return

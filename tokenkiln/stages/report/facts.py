"""Gathers the figures of a run from its manifests and indexes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tokenkiln.artifacts.examples import Examples, ExamplesManifest
from tokenkiln.artifacts.generated import Generated
from tokenkiln.artifacts.packed import Packed, PackedSource
from tokenkiln.artifacts.results import Headline, Results, ResultsManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import TrainedStudent
from tokenkiln.artifacts.tasks import TaskItems
from tokenkiln.artifacts.teacher import TeacherLogits, TeacherManifest
from tokenkiln.config.plans import ReportPlan
from tokenkiln.evaluation.comparing import Comparison, compare

_BINS = 30


@dataclass(frozen=True)
class SourceSummary:
    formatted: ExamplesManifest
    packed: PackedSource
    share: float  # of the training tokens
    median: int  # like the next, in tokens of an example
    longest: int


@dataclass(frozen=True)
class TeacherSummary:
    """Means over the targets of all of a teacher's sources."""

    targets: int
    loss: float
    mass: float
    shard_bytes_per_target: float
    mass_by_k: dict[int, float]

    @classmethod
    def of(cls, parts: Sequence[TeacherManifest]) -> "TeacherSummary":
        def mean(values: list[float]) -> float:
            return float(np.average(values, weights=[part.targets for part in parts]))

        return cls(
            targets=sum(part.targets for part in parts),
            loss=mean([part.loss for part in parts]),
            mass=mean([part.mass for part in parts]),
            shard_bytes_per_target=mean([part.shard_bytes_per_target for part in parts]),
            mass_by_k={int(k): mean([part.mass_by_k[k] for part in parts]) for k in parts[0].mass_by_k},
        )


@dataclass(frozen=True)
class ScoreSummary:
    model: str
    task: str
    headline: Headline
    manifest: ResultsManifest


class Facts:
    def __init__(self, plan: ReportPlan, site: Site) -> None:
        self.packed = Packed(site.input("packed"))
        self.sources = {name: Examples(site.input("formatted", name)) for name in plan.sources}
        # Shards are not hashed here: the report shows a few of their rows, and runs after every change.
        self.logits = {
            teacher: {
                source: TeacherLogits(site.input("logits", teacher, source), verify=False) for source in plan.sources
            }
            for teacher in plan.teachers
        }
        self.students = {name: TrainedStudent(site.input("students", name)).manifest for name in plan.students}
        self.generated = {name: Generated(site.input("generated", name)) for name in plan.generated}
        self.tasks = {name: TaskItems(site.input("tasks", name)) for name in plan.tasks}
        self._scored = [*plan.models, *plan.students]
        self.results = {(m, k): Results(site.input("eval", m, k)) for k in plan.tasks for m in self._scored}
        for covered in self.logits.values():
            for source, logits in covered.items():
                logits.require_tokens(self.sources[source].tokens_hash)

    def mix(self) -> list[SourceSummary]:
        total, summaries = max(self.packed.manifest.splits["train"].tokens, 1), []
        for packed in self.packed.manifest.sources:
            examples = self.sources[packed.name]
            lengths = np.diff(examples.offsets)
            share = packed.train.tokens / total
            summaries.append(
                SourceSummary(examples.manifest, packed, share, int(np.median(lengths)), int(lengths.max()))
            )
        return summaries

    def lengths(self) -> list[tuple[int, int]]:
        """The examples of all sources by length: where each bin starts, and how many it holds."""
        lengths = [np.diff(examples.offsets) for examples in self.sources.values()]
        step = max((int(each.max()) for each in lengths), default=0) // _BINS + 1
        counts = np.sum([np.bincount(each // step, minlength=_BINS) for each in lengths], axis=0)
        return [(number * step, int(count)) for number, count in enumerate(counts)] if lengths else []

    def teachers(self) -> dict[str, TeacherSummary]:
        summaries = {}
        for name, covered in self.logits.items():
            if parts := [logits.manifest for logits in covered.values() if len(logits)]:
                summaries[name] = TeacherSummary.of(parts)
        return summaries

    def scores(self) -> list[ScoreSummary]:
        return [
            ScoreSummary(model, task, results.headline(), results.manifest)
            for (model, task), results in self.results.items()
        ]

    def comparisons(self) -> list[Comparison]:
        found = (
            compare(task, first, second, self.results[first, task], self.results[second, task])
            for task in self.tasks
            for second, first in combinations(self._scored, 2)
        )
        return [comparison for comparison in found if comparison]

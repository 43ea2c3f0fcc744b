"""Gather the report's figures from a run's manifests and indexes, and find what a reader should look at first."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.distill.shards import TeacherLogits, TeacherManifest
from tokenkiln.evaluation.records import TaskItems
from tokenkiln.evaluation.results import Headline, Results, ResultsManifest
from tokenkiln.evaluation.statistics import Comparison, compare
from tokenkiln.evaluation.summary import describe_endings
from tokenkiln.preparation.records import ASKED_FOR, Examples, ExamplesManifest, Packed, PackedSource
from tokenkiln.preparation.samples import Generated
from tokenkiln.training.records import StudentManifest, TrainedStudent

_BINS = 30

_CUT_OFF = {
    "max_new_tokens": "outputs were cut off by max_new_tokens",
    "context": "outputs were cut off by the end of the context",
    "too_long": "prompts were too long, and count as wrong",
}


@dataclass(frozen=True)
class ReportPlan:
    """The plan of the `report` stage: the names of the entries to report on."""

    sources: list[str]
    teachers: list[str]
    tasks: list[str]
    models: list[str]
    students: list[str]
    generated: list[str] = field(default_factory=list)  # the sources whose answers a model wrote


@dataclass(frozen=True)
class SourceSummary:
    """The figures of one source, from formatting and from packing."""

    formatted: ExamplesManifest
    packed: PackedSource
    share: float  # the source's share of the training tokens
    median: int  # like the next, in tokens of an example
    longest: int


@dataclass(frozen=True)
class TeacherSummary:
    """Means over all of a teacher's sources, and over the targets that have a distribution."""

    targets: int
    taught_targets: int
    loss: float
    mass: float
    shard_bytes_per_target: float
    mass_by_k: dict[int, float]

    @classmethod
    def of(cls, parts: Sequence[TeacherManifest]) -> "TeacherSummary":
        """Average one teacher's manifests, weighted by their numbers of targets."""
        weights = [part.taught_targets for part in parts]

        def mean(values: list[float]) -> float:
            return float(np.average(values, weights=weights)) if any(weights) else 0.0

        return cls(
            targets=sum(part.targets for part in parts),
            taught_targets=sum(weights),
            loss=mean([part.loss for part in parts]),
            mass=mean([part.mass for part in parts]),
            shard_bytes_per_target=mean([part.shard_bytes_per_target for part in parts]),
            mass_by_k={int(k): mean([part.mass_by_k.get(k, part.mass) for part in parts]) for k in parts[0].mass_by_k},
        )


@dataclass(frozen=True)
class WithoutRow:
    """The targets of one source for which a teacher has no distribution, for one reason."""

    teacher: str
    source: str
    reason: str
    count: int
    share: float


@dataclass(frozen=True)
class ScoreSummary:
    """One model's result on one task."""

    model: str
    task: str
    headline: Headline
    manifest: ResultsManifest


class Facts:
    """The readers of every artifact that the report shows."""

    def __init__(self, plan: ReportPlan, ctx: RunContext) -> None:
        self.packed = Packed(ctx.input("packed"))
        self.sources = {name: Examples(ctx.input("formatted", name)) for name in plan.sources}
        # Shards are not hashed here: the report shows a few of their rows, and runs after every change.
        self.logits = {
            teacher: {
                source: TeacherLogits(ctx.input("logits", teacher, source), verify=False) for source in plan.sources
            }
            for teacher in plan.teachers
        }
        self.students = {name: TrainedStudent(ctx.input("students", name)).manifest for name in plan.students}
        self.generated = {name: Generated(ctx.input("generated", name)) for name in plan.generated}
        self.tasks = {name: TaskItems(ctx.input("tasks", name)) for name in plan.tasks}
        self._scored = [*plan.models, *plan.students]
        self.results = {(m, k): Results(ctx.input("eval", m, k)) for k in plan.tasks for m in self._scored}
        for covered in self.logits.values():
            for source, logits in covered.items():
                logits.require_tokens(self.sources[source].tokens_hash)

    def mix(self) -> list[SourceSummary]:
        """Return each source's figures, with its share of the training tokens."""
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
        """Return a histogram of all examples' lengths, as each bin's start and count."""
        lengths = [np.diff(examples.offsets) for examples in self.sources.values()]
        step = max((int(each.max()) for each in lengths), default=0) // _BINS + 1
        counts = np.sum([np.bincount(each // step, minlength=_BINS) for each in lengths], axis=0)
        return [(number * step, int(count)) for number, count in enumerate(counts)] if lengths else []

    def teachers(self) -> dict[str, TeacherSummary]:
        """Return the figures of each teacher that covers any source."""
        summaries = {}
        for name, covered in self.logits.items():
            if parts := [logits.manifest for logits in covered.values() if len(logits)]:
                summaries[name] = TeacherSummary.of(parts)
        return summaries

    def targets_without_row(self) -> list[WithoutRow]:
        """List why some targets have no distribution, for each teacher and source."""
        return [
            WithoutRow(teacher, source, reason, count, count / logits.manifest.targets)
            for teacher, covered in self.logits.items()
            for source, logits in covered.items()
            for reason, count in (logits.manifest.without_row or {}).items()
        ]

    def comparable_kls(self) -> list[dict[str, StudentManifest]]:
        """Group the students that have a `val_kl` by the teacher distributions that it was measured against."""
        groups: dict[object, dict[str, StudentManifest]] = {}
        for name, student in self.students.items():
            if student.val_kl is not None:  # an older manifest does not say which they were
                groups.setdefault(student.teaching.rows if student.teaching else (name,), {})[name] = student
        return list(groups.values())

    def scores(self) -> list[ScoreSummary]:
        """Return each model's result on each task."""
        return [
            ScoreSummary(model, task, results.headline(), results.manifest)
            for (model, task), results in self.results.items()
        ]

    def comparisons(self) -> list[Comparison]:
        """Compare every pair of models on every task whose metric can be paired."""
        found = (
            compare(task, first, second, self.results[first, task], self.results[second, task])
            for task in self.tasks
            for second, first in combinations(self._scored, 2)
        )
        return [comparison for comparison in found if comparison]


@dataclass(frozen=True)
class Warned:
    """A warning on the page, and the part of the run that it is about."""

    where: str
    text: str


@dataclass(frozen=True)
class Counted:
    """One reason why something was dropped, unread or noted, with its count in each source."""

    outcome: str
    reason: str
    counts: dict[str, int]

    @property
    def total(self) -> int:
        """Return the count over all sources."""
        return sum(self.counts.values())


def losses_of(source: SourceSummary) -> list[tuple[str, str, int]]:
    """List what was dropped, unread or noted in a source, each as an outcome, a reason and a count."""
    parts = (
        ("dropped in format", source.formatted.dropped),
        ("dropped in pack", source.packed.dropped),
        ("unread", source.formatted.unread or {}),
        ("kept", source.formatted.notes | {"truncated in pack": source.packed.truncated}),
    )
    return [(outcome, reason, count) for outcome, counts in parts for reason, count in counts.items() if count]


def count_losses(mix: list[SourceSummary]) -> list[Counted]:
    """Sum up `losses_of` over all sources, the largest first, without what the settings ask for."""
    found: dict[tuple[str, str], dict[str, int]] = {}
    for source in mix:
        for outcome, reason, count in losses_of(source):
            if reason not in ASKED_FOR:
                found.setdefault((outcome, reason), {})[source.packed.name] = count
    ranked = [Counted(*key, dict(sorted(counts.items(), key=lambda pair: -pair[1]))) for key, counts in found.items()]
    return sorted(ranked, key=lambda each: -each.total)


def find_warnings(facts: Facts) -> Iterator[Warned]:
    """Yield every warning that a stage stored, and one for each task or round with outputs that were cut off."""
    if facts.sources and not facts.packed.manifest.splits["val"].examples and facts.students:
        yield Warned("pack", "the validation split is empty, so no student has a validation loss")
    for name, generated in facts.generated.items():
        for note, count in generated.manifest.notes.items():
            yield Warned(f"source {name}", f"{note}, in {count:,} of the prompts that a model answered")
    for name, student in facts.students.items():
        for number, each in enumerate(student.rounds, 1):
            if each.cut_off > 0.5:
                yield Warned(f"student {name}", f"{each.cut_off:.0%} of the samples of round {number} were cut off")
    for name, task in facts.tasks.items():
        yield from (Warned(f"task {name}", text) for text in task.manifest.warnings)
    for score in facts.scores():
        where, ended = f"{score.model} on {score.task}", score.manifest.ended
        yield from (Warned(where, text) for text in score.manifest.warnings)
        for reason, text in _CUT_OFF.items():
            if ended.get(reason):
                yield Warned(where, f"{ended[reason]:,} of {sum(ended.values()):,} {text}")
        if faults := score.manifest.faults:
            yield Warned(where, f"some outputs give no answer, and count as wrong ({describe_endings(faults)})")

"""What a reader should look at first: warnings, drops and unread fields."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenkiln.artifacts.examples import NOT_KEPT, REJECTED_BY_CHECK, SPLIT
from tokenkiln.rows.choosing import BY_SAMPLE, BY_WHERE
from tokenkiln.stages.report.facts import Facts, SourceSummary

_ASKED_FOR = (BY_WHERE, BY_SAMPLE, REJECTED_BY_CHECK, NOT_KEPT, SPLIT)
_CUT_OFF = {
    "max_new_tokens": "outputs were cut off by max_new_tokens",
    "context": "outputs were cut off by the end of the context",
    "too_long": "prompts were too long, and count as wrong",
}


@dataclass(frozen=True)
class Warned:
    where: str
    text: str


@dataclass(frozen=True)
class Counted:
    """One reason, with its count in each source that has it."""

    outcome: str
    reason: str
    counts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())


def losses_of(source: SourceSummary) -> list[tuple[str, str, int]]:
    """Each outcome, with its reason or name and its count."""
    parts = (
        ("dropped in format", source.formatted.dropped),
        ("dropped in pack", source.packed.dropped),
        ("unread", source.formatted.unread or {}),
        ("kept", source.formatted.notes | {"truncated in pack": source.packed.truncated}),
    )
    return [(outcome, reason, count) for outcome, counts in parts for reason, count in counts.items() if count]


def losses(mix: list[SourceSummary]) -> list[Counted]:
    """The largest first, and without what the settings ask for."""
    found: dict[tuple[str, str], dict[str, int]] = {}
    for source in mix:
        for outcome, reason, count in losses_of(source):
            if reason not in _ASKED_FOR:
                found.setdefault((outcome, reason), {})[source.packed.name] = count
    ranked = [Counted(*key, dict(sorted(counts.items(), key=lambda pair: -pair[1]))) for key, counts in found.items()]
    return sorted(ranked, key=lambda each: -each.total)


def warnings(facts: Facts) -> Iterator[Warned]:
    if facts.sources and not facts.packed.manifest.splits["val"].examples and facts.students:
        yield Warned("pack", "the validation split is empty, so no student has a validation loss")
    for name, generated in facts.generated.items():
        for note, count in generated.manifest.notes.items():
            yield Warned(f"source {name}", f"{note}, in {count:,} of the prompts that a model answered")
    for name, task in facts.tasks.items():
        yield from (Warned(f"task {name}", text) for text in task.manifest.warnings)
    for score in facts.scores():
        where, ended = f"{score.model} on {score.task}", score.manifest.ended
        yield from (Warned(where, text) for text in score.manifest.warnings)
        for reason, text in _CUT_OFF.items():
            if ended.get(reason):
                yield Warned(where, f"{ended[reason]:,} of {sum(ended.values()):,} {text}")

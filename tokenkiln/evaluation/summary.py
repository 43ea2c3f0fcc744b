"""Score a task's predictions, sum them up into metrics, and word those for the terminal and the report."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import counted, quoted
from tokenkiln.evaluation.judges.records import JudgedBy
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import Accuracy, Headline, Outcome, ScoredItem
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import ScoringConfig, Unscorable
from tokenkiln.evaluation.statistics import combine_samples, mean_of, summarize_samples

_ENDINGS = {
    "end_token": "ended by themselves",
    "stop": "reached a stop string",
    "max_new_tokens": "hit max_new_tokens",
    "context": "filled the context",
    "too_long": "had too long a prompt",
    "generator": "ended by the generator",
    "filtered": "were stopped by the server's filter",
    "unfinished": "were refused or left unfinished",
    "failed": "got no answer from the server",
    "malformed": "could not be read",
    "unfinished_thought": "reasoned and never answered",
    "broken_call": "had a tool call that cannot be read",
    "stray_markup": "had the template's markup in their answer",
    "broken_character": "had a broken character",
}


@dataclass(frozen=True)
class Summary:
    """One model's results on one task, before they are stored."""

    records: list[ScoredItem]
    headline: Headline
    metrics: dict[str, object]  # for metrics.json, beside the headline and the breakdowns
    others: dict[str, float]  # the few of them that the report shows
    numbers: dict[str, float] = field(default_factory=dict)  # means of those that a user's generator gave
    warnings: list[str] = field(default_factory=list)
    judged_by: JudgedBy | None = None

    def breakdowns(self) -> dict[str, dict[str, Accuracy]]:
        """Return the main metric for each value of each group, such as for each family."""
        found: defaultdict[str, defaultdict[str, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
        for record in self.records if self.headline.pairs else ():
            for name, value in (record.groups or {}).items() if record.weight else ():
                found[name][value].append(record.outcome())
        return {name: {value: mean_of(groups[value]) for value in sorted(groups)} for name, groups in found.items()}


def summarize(
    key: str, scoring: ScoringConfig, items: Sequence[TaskItem], predictions: Sequence[Prediction], samples: int
) -> Summary:
    """Score every prediction, and compute the task's metrics. `predictions` has each item's samples in turn."""
    scorer = SCORERS[scoring.score]
    each = score_each(key, scoring, items, predictions)
    by_item = [each[start : start + samples] for start in range(0, len(each), samples)]
    records, extras = each, scorer.summarize(each)
    if samples > 1:
        records = [combine_samples(own, lambda a, b: scorer.agree(a, b, scoring)) for own in by_item]
        extras = {**extras, **summarize_samples(records, samples)}
    mean, is_share = mean_of([record.outcome() for record in records]), scorer.metric == "accuracy"
    headline = Headline(metric=scorer.metric, value=mean.accuracy, stderr=mean.stderr, n=mean.n, is_share=is_share)

    counts = Counter(text for own in by_item for text in {sample.warning for sample in own} if text)
    warnings = [f"{text} ({count:,} of {counted(len(items), 'item')})" for text, count in counts.items()]
    for name in (name for name, value in extras.items() if value is None):
        advice = ". It is for each answer: for whole texts, use score: perplexity" if name == "perplexity" else ""
        warnings.append(f"{name} is too large to give{advice}")
    hidden = {f"pass@{k}" for k in range(samples)}
    others = {
        name: value
        for name, value in extras.items()
        if value is not None and name not in hidden and not name.endswith("_stderr")
    }
    return Summary(records, headline, dict(extras), others, mean_numbers(each), warnings)


def score_each(
    key: str, scoring: ScoringConfig, items: Sequence[TaskItem], predictions: Sequence[Prediction]
) -> list[ScoredItem]:
    """Return a record for each prediction. `predictions` has each item's samples in turn."""
    samples = len(predictions) // len(items)
    return [_score(key, scoring, items[i // samples], prediction) for i, prediction in enumerate(predictions)]


def _score(key: str, scoring: ScoringConfig, item: TaskItem, prediction: Prediction) -> ScoredItem:
    if prediction.ended == "too_long":
        scored = ScoredItem.of(item, "", correct=False)
    elif not prediction.is_answered:
        scored = ScoredItem.of(item, (prediction.text or "").strip(), correct=False)
        scored.extracted = None  # so it has no vote
    else:
        try:
            scored = SCORERS[scoring.score].score(item, prediction, scoring)
        except Unscorable as error:
            raise KilnError(f"{key}: item {quoted(item.id)}: {error}. Mend it, or change score.") from None
    if len(item.answers) > 1:
        scored.answers = item.answers
    scored.describe(prediction)
    scored.numbers, scored.groups = prediction.numbers, item.groups
    return scored


def mean_numbers(scored: list[ScoredItem]) -> dict[str, float]:
    """Return the mean of each number that a user's generator gave."""
    numbers: defaultdict[str, list[float]] = defaultdict(list)
    for item in scored:
        for name, number in (item.numbers or {}).items():
            numbers[name].append(number)
    return {name: fmean(numbers[name]) for name in sorted(numbers)}


def describe_endings(counts: Mapping[str, int]) -> str:
    """Say in words how many outputs ended for each reason, or had each fault."""
    return ", ".join(f"{count:,} {_ENDINGS.get(reason, reason)}" for reason, count in counts.items())


def format_figure(value: float) -> str:
    """Write a metric's value with a number of digits that suits its size."""
    if abs(value) >= 1e6:
        return f"{value:.3g}"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}"


def score_line(headline: Headline, others: dict[str, float]) -> str:
    """Write the main metric with its error, and the other metrics, on one line."""
    error = "" if headline.stderr is None else f" ± {format_figure(headline.stderr)}"
    rest = "".join(f", {name} {format_figure(value)}" for name, value in others.items())
    return f"{headline.metric} {format_figure(headline.value)}{error}{rest}, n = {headline.n:,}"

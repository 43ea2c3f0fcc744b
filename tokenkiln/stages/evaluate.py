"""Scores one model's predictions on one task."""

from collections import defaultdict
from statistics import fmean

import msgspec

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.predictions import Prediction, Predictions
from tokenkiln.artifacts.results import Accuracy, Outcome, ResultsManifest, ScoredItem
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItem, TaskItems
from tokenkiln.config.plans import EvaluatePlan
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import Scorer, Unscorable
from tokenkiln.evaluation.statistics import accuracy
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import to_json
from tokenkiln.util.terminal import say
from tokenkiln.util.text import one_line, quoted


def evaluate(plan: EvaluatePlan, site: Site) -> None:
    scorer, predicted = SCORERS[plan.scoring.score], Predictions(site.input("predictions", plan.model, plan.task))
    items, predictions = TaskItems(site.input("tasks", plan.task)).read(), predicted.read()
    if len(items) != len(predictions) or predicted.manifest.request != scorer.request:
        raise KilnError(f"{predicted.path} was made for other items or another score. Run `dvc repro`.")
    scored = [_score(scorer, item, prediction, plan) for item, prediction in zip(items, predictions, strict=True)]

    overall = accuracy([item.correct for item in scored])
    extras, breakdowns = scorer.summarize(scored), _breakdowns(scored)
    metrics: dict[str, object] = {**msgspec.to_builtins(overall), **extras, "by_family": {}}
    for name, groups in breakdowns.items():
        # `dvc metrics show` prints these keys as they are.
        metrics[f"by_{name}"] = {one_line(value): group.accuracy for value, group in groups.items()}
    for name, mean in _mean_numbers(scored).items():
        if name in metrics:
            raise KilnError(
                f'models.{plan.model}.generator: "{name}" is the name of a metric. Give the number another.'
            )
        metrics[one_line(name)] = mean

    with writing(site, "eval", plan.model, plan.task, private=plan.private) as draft:
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        if plan.private:
            (draft.secret / "private_records.jsonl").write_bytes(json_lines(scored))
            outcomes = [Outcome(str(number), item.correct) for number, item in enumerate(scored, 1)]
            (draft.path / "records.jsonl").write_bytes(json_lines(outcomes))
        else:
            (draft.path / "records.jsonl").write_bytes(json_lines(scored))
        draft.manifest = ResultsManifest(
            score=plan.scoring.score, ended=predicted.manifest.ended, breakdowns=breakdowns
        )
    perplexity = f", perplexity {extras['perplexity']:.2f}" if "perplexity" in extras else ""
    say(
        f"evaluate {plan.model}-{plan.task}: accuracy {overall.accuracy:.4f} ± {overall.stderr:.4f}{perplexity}, "
        f"n = {overall.n:,} → {site.shown('eval', plan.model, plan.task)}"
    )


def _score(scorer: Scorer, item: TaskItem, prediction: Prediction, plan: EvaluatePlan) -> ScoredItem:
    if prediction.ended == "too_long":
        scored = ScoredItem.of(item, "", correct=False)
    else:
        try:
            scored = scorer.score(item, prediction, plan.scoring)
        except Unscorable as error:
            raise KilnError(f"tasks.{plan.task}: item {quoted(item.id)}: {error}. Mend it, or change score.") from None
    if len(item.answers) > 1:
        scored.answers = item.answers
    scored.ended, scored.numbers, scored.groups = prediction.ended, prediction.numbers, item.groups
    return scored


def _breakdowns(scored: list[ScoredItem]) -> dict[str, dict[str, Accuracy]]:
    outcomes: defaultdict[str, defaultdict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for item in scored:
        for name, value in (item.groups or {}).items():
            outcomes[name][value].append(item.correct)
    return {name: {value: accuracy(groups[value]) for value in sorted(groups)} for name, groups in outcomes.items()}


def _mean_numbers(scored: list[ScoredItem]) -> dict[str, float]:
    """Of the numbers that a user's generator gave beside its tokens."""
    numbers: defaultdict[str, list[float]] = defaultdict(list)
    for item in scored:
        for name, number in (item.numbers or {}).items():
            numbers[name].append(number)
    return {name: fmean(numbers[name]) for name in sorted(numbers)}

"""Scores one model's predictions on one task."""

from dataclasses import replace

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.predictions import Predictions
from tokenkiln.artifacts.results import Accuracy, ResultsManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItems
from tokenkiln.config.plans import EvaluatePlan, HarnessPlan
from tokenkiln.evaluation.harness import results as harness_results
from tokenkiln.evaluation.harness.replay import answered, replay
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.summary import Summary, summarize
from tokenkiln.evaluation.wording import score_line
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import to_json
from tokenkiln.util.terminal import say, warn
from tokenkiln.util.text import one_line

_WARNINGS_KEPT = 5  # of lm-eval's


def evaluate(plan: EvaluatePlan, site: Site) -> None:
    label, task = f"evaluate {plan.model}-{plan.task}", TaskItems(site.input("tasks", plan.task))
    predicted = Predictions(site.input("predictions", plan.model, plan.task))
    summary = _by_lm_eval(plan, plan.harness, site, task, predicted) if plan.harness else _by_us(plan, task, predicted)
    breakdowns = summary.breakdowns()
    metrics = _metrics(plan, summary, breakdowns)

    with writing(site, "eval", plan.model, plan.task, private=plan.private) as draft:
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        if plan.private:
            (draft.secret / "private_records.jsonl").write_bytes(json_lines(summary.records))
            outcomes = [record.outcome(str(number)) for number, record in enumerate(summary.records, 1)]
            (draft.path / "records.jsonl").write_bytes(json_lines(outcomes))
        else:
            (draft.path / "records.jsonl").write_bytes(json_lines(summary.records))
        draft.manifest = ResultsManifest(
            score="lm_eval" if plan.harness else plan.scoring.score,
            ended=predicted.manifest.ended,
            breakdowns=breakdowns,
            headline=summary.headline,
            others=summary.others,
            warnings=[*predicted.manifest.warnings, *summary.warnings],
        )
    for text in summary.warnings:
        warn(f"{label}: {text}.")
    say(f"{label}: {score_line(summary.headline, summary.others)} → {site.shown('eval', plan.model, plan.task)}")


def _by_us(plan: EvaluatePlan, task: TaskItems, predicted: Predictions) -> Summary:
    items, made = task.read(), predicted.manifest
    if len(items) * made.samples != made.count or made.request != SCORERS[plan.scoring.score].request:
        raise KilnError(f"{predicted.path} was made for other items or another score. Run `dvc repro`.")
    return summarize(f"tasks.{plan.task}", plan.scoring, items, predicted.read(), made.samples)


def _by_lm_eval(
    plan: EvaluatePlan, harness: HarnessPlan, site: Site, task: TaskItems, predicted: Predictions
) -> Summary:
    items, jobs = task.read(), task.manifest.jobs
    responses = answered(items, jobs, predicted.read(), chat=predicted.manifest.mode != "raw")
    results, logged = replay(harness, site, items, jobs, responses)
    summary = harness_results.summarize(harness.key, harness.name, plan.metric, results, items, responses)
    return replace(summary, warnings=[f"lm-eval: {text.rstrip('.')}" for text in logged[:_WARNINGS_KEPT]])


def _metrics(plan: EvaluatePlan, summary: Summary, breakdowns: dict[str, dict[str, Accuracy]]) -> dict[str, object]:
    headline = summary.headline
    metrics: dict[str, object] = {headline.column: headline.value, "stderr": headline.stderr, "n": headline.n}
    metrics |= summary.metrics | {"by_family": {}}
    for field, groups in breakdowns.items():
        # `dvc metrics show` prints these keys as they are.
        metrics[f"by_{field}"] = {one_line(value): group.accuracy for value, group in groups.items()}
    for name, mean in summary.numbers.items():
        if name in metrics:
            raise KilnError(
                f'models.{plan.model}.generator: "{name}" is the name of a metric. Give the number another.'
            )
        metrics[one_line(name)] = mean
    return metrics

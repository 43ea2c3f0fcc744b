"""The `evaluate` step: score one model's predictions on one task."""

from dataclasses import replace

from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import to_json
from tokenkiln.core.stage import Stage
from tokenkiln.core.terminal import one_line, say, warn
from tokenkiln.evaluation.config import LmEvalPlan
from tokenkiln.evaluation.lm_eval.results import group_responses, replay_responses, summarize_lm_eval
from tokenkiln.evaluation.planning import EvaluatePlan
from tokenkiln.evaluation.records import Accuracy, Predictions, ResultsManifest, TaskItems
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.summary import Summary, score_line, summarize

_WARNINGS_KEPT = 5  # how many of lm-eval's warnings are kept


def evaluate(plan: EvaluatePlan, ctx: RunContext) -> None:
    """Score the stored predictions, and write the task's metrics and a record for each item."""
    label, task = f"evaluate {plan.model}-{plan.task}", TaskItems(ctx.input("tasks", plan.task))
    predicted = Predictions(ctx.input("predictions", plan.model, plan.task))
    summary = _by_lm_eval(plan, plan.lm_eval, ctx, task, predicted) if plan.lm_eval else _by_us(plan, task, predicted)
    breakdowns = summary.breakdowns()
    metrics = _metrics(plan, summary, breakdowns)

    with write_artifact(ctx, "eval", plan.model, plan.task, private=plan.private) as draft:
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        if plan.private:
            (draft.secret / "private_records.jsonl").write_bytes(json_lines(summary.records))
            outcomes = [record.outcome(str(number)) for number, record in enumerate(summary.records, 1)]
            (draft.path / "records.jsonl").write_bytes(json_lines(outcomes))
        else:
            (draft.path / "records.jsonl").write_bytes(json_lines(summary.records))
        draft.manifest = ResultsManifest(
            score="lm_eval" if plan.lm_eval else plan.scoring.score,
            ended=predicted.manifest.ended,
            breakdowns=breakdowns,
            headline=summary.headline,
            others=summary.others,
            warnings=[*predicted.manifest.warnings, *summary.warnings],
        )
    for text in summary.warnings:
        warn(f"{label}: {text}.")
    say(f"{label}: {score_line(summary.headline, summary.others)} → {ctx.shown('eval', plan.model, plan.task)}")


def _by_us(plan: EvaluatePlan, task: TaskItems, predicted: Predictions) -> Summary:
    items, made = task.read(), predicted.manifest
    if len(items) * made.samples != made.count or made.request != SCORERS[plan.scoring.score].request:
        raise KilnError(f"{predicted.path} was made for other items or another score. Run `dvc repro`.")
    return summarize(f"tasks.{plan.task}", plan.scoring, items, predicted.read(), made.samples)


def _by_lm_eval(
    plan: EvaluatePlan, lm_eval: LmEvalPlan, ctx: RunContext, task: TaskItems, predicted: Predictions
) -> Summary:
    items, jobs = task.read(), task.manifest.jobs
    responses = group_responses(items, jobs, predicted.read(), chat=predicted.manifest.mode != "raw")
    results, logged = replay_responses(lm_eval, ctx, items, jobs, responses)
    summary = summarize_lm_eval(lm_eval.key, lm_eval.name, plan.metric, results, items, responses)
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


STAGE = Stage(name="evaluate", version=1, folder="eval", per=("model", "task"), plan_type=EvaluatePlan, run=evaluate)

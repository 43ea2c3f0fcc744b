"""The `evaluate` step: score one model's predictions on one task."""

from collections import Counter
from dataclasses import replace

from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import to_json
from tokenkiln.core.stage import Stage
from tokenkiln.core.terminal import one_line, say, tally, warn
from tokenkiln.evaluation.config import LmEvalPlan
from tokenkiln.evaluation.judged import JudgedAnswers
from tokenkiln.evaluation.judges.judging import Judging
from tokenkiln.evaluation.judges.records import VERDICTS
from tokenkiln.evaluation.lm_eval.results import group_responses, replay_responses, summarize_lm_eval
from tokenkiln.evaluation.planning import EvaluatePlan
from tokenkiln.evaluation.records import Prediction, Predictions, PredictionsManifest, TaskItems
from tokenkiln.evaluation.results import Accuracy, ResultsManifest
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.statistics import reasoning_lengths
from tokenkiln.evaluation.summary import Summary, describe_endings, score_line, summarize

_WARNINGS_KEPT = 5  # how many of lm-eval's warnings are kept


def evaluate(plan: EvaluatePlan, ctx: RunContext) -> None:
    """Score the stored predictions, and write the task's metrics and a record for each item."""
    task = TaskItems(ctx.input("tasks", plan.task))
    predicted = Predictions(ctx.input("predictions", plan.model, plan.task))
    made, predictions = predicted.manifest, predicted.read()
    if plan.lm_eval:
        summary = _by_lm_eval(plan, plan.lm_eval, ctx, task, predictions, chat=made.mode != "raw")
        _write(plan, ctx, made, predictions, summary)
    elif task.manifest.items * made.samples != made.count or made.request != SCORERS[plan.scoring.score].request:
        raise KilnError(f"{predicted.path} was made for other items or another score. Run `dvc repro`.")
    elif plan.judge:
        with Judging(plan.judge, ctx, STAGE.output(plan), plan.private) as judging:
            summary = JudgedAnswers(plan.judge, task.read(), predictions).summarize(judging)
            _write(plan, ctx, made, predictions, summary, judging)
    else:
        summary = summarize(f"tasks.{plan.task}", plan.scoring, task.read(), predictions, made.samples)
        _write(plan, ctx, made, predictions, summary)


def _write(
    plan: EvaluatePlan,
    ctx: RunContext,
    made: PredictionsManifest,
    predictions: list[Prediction],
    summary: Summary,
    judging: Judging | None = None,
) -> None:
    label = f"evaluate {plan.model}-{plan.task}"
    breakdowns, reasoning = summary.breakdowns(), reasoning_lengths(predictions)
    faults = dict(sorted(Counter[str](each.fault for each in predictions if each.fault).items()))
    metrics = _metrics(plan, summary, breakdowns)
    if faults:
        metrics["faults"] = faults
    if unanswered := sum(made.causes.values()):
        metrics["unanswered"] = unanswered
        text = f"{unanswered:,} of {made.count:,} outputs are unanswered, and count as wrong ({tally(made.causes)})"
        summary = replace(summary, warnings=[*summary.warnings, text])
    if reasoning:
        metrics["reasoning_tokens"] = reasoning.mean

    with write_artifact(ctx, "eval", plan.model, plan.task, private=plan.private) as draft:
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        if plan.private:
            (draft.secret / "private_records.jsonl").write_bytes(json_lines(summary.records))
            outcomes = [record.outcome(str(number)) for number, record in enumerate(summary.records, 1)]
            (draft.path / "records.jsonl").write_bytes(json_lines(outcomes))
        else:
            (draft.path / "records.jsonl").write_bytes(json_lines(summary.records))
        if judging:
            judging.write(draft.path)
        draft.manifest = ResultsManifest(
            score="lm_eval" if plan.lm_eval else plan.scoring.score,
            ended=made.ended,
            breakdowns=breakdowns,
            headline=summary.headline,
            others=summary.others,
            warnings=[*made.warnings, *summary.warnings],
            faults=faults,
            reasoning=reasoning,
            prompt_tokens=made.prompt_tokens if made.route == "server" else 0,
            tokens=made.tokens if made.route == "server" else 0,
            judged_by=summary.judged_by,
        )
    if faults:
        warn(f"{label}: some outputs give no answer, and count as wrong ({describe_endings(faults)}).")
    for text in summary.warnings:
        warn(f"{label}: {text}.")
    line = score_line(summary.headline, summary.others) + (f", {unanswered:,} unanswered" if unanswered else "")
    say(f"{label}: {line} → {ctx.shown('eval', plan.model, plan.task)}")


def _by_lm_eval(
    plan: EvaluatePlan, lm_eval: LmEvalPlan, ctx: RunContext, task: TaskItems, predictions: list[Prediction], chat: bool
) -> Summary:
    items, jobs = task.read(), task.manifest.jobs
    responses = group_responses(items, jobs, predictions, chat)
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


STAGE: Stage[EvaluatePlan] = Stage(
    name="evaluate",
    version=2,
    folder="eval",
    per=("model", "task"),
    plan_type=EvaluatePlan,
    run=evaluate,
    model_work=(VERDICTS,),
)

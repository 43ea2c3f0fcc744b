"""The `score` stage: score one model on all tasks, with one load of the model.

For each task it has three steps: `pretokenize`, `predict` and `evaluate`. `steps.py` runs only those that have changed.
"""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import to_json
from tokenkiln.core.ownership import keep_folder
from tokenkiln.core.result_cache import keeping_history
from tokenkiln.core.stage import Stage, read_plan
from tokenkiln.core.terminal import counted, muted, say
from tokenkiln.evaluation import evaluate, predict, pretokenize
from tokenkiln.evaluation.planning import EvaluatePlan, ScorePlan, plan_scoring
from tokenkiln.evaluation.results import Results
from tokenkiln.evaluation.steps import ScoresManifest, Steps, is_edited
from tokenkiln.models import resident


def score(plan: ScorePlan, ctx: RunContext) -> None:
    """Run or restore every step for one model, and write its main metric on each task."""
    tasks, steps = plan.tasks.values(), Steps(plan.model, ctx)
    with keeping_history(ctx), resident.keeping_models():
        _predict_all(plan, steps)
        for task in tasks:
            if _may_load_a_model(task.evaluate):
                resident.unload()
            if not task.evaluate.judge:
                steps.make(evaluate.STAGE, task.evaluate)
        _judge_all(plan, steps, ctx)

    for step in STAGE.steps:  # DVC needs each of these folders, and warns about an empty one
        if not (tasks or ctx.scratch):
            keep_folder(ctx.output(step.folder, plan.model))
    with write_artifact(ctx, "scores", plan.model) as draft:
        (draft.path / "metrics.json").write_bytes(to_json({plan.model: _main_metrics(plan, ctx)}))
        draft.manifest = ScoresManifest(steps=steps.made)
    steps.finish()
    summary = f"{counted(len(tasks), 'task')}, predictions made for {steps.computed['predict']:,}"
    say(f"score {plan.model}: {summary} → {ctx.shown('eval', plan.model)}")


def _predict_all(plan: ScorePlan, steps: Steps) -> None:
    """Make all prompts first, so that a mistake in the last task shows before the model is loaded."""
    for task in plan.tasks.values():
        steps.make(pretokenize.STAGE, task.pretokenize)
    for task in plan.tasks.values():
        steps.make(predict.STAGE, task.predict)


def _judge_all(plan: ScorePlan, steps: Steps, ctx: RunContext) -> None:
    """Evaluate the tasks that have a judge, with one load of each judge for this model and for those after it.

    The later models predict and are judged in a scratch folder. Their own stages then find all that in journals.
    """
    judges = {name: task.evaluate.judge for name, task in plan.tasks.items() if task.evaluate.judge}
    loads_judge = any(
        not (
            judge.model.runs_elsewhere(ctx.runtime.servers)
            or steps.is_stored(evaluate.STAGE, plan.tasks[name].evaluate)
        )
        for name, judge in judges.items()
    )
    with tempfile.TemporaryDirectory(dir=ctx.work, prefix="ahead-") as scratch:
        ready = []
        for later in _later_models(plan, ctx) if loads_judge else ():
            say(f"score {plan.model}: {later.model} predicts now, so that the judge is loaded once")
            with suppress(KilnError):  # its own stage will meet the same fault, and report it
                _predict_all(later, ahead := Steps(later.model, replace(ctx, scratch=Path(scratch))))
                ready.append((later, ahead))
        for name in sorted(judges, key=lambda name: repr(judges[name].model.identity)):
            steps.make(evaluate.STAGE, plan.tasks[name].evaluate)
            for later, ahead in ready:
                with suppress(KilnError), muted():
                    ahead.make(evaluate.STAGE, later.tasks[name].evaluate)


def _later_models(current: ScorePlan, ctx: RunContext) -> Iterator[ScorePlan]:
    """Yield the plans of the models that this run scores after the current one. No student is trained before them."""
    run, names = ctx.dvc_run, [each.removeprefix("score@") for each in ctx.planned if each.startswith("score@")]
    if not run or not run.is_whole or run.repeats_work or any(is_edited(step, ctx) for step in STAGE.steps):
        return
    for name in names[names.index(current.model) + 1 :]:
        later = read_plan(ctx.root, "score", name, ScorePlan)
        if _is_student(later) == _is_student(current) and not _needs_own_process(later, ctx):
            yield later


def _is_student(plan: ScorePlan) -> bool:
    return any(task.predict.weights and task.predict.weights.output for task in plan.tasks.values())


def _may_load_a_model(plan: EvaluatePlan) -> bool:
    """Say whether a task's metric may be a model of its own, as BLEURT is, and so may need the GPU."""
    return bool(plan.lm_eval and (plan.lm_eval.own_folder or plan.lm_eval.allow_code))


def _main_metrics(plan: ScorePlan, ctx: RunContext) -> dict[str, dict[str, float]]:
    """Return one figure for each task, since each figure is a column of `dvc exp show`."""
    headlines = {task: Results(ctx.output("eval", plan.model, task)).headline() for task in plan.tasks}
    return {task: {headline.column: headline.value} for task, headline in headlines.items()}


def _needs_own_process(plan: ScorePlan, ctx: RunContext) -> bool:
    return any(predict.STAGE.needs_own_process(task.predict, ctx) for task in plan.tasks.values())


STAGE: Stage[ScorePlan] = Stage(
    name="score",
    version=1,
    folder="scores",
    per=("model",),
    plan_type=ScorePlan,
    plans=plan_scoring,
    run=score,
    steps=(pretokenize.STAGE, predict.STAGE, evaluate.STAGE),
    user_code=lambda plan: next(
        filter(None, (predict.generator_key(task.predict) for task in plan.tasks.values())), None
    ),
    needs_own_process=_needs_own_process,
)

"""Scores one model on all tasks, with one load of the model. Only the steps that have no earlier result are run."""

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.ownership import keep_folder
from tokenkiln.artifacts.results import Results
from tokenkiln.artifacts.scores import ScoresManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import EvaluatePlan, ScorePlan
from tokenkiln.engines import resident
from tokenkiln.stages.score.steps import Steps
from tokenkiln.stages.table import STAGES
from tokenkiln.util.files import to_json
from tokenkiln.util.terminal import say
from tokenkiln.util.text import counted


def score(plan: ScorePlan, site: Site) -> None:
    tasks, steps = plan.tasks.values(), Steps(plan.model, site)
    # All prompts come first, so that a mistake in the last task shows before the model is loaded.
    for task in tasks:
        steps.make(task.pretokenize)
    with resident.keeping_models():
        for task in tasks:
            steps.make(task.predict)
    if any(_may_load_a_model(task.evaluate) for task in tasks):
        resident.unload()
    for task in tasks:
        steps.make(task.evaluate)

    for step in STAGES["score"].steps:  # DVC needs each of these folders, and warns about an empty one
        if not (tasks or site.scratch):
            keep_folder(site.output(STAGES[step].folder, plan.model))
    with writing(site, "scores", plan.model) as draft:
        (draft.path / "metrics.json").write_bytes(to_json({plan.model: _main_metrics(plan, site)}))
        draft.manifest = ScoresManifest(steps=steps.made)
    steps.finish()
    summary = f"{counted(len(tasks), 'task')}, predictions made for {steps.computed['predict']:,}"
    say(f"score {plan.model}: {summary} → {site.shown('eval', plan.model)}")


def _may_load_a_model(plan: EvaluatePlan) -> bool:
    """A metric in a user's task file or from the Hub may be a model of its own, as BLEURT is."""
    return bool(plan.harness and (plan.harness.own_folder or plan.harness.allow_code))


def _main_metrics(plan: ScorePlan, site: Site) -> dict[str, dict[str, float]]:
    """One figure for each task, since each is a column of `dvc exp show`."""
    headlines = {task: Results(site.output("eval", plan.model, task)).headline() for task in plan.tasks}
    return {task: {headline.column: headline.value} for task, headline in headlines.items()}

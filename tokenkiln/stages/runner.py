"""Runs a stage in this process: on its stored plan, or with Hydra overrides into a scratch folder."""

import dataclasses
import gc
import sys
from collections.abc import Callable
from pathlib import Path

from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import FormatPlan, Plan, PredictPlan, ReportPlan, ScorePlan
from tokenkiln.engines.resident import keeping_models
from tokenkiln.stages.table import STAGES, running, stage_of
from tokenkiln.util.dvc_run import DvcRun
from tokenkiln.util.errors import choose, reported
from tokenkiln.util.hub import refuse_hub_kernels


def run_here(stage: str, names: list[str], overrides: list[str], run: DvcRun | None) -> None:
    """Run the stage once for each of the names."""
    stage = choose("stage", stage, ["configure", *STAGES])
    if stage == "configure":
        _configure()
    else:
        run_plans(*(_trial(stage, names, overrides) if overrides else stored_plans(stage, names, run)))


def run_plans(plans: list[Plan], site: Site) -> None:
    """Run each plan's stage. A model that neighbouring plans share is loaded once."""
    refuse_hub_kernels()
    with keeping_models():
        for plan in plans:
            stage_of(plan).run(plan, site)


def needs_own_process(plan: Plan, site: Site) -> bool:
    """Say whether the worker must unload its model before this plan, and end after it.

    A user's code may take the GPU, and keep it for as long as its process lives. On Ray, `format` needs the cores that
    a model's workers hold. `report` is the last stage.
    """
    if isinstance(plan, FormatPlan):
        return bool(plan.check_code) or site.runtime.uses_ray
    if isinstance(plan, ScorePlan):
        return any(needs_own_process(steps.predict, site) for steps in plan.tasks.values())
    return isinstance(plan, ReportPlan) or (isinstance(plan, PredictPlan) and bool(plan.generator))


def _configure() -> None:
    """It runs on every `dvc repro`, and mostly imports. Collecting garbage meanwhile would take a fifth of its time."""
    refuse_hub_kernels()
    gc.disable()
    try:
        from tokenkiln.stages.configure.run import configure

        configure(Path.cwd())
    finally:
        gc.enable()


def run(stage: str, kind: type, work: Callable[[Plan, Site], None]) -> None:
    """What the first release's scripts call. A user may have put a function of their own in place of ours."""
    overrides = [word for word in sys.argv[1:] if "=" in word or word.startswith("~")]
    names = [word for word in sys.argv[1:] if word not in overrides]
    with reported():
        plans, site = _trial(stage, names, overrides) if overrides else stored_plans(stage, names, None)
        for plan in plans:
            with running(STAGES[stage].address(plan), plan, site):
                work(plan, site)


def stored_plans(stage: str, names: list[str], run: DvcRun | None) -> tuple[list[Plan], Site]:
    """Read what `configure` wrote for these runs of a stage."""
    site = dataclasses.replace(Site.load(Path.cwd()), dvc_run=run)
    return [STAGES[stage].read_plan(site, name) for name in names or [""]], site


def _trial(stage: str, names: list[str], overrides: list[str]) -> tuple[list[Plan], Site]:
    from tokenkiln.stages.configure.run import resolve

    resolved = resolve(Path.cwd(), overrides)
    plans = {name: plan for (its_stage, name), plan in resolved.plans.items() if its_stage == stage}
    site = resolved.site
    resolved.folders.refuse_inputs_in_outputs(site.data / "scratch")
    site = dataclasses.replace(site, scratch=site.data / "scratch", runtime=with_environment(site.runtime))
    return [plans[choose(stage, name, plans)] for name in names or plans], site

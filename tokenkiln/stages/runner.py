"""Runs a stage from its script: on its plan under DVC, or with Hydra overrides into a scratch folder."""

import atexit
import dataclasses
import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import Plan, plan_path
from tokenkiln.stages.table import STAGES, running
from tokenkiln.util.errors import KilnError, choose, reported

SomePlan = TypeVar("SomePlan")


def run_stage(name: str) -> None:
    """The whole of a script in a workspace's stages/ folder: `python -m stages.STAGE [NAME ...] [key=value ...]`."""
    atexit.register(gc.freeze)  # otherwise Python searches all objects for garbage just before it exits
    with reported():
        name = choose("stage", name, ["configure", *STAGES])
        if name == "configure":
            _configure()
            return
        plans, site = _asked_for(name, STAGES[name].plan)
        for plan in plans.values():
            STAGES[name].run(plan, site)


def _configure() -> None:
    """It runs on every `dvc repro`, and mostly imports. Collecting garbage meanwhile would take a fifth of its time."""
    gc.disable()
    try:
        from tokenkiln.stages.configure.run import configure

        configure(Path.cwd())
    finally:
        gc.enable()


def run(stage: str, kind: type[SomePlan], work: Callable[[SomePlan, Site], None]) -> None:
    """What the first release's scripts call. A user may have put a function of their own in place of ours."""
    with reported():
        plans, site = _asked_for(stage, kind)
        for name, plan in plans.items():
            with running(f"{stage}@{name}" if name else stage, plan, site):
                work(plan, site)


def _asked_for(stage: str, kind: type[SomePlan]) -> tuple[dict[str, SomePlan], Site]:
    """The plans that the command line names, by their runs' names."""
    overrides = [word for word in sys.argv[1:] if "=" in word or word.startswith("~")]
    names = [word for word in sys.argv[1:] if word not in overrides]
    if overrides:
        plans, site = _trial(stage, names, overrides)
        return cast(dict[str, SomePlan], plans), site
    site = Site.load(Path.cwd())
    return {name: _read_plan(site, stage, name, kind) for name in names or [""]}, site


def _read_plan(site: Site, stage: str, name: str, kind: type[SomePlan]) -> SomePlan:
    path = plan_path(stage, name)
    if not (site.root / path).exists():
        raise KilnError(
            f"{path} does not exist. Run `dvc repro`, or try one stage with overrides: "
            f"python -m stages.{stage} [NAME] key=value"
        )
    try:
        return msgspec.convert(json.loads((site.root / path).read_bytes())["plan"], kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise KilnError(f"{path} cannot be read ({error}). Run `dvc repro`, which writes it again.") from None


def _trial(stage: str, names: list[str], overrides: list[str]) -> tuple[dict[str, Plan], Site]:
    from tokenkiln.stages.configure.run import resolve

    resolved = resolve(Path.cwd(), overrides)
    plans = {name: plan for (its_stage, name), plan in resolved.plans.items() if its_stage == stage}
    site = resolved.site
    resolved.folders.refuse_inputs_in_outputs(site.data / "scratch")
    site = dataclasses.replace(site, scratch=site.data / "scratch", runtime=with_environment(site.runtime))
    chosen = [choose(stage, name, plans) for name in names or plans]
    return {name: plans[name] for name in chosen}, site

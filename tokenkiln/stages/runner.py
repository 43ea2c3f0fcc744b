"""Runs a stage's function: on its plan under DVC, or with Hydra overrides into a scratch folder."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import plan_path
from tokenkiln.config.typed import build
from tokenkiln.util.errors import KilnError, choose, reported

Plan = TypeVar("Plan")


def run(stage: str, kind: type[Plan], work: Callable[[Plan, Site], None]) -> None:
    """`python -m stages.STAGE [NAME] [key=value ...]`"""
    overrides = [word for word in sys.argv[1:] if "=" in word or word.startswith("~")]
    names = [word for word in sys.argv[1:] if word not in overrides]
    with reported():
        plans, site = _trial(stage, names, overrides) if overrides else _planned(stage, names)
        for name, plan in plans.items():
            with site.lock(f"{stage}@{name}" if name else stage):
                work(build(kind, plan, stage), site)


def _planned(stage: str, names: list[str]) -> tuple[dict[str, object], Site]:
    site = Site.load(Path.cwd())
    plans: dict[str, object] = {}
    for name in names or [""]:
        path = site.root / plan_path(stage, name)
        if not path.exists():
            raise KilnError(
                f"{plan_path(stage, name)} does not exist. Run `dvc repro`, or try one stage with overrides: "
                f"python -m stages.{stage} [NAME] key=value"
            )
        plans[name] = json.loads(path.read_bytes())["plan"]
    return plans, site


def _trial(stage: str, names: list[str], overrides: list[str]) -> tuple[dict[str, object], Site]:
    from tokenkiln.stages.configure.run import resolve

    resolved = resolve(Path.cwd(), overrides)
    plans = {name: dataclasses.asdict(plan) for (kind, name), plan in resolved.plans.items() if kind == stage}
    site = resolved.site
    site = dataclasses.replace(site, scratch=site.data / "scratch", runtime=with_environment(site.runtime))
    return {name: plans[choose(stage, name, plans)] for name in names or plans}, site

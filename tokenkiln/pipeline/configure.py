"""The `configure` stage: check the settings, write every stage's plan, and keep data/ in step with the plans.

It also keeps a private task's rows out of git, and out of what other entries share.
"""

import dataclasses
import os
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tokenkiln.chat.config import DEFAULT_TOKENIZER
from tokenkiln.core.context import RunContext
from tokenkiln.core.dvc_files import remember_runs
from tokenkiln.core.dvc_run import DvcRun
from tokenkiln.core.errors import KilnError, Mistakes
from tokenkiln.core.files import HashCache, to_json
from tokenkiln.core.pins import Pins
from tokenkiln.core.scripts import UPGRADE_ADVISED, UPGRADE_NEEDED, is_outdated, was_made_without
from tokenkiln.core.settings import GROUPS
from tokenkiln.core.stage import PlanContext, plan_path
from tokenkiln.core.terminal import say, warn
from tokenkiln.core.user_files import as_they_are
from tokenkiln.data.config import RowsPlan
from tokenkiln.evaluation.config import TaskPlan
from tokenkiln.models.pinning import pin_servers
from tokenkiln.pipeline.folders import Folders, Outputs
from tokenkiln.pipeline.params import Params, load_params, validate_entries
from tokenkiln.pipeline.registry import STAGES, stage_of
from tokenkiln.preparation.download import DownloadPlan


@dataclass(frozen=True)
class PlannedRun:
    """The checked settings of a workspace, and the plan of every stage's every run."""

    params: Params
    plans: dict[tuple[str, str], Any]  # (stage, name) → plan, in an order in which they can run
    pins: Pins
    ctx: RunContext

    def plan_files(self) -> dict[str, bytes]:
        """Return the content of each plan's file, by its path from the workspace's folder."""
        return {
            plan_path(stage, name): to_json(STAGES[stage].stored_plan(plan, self.ctx.root, self.pins))
            for (stage, name), plan in self.plans.items()
        }

    @property
    def folders(self) -> Folders:
        """Return the keeper of the output folders that these plans ask for."""
        return Folders(self.ctx, self.plans.values(), self.pins.inputs)


def plan_run(root: Path, overrides: Sequence[str] = ()) -> PlannedRun:
    """Check the settings and plan every stage, changing nothing that DVC or git tracks."""
    if is_outdated(root):
        raise KilnError(UPGRADE_NEEDED)
    if was_made_without(root, "stages/score.py"):
        warn(UPGRADE_ADVISED)
    mistakes = Mistakes()
    params = load_params(root, overrides, mistakes)
    validate_entries(params, mistakes)
    hashes = HashCache(RunContext(root).work / "hashes.json")
    pins = Pins(root, hashes.sha256, [DEFAULT_TOKENIZER])
    pin_servers(params.served_entries(), pins)
    ctx = RunContext(root, params.runtime, pins.locations)
    planning = PlanContext(params, pins, mistakes, ctx, Outputs(root).holds)
    for stage in STAGES.values():
        planning.plans.extend(list(stage.plans(planning)))
    codes = {stage_of(plan).user_code(plan) for plan in planning.plans}
    pins.reads = {key: as_they_are(ctx, reads, hashes) for key, reads in pins.reads.items() if key in codes}
    hashes.save()
    with mistakes.noting("private"):
        refuse_shared_private_rows(planning.plans)
    mistakes.raise_any()
    plans = {}
    for plan in planning.plans:
        stage = stage_of(plan)
        plans[stage.name, stage.run_name(plan)] = plan
        ctx.planned.append(stage.address(plan))
    planned = PlannedRun(params, plans, pins, ctx)
    planned.folders.refuse_inputs_in_outputs(ctx.data)
    return planned


def configure(root: Path, run: DvcRun | None = None) -> PlannedRun:
    """Plan the run, and write the pins, the plans and the folders that the stages need. `run` is DVC's, if any."""
    planned = plan_run(root)
    folders = planned.folders
    folders.refuse_other_files()
    keep_private_files_from_git(planned.plans.values(), planned.ctx)
    planned.pins.save()
    dataclasses.replace(planned.ctx, dvc_run=run).save()
    remember_runs(planned.ctx, tuple(f"data/{stage.folder}/" for stage in STAGES.values() if stage.model_work))
    if run:
        folders.keep_uncached_work()
    folders.write_plans(planned.plan_files())
    folders.shape()
    folders.refuse_files_beside_steps()
    counts = ", ".join(f"{group}: {len(getattr(planned.params, group))}" for group in GROUPS)
    say(f"configure: {len(planned.plans)} plans ({counts}) → data/plans")
    return planned


def refuse_shared_private_rows(plans: Iterable[Any]) -> None:
    """Raise an error if a source or a public task reads a private task's rows, and so would share them."""
    private: list[RowsPlan] = []
    shared: list[RowsPlan] = []
    for plan in plans:
        if isinstance(plan, DownloadPlan):
            shared.append(plan.rows)
        elif isinstance(plan, TaskPlan) and plan.rows:
            (private if plan.private else shared).extend(rows for rows in (plan.rows, plan.answers) if rows)
            if plan.shots and not plan.private:
                shared.append(plan.shots)
    for secret, other in product(private, shared):
        if names := [name for name, sha256 in other.origin.files.items() if sha256 in secret.origin.files.values()]:
            what = names[0]
        elif secret.origin.repo and _hub_rows(secret) == _hub_rows(other):
            what = secret.origin.repo
        else:
            continue
        raise KilnError(
            f"{other.origin.key}: it reads {what}, which holds the private {secret.origin.key}, so those rows would be "
            "trained on or shared. Move the file, or name only the other files."
        )


def _hub_rows(rows: RowsPlan) -> tuple[str | None, ...]:
    return rows.origin.repo, rows.reading.name, rows.reading.split or "train"


def keep_private_files_from_git(plans: Iterable[Any], ctx: RunContext) -> None:
    """List each private task's files in git's local excludes, unless git ignores them already."""
    for plan in plans:
        if not (isinstance(plan, TaskPlan) and plan.private):
            continue
        origins = [rows.origin for rows in (plan.rows, plan.shots, plan.answers) if rows]
        for origin in origins:
            for name in origin.files:
                _exclude(ctx.root.resolve(), Path(ctx.locations[origin.key], name).resolve(), origin.key)


def _exclude(root: Path, file: Path, key: str) -> None:
    def git(*args: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *args], cwd=root, capture_output=True, text=True, check=False)

    if git("--literal-pathspecs", "ls-files", "--error-unmatch", str(file)).returncode == 0:
        name = shlex.quote(os.path.relpath(file, root))
        raise KilnError(
            f"{key} is private, but git tracks its file, so the next commit would share it. Run `git rm --cached "
            f"{name}`, which leaves the file on disk. If you have committed it before, it stays in git's history."
        )
    for pointer in (Path(f"{place}.dvc") for place in (file, *file.parents) if root in place.parents):
        if pointer.is_file():
            name = shlex.quote(os.path.relpath(pointer, root))
            raise KilnError(f"{key} is private, but `dvc push` would share its file. Run `dvc remove {name}`.")
    if git("check-ignore", "-q", str(file)).returncode != 1:  # ignored already, or outside the repository
        return
    top, exclude = git("rev-parse", "--show-toplevel", "--git-path", "info/exclude").stdout.splitlines()
    pattern = "".join(f"\\{c}" if c in "*?[]\\ " else c for c in file.relative_to(top).as_posix())
    (root / exclude).parent.mkdir(exist_ok=True)
    with (root / exclude).open("a", encoding="utf-8") as patterns:
        patterns.write(f"\n/{pattern}\n")
    say(f"{key} is private, so {file.name} is now listed in {exclude}")

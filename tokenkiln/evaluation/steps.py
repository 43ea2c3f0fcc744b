"""Run a step of the `score` stage only if its plan, code or inputs have changed, and otherwise restore its result.

DVC deletes all of a model's results before it runs the stage, but they stay in DVC's cache and on its remote. So the
manifest of data/scores/M lists each step's files by their hashes, and a later run restores them from there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenkiln.core.artifact import AnyArtifact, Manifest, put_in_place
from tokenkiln.core.context import RunContext
from tokenkiln.core.dvc_run import STAGE_VARIABLE
from tokenkiln.core.dvc_store import DvcStore, file_md5, is_intact, open_store
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.ownership import named_files
from tokenkiln.core.result_cache import cached_results, fetch_stored
from tokenkiln.core.retired import has_work, retire
from tokenkiln.core.scripts import has_edits
from tokenkiln.core.stage import Stage
from tokenkiln.evaluation.planning import EvaluatePlan, PredictPlan, PretokenizePlan
from tokenkiln.evaluation.records import Predictions
from tokenkiln.evaluation.results import Results
from tokenkiln.models import resident

StepFiles = dict[str, str]  # a file's name → its MD5, under which DVC stores it

StepPlan = PretokenizePlan | PredictPlan | EvaluatePlan


class ScoresManifest(Manifest, kw_only=True):
    """The manifest of data/scores/M, which says where each step's files are found in DVC's cache."""

    steps: dict[str, StepFiles]  # by a hash of the step's plan, code and inputs


def is_edited(step: Stage[Any], ctx: RunContext) -> bool:
    """Say whether the user has edited the step's script."""
    return has_edits(ctx.root / "stages" / f"{step.name}.py")


class Steps:
    """The steps of one model's `score` stage, each of which is restored from an earlier run if possible."""

    def __init__(self, model: str, ctx: RunContext) -> None:
        self._model, self._ctx = model, ctx
        self.made: dict[str, StepFiles] = {}
        self.computed = Counter[str]()  # how often each step was run
        self._set_aside: list[Path] = []
        self._known: dict[str, StepFiles] = {}
        self._earlier = iter(()) if ctx.dvc_run and ctx.dvc_run.repeats_work else self._earlier_manifests()

    def make(self, stage: Stage[Any], plan: StepPlan) -> None:
        """Put the step's result in its place under data/."""
        ctx, files = self._ctx, self._find(self._key(stage, plan))
        if not (files and self._restore(stage, plan, files)):
            self._run(stage, plan)
            self.computed[stage.name] += 1
            folder = ctx.output(*stage.output(plan))
            files = {name: file_md5(folder / name) for name in sorted(named_files(folder))}
            # DVC stores nothing of a stage whose later step fails.
            if has_work(folder, stage.model_work) and not ctx.scratch:
                self._set_aside.append(retire(ctx, folder, stage.model_work))
            if _has_failures(plan, folder):
                return  # so that the next run asks again for what a server did not answer
        self.made[self._key(stage, plan)] = files  # the plan may have gained files that a user's generator has read

    def is_stored(self, stage: Stage[Any], plan: StepPlan) -> bool:
        """Say whether an earlier run has recorded the step's result."""
        return bool(self._find(self._key(stage, plan)))

    def _key(self, stage: Stage[Any], plan: StepPlan) -> str:
        inputs = [AnyArtifact(self._ctx.input(*parts)).manifest.checksum for parts in _inputs(plan)]
        return digest([stage.stored_plan(plan, self._ctx.root), inputs])[:32]

    def _run(self, stage: Stage[Any], plan: StepPlan) -> None:
        """Run the step here or, if the user has edited its script, by that script."""
        ctx = self._ctx
        if ctx.scratch or not is_edited(stage, ctx):
            stage.execute(plan, ctx)
            return
        resident.unload()
        command = [sys.executable, "-m", f"stages.{stage.name}", stage.run_name(plan)]
        # Without DVC's variable, the script leaves the run's worker alone. This may be that worker.
        environment = {name: value for name, value in os.environ.items() if name != STAGE_VARIABLE}
        if subprocess.run(command, cwd=ctx.root, env=environment, check=False).returncode:
            raise KilnError(f"`python {' '.join(command[1:])}` failed. It runs by itself, since it has your edits.")

    def finish(self) -> None:
        """Delete the copies that a failed stage would have resumed from."""
        for folder in self._set_aside:
            shutil.rmtree(folder, ignore_errors=True)

    def _find(self, key: str) -> StepFiles | None:
        while key not in self._known and (manifest := next(self._earlier, None)):
            self._known = manifest.steps | self._known
        return self._known.get(key)

    def _earlier_manifests(self) -> Iterator[ScoresManifest]:
        for earlier in cached_results(self._ctx, ("scores", self._model), ScoresManifest, any_name=False):
            yield earlier.manifest

    def _restore(self, stage: Stage[Any], plan: StepPlan, files: StepFiles) -> bool:
        """Put a step's stored files in place. Return False if any of them cannot be found."""
        parts = stage.output(plan)
        with tempfile.TemporaryDirectory(dir=self._ctx.work) as scratch:
            folder = Path(scratch) / "restored"
            folder.mkdir()
            for name, md5 in files.items():
                if "/" in name or not self._fetch(md5, self._ctx.data.joinpath(*parts, name), folder / name):
                    return False
            # With a private task's text at hand, the results' own text can be made again where it is missing.
            if plan.private and _has_text(self._ctx.input("tasks", plan.task)) and not _has_text(folder):
                return False
            put_in_place(self._ctx, parts, folder)
        return True

    def _fetch(self, md5: str, usual_place: Path, target: Path) -> bool:
        if is_intact(usual_place, md5):
            shutil.copyfile(usual_place, target)
            return True
        return self._store is not None and fetch_stored(self._store, md5, target, self._ctx.runtime.reuse == "remote")

    @cached_property
    def _store(self) -> DvcStore | None:
        return open_store(self._ctx.root)


def _inputs(plan: StepPlan) -> Iterator[tuple[str, ...]]:
    """Yield each artifact that the step reads, as the parts of its path below data/."""
    if isinstance(plan, PretokenizePlan):
        yield "tasks", plan.task
        if not (plan.tokenizer or plan.as_messages):
            yield ("tokenizer",)
    elif isinstance(plan, PredictPlan):
        yield "prompts", plan.model, plan.task
        if plan.weights and plan.weights.output:
            yield tuple(plan.weights.output)
    else:
        yield "tasks", plan.task
        yield "predictions", plan.model, plan.task


def _has_failures(plan: StepPlan, folder: Path) -> bool:
    """Say whether a server has left some of a step's requests unanswered."""
    if isinstance(plan, PredictPlan):
        return "failed" in Predictions(folder).manifest.ended
    judged = Results(folder).manifest.judged_by if isinstance(plan, EvaluatePlan) else None
    return bool(judged and judged.not_final)


def _has_text(folder: Path) -> bool:
    """Say whether this user's cache holds the private files of the artifact."""
    artifact = AnyArtifact(folder)
    try:
        for name in artifact.manifest.private_files or ():
            artifact.file(name)
    except KilnError:
        return False
    return True

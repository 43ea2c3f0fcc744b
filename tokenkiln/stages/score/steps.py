"""Runs a step of the `score` stage, or restores its result if the step's plan, code and inputs are unchanged.

DVC deletes all of a model's results before it runs the stage. They stay in DVC's cache and on its remote, and each
earlier manifest of the stage says which files belong to which step.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import msgspec

from tokenkiln.artifacts.dvc_store import DvcStore, file_md5, is_intact, open_store
from tokenkiln.artifacts.earlier import earlier_versions, fetch_stored
from tokenkiln.artifacts.folder import AnyArtifact, put_in_place
from tokenkiln.artifacts.ownership import MANIFEST, named_files
from tokenkiln.artifacts.scores import ScoresManifest, StepFiles
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import EvaluatePlan, PredictPlan, PretokenizePlan, plan_values
from tokenkiln.engines import resident
from tokenkiln.stages.code import CodeHashes
from tokenkiln.stages.shipped import has_edits
from tokenkiln.stages.table import STAGES, stage_of
from tokenkiln.util.dvc_run import STAGE_VARIABLE
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import copy_atomic, digest, read_remembered, to_json, write_atomic

StepPlan = PretokenizePlan | PredictPlan | EvaluatePlan


class Steps:
    def __init__(self, model: str, site: Site) -> None:
        self._model, self._site = model, site
        self.made: dict[str, StepFiles] = {}
        self.computed = Counter[str]()  # how often each step was run
        with CodeHashes(site.root) as hashes:
            self._code = {step: hashes.of_stage(step) for step in STAGES["score"].steps}
        # DVC stores nothing of a stage that fails, so predictions wait here until all tasks are done.
        self._unfinished = site.work / "resume" / f"score-{model}"
        self._known: dict[str, StepFiles] = {}
        self._earlier = iter(()) if site.dvc_run and site.dvc_run.repeats_work else self._earlier_manifests()

    def make(self, plan: StepPlan) -> None:
        """Put the step's result in its place under data/."""
        stage, site = stage_of(plan), self._site
        inputs = [AnyArtifact(site.input(*parts)).manifest.checksum for parts in _inputs(plan)]
        key = digest([plan_values(plan), self._code[stage.name], inputs])[:32]
        files = self._find(key)
        if not (files and self._restore(plan, files)):
            self._run(plan)
            self.computed[stage.name] += 1
            folder = site.output(*stage.output(plan))
            files = {name: file_md5(folder / name) for name in sorted(named_files(folder))}
            if isinstance(plan, PredictPlan):
                for name, md5 in files.items():
                    copy_atomic(folder / name, self._unfinished / md5)
                write_atomic(self._unfinished / f"{key}.json", to_json(files))
        self.made[key] = files

    def _run(self, plan: StepPlan) -> None:
        """Run the step here or, if the user has edited its script, by that script."""
        stage, site = stage_of(plan), self._site
        if site.scratch or not has_edits(site.root / "stages" / f"{stage.name}.py"):
            stage.run(plan, site)
            return
        resident.unload()
        command = [sys.executable, "-m", f"stages.{stage.name}", stage.run_name(plan)]
        # Without DVC's variable, the script leaves the run's worker alone. This may be that worker.
        environment = {name: value for name, value in os.environ.items() if name != STAGE_VARIABLE}
        if subprocess.run(command, cwd=site.root, env=environment, check=False).returncode:
            raise KilnError(f"`python {' '.join(command[1:])}` failed. It runs by itself, since it has your edits.")

    def finish(self) -> None:
        """Delete the copies that a failed stage would have resumed from."""
        shutil.rmtree(self._unfinished, ignore_errors=True)

    def _find(self, key: str) -> StepFiles | None:
        if files := read_remembered(self._unfinished / f"{key}.json", StepFiles):
            return files
        while key not in self._known and (manifest := next(self._earlier, None)):
            self._known = manifest.steps | self._known
        return self._known.get(key)

    def _earlier_manifests(self) -> Iterator[ScoresManifest]:
        for content in earlier_versions(self._site, f"data/scores/{self._model}/{MANIFEST}"):
            try:
                yield msgspec.convert(json.loads(content), ScoresManifest)
            except (ValueError, msgspec.ValidationError):
                continue

    def _restore(self, plan: StepPlan, files: StepFiles) -> bool:
        """Return False if a file cannot be had."""
        parts = stage_of(plan).output(plan)
        with tempfile.TemporaryDirectory(dir=self._site.work) as scratch:
            folder = Path(scratch) / "restored"
            folder.mkdir()
            for name, md5 in files.items():
                if "/" in name or not self._fetch(md5, self._site.data.joinpath(*parts, name), folder / name):
                    return False
            # With a private task's text at hand, the results' own text can be made again where it is missing.
            if plan.private and _has_text(self._site.input("tasks", plan.task)) and not _has_text(folder):
                return False
            put_in_place(self._site, parts, folder)
        return True

    def _fetch(self, md5: str, usual_place: Path, target: Path) -> bool:
        for copy in (usual_place, self._unfinished / md5):
            if is_intact(copy, md5):
                shutil.copyfile(copy, target)
                return True
        return self._store is not None and fetch_stored(self._store, md5, target, self._site.runtime.reuse == "remote")

    @cached_property
    def _store(self) -> DvcStore | None:
        return open_store(self._site.root)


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


def _has_text(folder: Path) -> bool:
    """Say whether this user's cache holds the private files of the artifact."""
    artifact = AnyArtifact(folder)
    try:
        for name in artifact.manifest.private_files or ():
            artifact.file(name)
    except KilnError:
        return False
    return True

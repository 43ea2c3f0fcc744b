"""Say what has changed since a student or the pack was made, in its settings or in what it was made from."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from tokenkiln.cli.changes import ask_dvc, locked_plan, plan_differences, plan_md5, upstream_stages, with_defaults
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.dvc_files import locked_outputs, read_stages
from tokenkiln.core.dvc_store import file_md5
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.settings import Options
from tokenkiln.core.stage import plan_path
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.pipeline.configure import PlannedRun, plan_run
from tokenkiln.training.assign import ASSIGNED, shards_hash
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.records import TrainedStudent
from tokenkiln.training.train import hash_of_inputs

_DATA_STAGES = ("tokenizer", "download", "generate", "format", "pack")
_INCOMPARABLE = "params.yaml has a mistake, so nothing can be compared with it ({})"
_WHOLE = ("files", "args", "lora", "fields")


def changes_since_training(root: Path, student: TrainedStudent) -> list[str]:
    """List the changes since a student was trained, each with its stage.

    A newer release of tokenkiln is no change, and neither is an input that has only not been pulled.
    """
    name = student.path.name
    address = f"train@{name}"
    by_dvc = _is_dvcs(root, student.path)
    if not (by_dvc or student.manifest.made_from):
        return []
    try:
        planned = plan_run(root)
    except KilnError as error:
        return [_INCOMPARABLE.format(error)]
    plan, files = planned.plans.get(("train", name)), planned.plan_files()
    if not isinstance(plan, TrainPlan):
        return ["params.yaml no longer has it"]
    if not by_dvc:  # its script was run by hand, so dvc.lock says nothing about it
        with suppress(KilnError):
            if hash_of_inputs(plan, planned.ctx) != student.manifest.made_from:
                return [f"{address}: its settings or its data are others now"]
        return [f"{path} is not that of today's settings" for path in _outdated_plans(root, name, files)]
    return _changes(root, planned, {address, *_logits_behind(plan)}, plan)


def changes_since_packing(root: Path, teacher: str | None) -> list[str]:
    """List the changes since DVC made the pack and a teacher's distributions. It is empty if DVC did not make them."""
    if not _is_dvcs(root, root / "data/packed"):
        return []
    try:
        planned = plan_run(root)
    except KilnError as error:
        return [_INCOMPARABLE.format(error)]
    return _changes(root, planned, {"pack", *_logits_of(teacher, planned)})


def _is_dvcs(root: Path, artifact: Path) -> bool:
    """Say whether an artifact is the one that dvc.lock has."""
    manifest = artifact / MANIFEST
    return manifest.exists() and locked_outputs(root).get(manifest.relative_to(root).as_posix()) == file_md5(manifest)


def _logits_behind(plan: TrainPlan) -> list[str]:
    own = [f"logits@{teacher}-{source}" for source, teacher in plan.data.teachers.items()]
    return [*own, *(_logits_behind(plan.start) if plan.start else ())]


def _logits_of(teacher: str | None, planned: PlannedRun) -> list[str]:
    return [f"logits@{teacher}-{source}" for source in planned.params.sources if teacher]


def _changes(root: Path, planned: PlannedRun, stages: set[str], student: TrainPlan | None = None) -> list[str]:
    """List the changes to these stages and to those before them. No other teacher's `logits` count."""
    upstream, states = upstream_stages(root), json.loads(ask_dvc(root, "status", "--json"))
    locked, files = read_stages(root / "dvc.lock"), planned.plan_files()
    needed, changes = set(stages), list[str]()
    for stage in reversed(upstream):
        if stage not in needed or stage == "configure" or (stage.startswith("logits@") and stage not in stages):
            continue
        needed.update(upstream[stage])
        inputs = {dep["path"]: dep.get("md5") for dep in locked.get(stage, {}).get("deps", ())}
        found = [] if stage in locked else ["it is new"]
        for path in inputs.keys() & files.keys():
            found += _plan_changes(root, path, inputs[path], files[path])
        modified = [path for path in _modified_inputs(states.get(stage, [])) if path not in files]
        if student and stage.startswith("assign@"):  # it depends on every teacher's folder
            found += _teacher_changes(root, student)
            modified = [path for path in modified if path != "data/logits"]
        found += [f"{path} changed" for path in modified]
        changes[:0] = [f"{stage}: {change}" for change in dict.fromkeys(found)]
    return changes


def _outdated_plans(root: Path, student: str, files: dict[str, bytes]) -> Iterator[str]:
    """Yield the plans for a student and its data that `configure` would write anew."""
    for path, content in files.items():
        is_its_own = path.split("/")[2].removesuffix(".json") in _DATA_STAGES or path == plan_path("train", student)
        if is_its_own and (root / path).exists() and (root / path).read_bytes() != content:
            yield path


def _plan_changes(root: Path, path: str, locked_md5: str, now: bytes) -> Iterator[str]:
    """Say how a plan differs from the one that its stage last ran on, apart from the stage's version."""
    if plan_md5(now) == locked_md5:
        return
    if (before := locked_plan(root, path, locked_md5)) is None:
        yield "its settings or input files changed"
        return
    old, new = (with_defaults(path, content) for content in (before, now))
    if _edited_scripts(old["code"]) != _edited_scripts(new["code"]):
        yield "its script changed"
    yield from plan_differences("files", old.get("files", {}), new.get("files", {}))  # those that a check reads
    if old["code"] != new["code"]:  # another release has other fields and defaults, so only given values count
        old["plan"] = {name: cast(Options, old["plan"]).get(name) for name in json.loads(before)["plan"]}
        old, new = _in_both(old, json.loads(now))
    # The tokenizer's copy of the template follows from other settings, whose own stages report them.
    changes = plan_differences("", old["plan"], new["plan"])
    yield from (change for change in changes if not change.startswith("students_template"))


def _in_both(old: Any, new: Any) -> tuple[Any, Any]:
    """Cut two plans down to the fields that both have. Lists of files and users' options stay whole."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return old, new
    shared = [name for name in old if name in new]
    pairs = [(old[name], new[name]) if name in _WHOLE else _in_both(old[name], new[name]) for name in shared]
    first, second = ({name: pair[side] for name, pair in zip(shared, pairs, strict=True)} for side in (0, 1))
    return first, second


def _edited_scripts(code: object) -> list[str]:
    return [part for part in code if isinstance(part, str)] if isinstance(code, list) else []


def _modified_inputs(states: list[object]) -> Iterator[str]:
    for state in states:
        inputs = state.get("changed deps", {}) if isinstance(state, dict) else {}
        yield from (path for path, change in inputs.items() if change == "modified")


def _teacher_changes(root: Path, plan: TrainPlan) -> Iterator[str]:
    """Name the sources for which the student's teacher has other shards than were assigned to it."""
    assigned = root / "data/assigned" / plan.student / ASSIGNED
    for source, shards in json.loads(assigned.read_bytes()).items() if assigned.exists() else ():
        logits = open_if_present(TeacherLogits, root / "data/logits" / plan.data.teachers.get(source, "") / source)
        if logits is not None and shards_hash(logits) != shards:
            yield f"the teacher's distributions for {source} changed"

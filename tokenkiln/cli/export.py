"""`tokenkiln export`: a data set for another trainer, or a student as a model that needs nothing else."""

import json
import re
import shutil
from pathlib import Path

from tokenkiln.cli.outdated import changes_since_packing, changes_since_training
from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.files import new_folder
from tokenkiln.core.terminal import say, warn
from tokenkiln.pipeline.configure import plan_run
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.exports import EXPORTERS
from tokenkiln.training.exports.base import Selection
from tokenkiln.training.records import TrainedStudent


def _require_current(what: str, changes: list[str], allow_outdated: bool) -> None:
    listed = "".join(f"\n  {change}" for change in changes)
    if changes and not allow_outdated:
        raise KilnError(
            f"{what} is out of date. Run `tokenkiln repro` to make it again, or add --allow-outdated to export it as "
            f"it is. Since it was made:{listed}"
        )
    if changes:
        warn(f"{what} is out of date, and --allow-outdated takes it as it is. Since it was made:{listed}")


def export_rows(root: Path, selection: Selection, layout: str, out: Path, allow_outdated: bool = False) -> None:
    """Write a data set in another trainer's layout, and print that trainer's settings and what was left out."""
    layout = choose("--format", layout, EXPORTERS)
    _require_current("the data", changes_since_packing(root, selection.teacher), allow_outdated)
    export = EXPORTERS[layout](selection)
    with new_folder(out) as folder:
        folder.mkdir()
        written = export.write(folder)
    say(f"export: {written} → {out}")
    if settings := export.settings:
        settings = re.sub(r"FOLDER([\w/.]*)", lambda found: json.dumps(f"{out.absolute()}{found[1]}"), settings)
        say(f"Give {layout} these settings:\n\n{settings}\n")
    teachers = sorted({path.parent.parent.name for path in root.glob("data/logits/*/*/*.safetensors")})
    if teachers and not selection.teacher:
        say(f"export: it has no distributions of {' or '.join(teachers)}. --format parquet --teacher NAME keeps those")
    for warning in sorted(export.warnings):
        warn(warning)


def export_student(root: Path, name: str, out: Path, allow_outdated: bool = False) -> None:
    """Write a student as a model that loads by itself, with any adapter merged into its base."""
    name = choose("--student", name, sorted(path.parent.name for path in root.glob("data/students/*/model")))
    student = TrainedStudent(root / "data/students" / name)
    _require_current(f"students.{name}", changes_since_training(root, student), allow_outdated)
    student.check("model/")
    with new_folder(out) as folder:
        if student.manifest.base:
            _merge(root, student, folder)
        else:
            shutil.copytree(student.path / "model", folder, copy_function=shutil.copyfile)
    say(f"export: {name}{', with its adapter merged' if student.manifest.base else ''} → {out}")


def _merge(root: Path, student: TrainedStudent, folder: Path) -> None:
    import torch

    from tokenkiln.models.loading import pick_dtype
    from tokenkiln.training.starting import save_merged

    planned, key = plan_run(root), f"students.{student.path.name}"
    plan = planned.plans.get(("train", student.path.name))
    if not isinstance(plan, TrainPlan) or plan.model.base_key() != student.manifest.base:
        raise KilnError(f"{key}: its adapter was trained on other weights than params.yaml names now. Run `dvc repro`.")
    dtype = pick_dtype(plan.model.loading.dtype, torch.device("cpu"))
    save_merged(plan.model, student.path / "model", folder, planned.ctx, dtype)

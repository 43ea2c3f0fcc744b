"""Save a trained student with its figures and its curves. A round's go on from those of the round before."""

import math
import shutil
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import mean
from typing import Any

from msgspec.structs import replace

from tokenkiln.core.artifact import draft_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.files import to_csv, to_json
from tokenkiln.models.versions import installed_versions
from tokenkiln.training.records import METRICS, Round, StudentManifest, Teaching, TrainedStudent, Validation
from tokenkiln.training.reference import Reference
from tokenkiln.training.starting import save_merged
from tokenkiln.training.student import Student
from tokenkiln.training.trainer import SOURCE_LOSS, DistillationTrainer


@dataclass(frozen=True)
class Result:
    """Where a student is saved, and what its manifest has beside the trainer's figures."""

    folder: Path
    made_from: str
    earlier_rounds: TrainedStudent | None
    this_round: Round | None = None
    reference: Reference | None = None


def validations(trainer: DistillationTrainer) -> list[Validation]:
    """Return the validation results so far, of which the last is for the weights that are kept."""
    entries = [entry for entry in trainer.state.log_history if math.isfinite(entry.get("eval_loss", math.nan))]
    return [
        Validation(
            entry["step"],
            entry["eval_loss"],
            max(entry["eval_kl"], 0.0) if "eval_kl" in entry else None,
            entry.get("eval_accuracy"),
            entry.get("eval_margin"),
        )
        for entry in entries
    ]


def losses_by_source(trainer: DistillationTrainer) -> dict[str, float]:
    """Return each source's validation loss for the weights that are kept."""
    last: dict[str, float] = next((entry for entry in reversed(trainer.state.log_history) if "eval_loss" in entry), {})
    prefix = f"eval_{SOURCE_LOSS}"
    losses = {name.removeprefix(prefix): loss for name, loss in last.items() if name.startswith(prefix)}
    return {source: loss for source, loss in losses.items() if math.isfinite(loss)}


def save_result(
    result: Result,
    student: Student,
    ctx: RunContext,
    trainer: DistillationTrainer,
    weights: Any,
    teaching: Teaching | None,
) -> None:
    """Write the student's artifact to the result's folder."""
    manifest, earlier = _manifest(result, student, trainer, teaching), result.earlier_rounds
    before = manifest.steps - trainer.state.global_step
    tables = {
        name: [(before + entry["step"], entry[name]) for entry in trainer.state.log_history if name in entry]
        for name in ("loss", "margin")
    } | {
        name: [(point.step, getattr(point, name)) for point in manifest.curve if getattr(point, name) is not None]
        for name in ("val_loss", "val_kl", "val_accuracy")
    }
    with draft_artifact(result.folder, ctx.work / "drafts" / f"student-{result.folder.name}", "students") as draft:
        for name, rows in tables.items():
            (draft.path / f"{name}.csv").write_bytes(to_csv(("step", name), rows))
        if result.reference:
            result.reference.write(draft.path)
        if earlier:
            losses = (draft.path / "loss.csv").read_bytes().partition(b"\n")[2]
            (draft.path / "loss.csv").write_bytes(earlier.file("loss.csv").read_bytes() + losses)
        (draft.path / METRICS).write_bytes(to_json(manifest.metrics()))
        if student.plan.training.lora is None or student.plan.saves_adapter:
            student.save(weights, draft.path / "model")
        else:
            student.save(weights, draft.path / "adapter")
            save_merged(student.plan.model, draft.path / "adapter", draft.path / "model", ctx)
            shutil.rmtree(draft.path / "adapter")
        # Safetensors makes files that only their owner can read.
        for file in (draft.path / "model").glob("*.safetensors"):
            shutil.copymode(draft.path / METRICS, file)
        draft.manifest = manifest


def _manifest(
    result: Result, student: Student, trainer: DistillationTrainer, teaching: Teaching | None
) -> StudentManifest:
    plan, arguments, measured = student.plan, trainer.args, validations(trainer)
    earlier = result.earlier_rounds.manifest if result.earlier_rounds else StudentManifest(steps=0, tokenizer="")
    points = [*earlier.curve, *(replace(point, step=earlier.steps + point.step) for point in measured)]
    rounds = list(earlier.rounds)
    if result.this_round:
        kls = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
        rounds.append(replace(result.this_round, kl=mean(kls) if kls else None))
    return StudentManifest(
        steps=earlier.steps + trainer.state.global_step,
        val_loss=measured[-1].val_loss if measured else None,
        val_kl=measured[-1].val_kl if measured else None,
        val_accuracy=measured[-1].val_accuracy if measured else None,
        val_margin=measured[-1].val_margin if measured else None,
        val_loss_by_source=losses_by_source(trainer),
        teaching=teaching,
        tokenizer=student.tokenizer.fingerprint,
        rows_per_step=arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size,
        # With load_best_model_at_end, the last step is measured again on other weights than its own.
        curve=[next(same) for _, same in groupby(points, lambda point: point.step)],
        base=plan.model.base_key() if plan.saves_adapter else None,
        made_from=result.made_from,
        libraries=installed_versions(),
        sources=[name for name, share in (plan.data.mix or {}).items() if share.use != "val" and share.weight != 0],
        rounds=rounds,
        reference=result.reference.model if result.reference else "",
    )

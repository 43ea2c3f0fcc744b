"""Fine-tune or distil one student, measure it on the validation split, and save it."""

import errno
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import set_seed

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turn_tokens import pieces_of_end
from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest, to_csv, to_json
from tokenkiln.core.terminal import counted, is_watched, say, warn
from tokenkiln.distill.assign import shards_hash
from tokenkiln.models import resident
from tokenkiln.models.inference.devices import is_out_of_memory
from tokenkiln.models.loading import pick_device
from tokenkiln.models.versions import installed_versions
from tokenkiln.prepare.records import SPLITS, Packed
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.dataset import PackedDataset
from tokenkiln.training.launch import (
    Checkpoints,
    count_processes,
    keep_first_copy,
    kept_logs,
    last_checkpoint,
    own_turn,
    require_loggers,
    run_together,
    show_steps,
    training_arguments,
)
from tokenkiln.training.memory import estimate, loads_in_turn, memory_advice, require_room
from tokenkiln.training.records import StudentManifest, Teaching, Validation
from tokenkiln.training.student import Student, checked_config, load_student
from tokenkiln.training.teaching import taught_share
from tokenkiln.training.trainer import SOURCE_LOSS, DistillationTrainer

_FEW_STEPS = 20


def train(plan: TrainPlan, ctx: RunContext, made_from: str) -> None:
    """Train and save the student. A killed run resumes if `made_from` and its processes were the same."""
    packed = Packed(ctx.input("packed"))
    if not packed.manifest.splits["train"].rows:
        raise KilnError(f"students.{plan.student}: there is nothing to train on. Add a source.")
    require_loggers(plan)
    device = pick_device(ctx.runtime.device)
    processes = 1 if plan.training.is_baseline else count_processes(plan, ctx.runtime, device)
    row_tokens = min(packed.manifest.seq_len, packed.manifest.splits["train"].tokens)
    needs = estimate(plan, checked_config(plan, ctx, packed), device, row_tokens)
    in_turn = loads_in_turn(plan, needs, processes)
    require_room(plan, ctx, needs, device, processes, in_turn)
    key = digest([made_from, processes])
    resume_folder = ctx.work / "resume" / f"train-{plan.student}-{key[:16]}"
    ctx.locate_model(plan.model.base or plan.model.origin)  # downloads it once, and not in each process
    resident.unload()  # a teacher that an earlier stage left loaded would hold the GPU
    with kept_logs(plan, ctx):
        work = partial(_train_on, plan, ctx, made_from, resume_folder, processes, in_turn)
        run_together(f"train {plan.student}", work, processes, device)
    shutil.rmtree(resume_folder, ignore_errors=True)


def _train_on(
    plan: TrainPlan,
    ctx: RunContext,
    made_from: str,
    resume_folder: Path,
    processes: int,
    in_turn: bool,
    device: torch.device,
) -> None:
    tokenizer, packed, training = Tokenizer(ctx.input("tokenizer")), Packed(ctx.input("packed")), plan.training
    logits = ctx.input("logits", training.teacher) if training.teacher else None
    markup, pieces = (tokenizer.markup, pieces_of_end(tokenizer, plan.template)) if logits else ({}, 0)
    data, held_out = (PackedDataset(packed, split, logits, markup=markup, end_pieces=pieces) for split in SPLITS)
    if ctx.runtime.threads:
        torch.set_num_threads(ctx.runtime.threads)
    if device.type == "cuda":  # cuDNN's attention plans anew for each shape, and padded batches all differ
        torch.backends.cuda.enable_cudnn_sdp(False)
    arguments = training_arguments(plan, resume_folder, device, processes, validates=len(held_out) > 0)
    is_first, checkpoint = arguments.process_index == 0, last_checkpoint(resume_folder)
    teaching = _teaching(training.teacher, packed, data, tokenizer) if training.teacher and is_first else None
    if teaching:
        _say_teaching(plan, teaching, taught_share(packed, data.teachers, "val") if len(held_out) else 1)
    if checkpoint:
        arguments.eval_on_start = False
    if checkpoint and is_first:
        say(f"train {plan.student}: resuming from {checkpoint.name}")
    set_seed(arguments.seed)  # an adapter's first values are random
    with _explained(plan):
        with own_turn(arguments.process_index, processes) if in_turn else nullcontext():
            student = load_student(plan, ctx, tokenizer, packed, arguments.device, is_sharded=bool(arguments.fsdp))
            student.rehearse_saving()
            if student.towers and is_first:
                say(f"train {plan.student}: no text reaches {', '.join(student.towers)}, so that is frozen")
            trainer = DistillationTrainer(
                model=student.model,
                args=arguments,
                train_dataset=data,
                eval_dataset=held_out if len(held_out) else None,
                callbacks=[Checkpoints()],
                alpha=training.alpha if logits else 0,
                divergence=training.divergence,
            )
            if in_turn:
                keep_first_copy(trainer)
        if is_watched():
            show_steps(trainer, f"train {plan.student}")
        if not training.is_baseline:
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        is_default_step = not plan.training.rows_per_step and "gradient_accumulation_steps" not in training.args
        if (
            is_first
            and is_default_step
            and "max_steps" not in training.args
            and 0 < trainer.state.max_steps < _FEW_STEPS
        ):
            warn(
                f"students.{plan.student}: its data makes only {counted(trainer.state.max_steps, 'step')}, which is "
                "few to learn from. Set rows_per_step: 1 for more and smaller ones, or raise args.num_train_epochs."
            )
        curve = _validations(trainer)
        if len(held_out) and (
            arguments.load_best_model_at_end or not curve or curve[-1].step < trainer.state.global_step
        ):
            trainer.evaluate()
        weights = trainer.accelerator.get_state_dict(trainer.model)  # under FSDP, every process takes part
        if not is_first:
            return
        # Quantised weights are packed into floats, which may spell NaN.
        frozen = {name for name, weight in trainer.model.named_parameters() if not weight.requires_grad}
        trained = [tensor for name, tensor in weights.items() if name not in frozen and tensor.dtype == torch.float32]
        if not all(tensor.isfinite().all() for tensor in trained):
            shutil.rmtree(resume_folder, ignore_errors=True)
            raise KilnError(f"students.{plan.student}: training diverged. Lower args.learning_rate.")
        _write(student, ctx, trainer, weights, teaching, made_from)


def _teaching(teacher: str, packed: Packed, data: PackedDataset, tokenizer: Tokenizer) -> Teaching:
    covering = [logits for logits in data.teachers if len(logits)]
    return Teaching(
        teacher=teacher,
        top_k=max((logits.manifest.asked_top_k or logits.manifest.top_k for logits in covering), default=0),
        rows=digest([shards_hash(logits) for logits in covering])[:16],
        share=round(taught_share(packed, data.teachers), 6),
        untaught_tokens=[tokenizer.decode([token]) for token, occurs in data.untaught.items() if occurs],
    )


def _say_teaching(plan: TrainPlan, teaching: Teaching, validation_share: float) -> None:
    rest = ", and the rest take cross-entropy alone" if teaching.share < 1 else ""
    say(f"train {plan.student}: {teaching.share:.1%} of its targets have a row of teacher {teaching.teacher}{rest}")
    if validation_share < 1:
        say(f"train {plan.student}: val_kl covers only the {validation_share:.1%} of validation targets that have one")
    if teaching.untaught_tokens:
        tokens = ", ".join(map(repr, teaching.untaught_tokens))
        say(f"train {plan.student}: {teaching.teacher} does not expect {tokens}, so only the labels teach that")


def _validations(trainer: DistillationTrainer) -> list[Validation]:
    """Return the validation results so far, of which the last is for the weights that are kept."""
    entries = [entry for entry in trainer.state.log_history if math.isfinite(entry.get("eval_loss", math.nan))]
    return [
        Validation(entry["step"], entry["eval_loss"], max(entry["eval_kl"], 0.0) if "eval_kl" in entry else None)
        for entry in entries
    ]


def _losses_by_source(trainer: DistillationTrainer) -> dict[str, float]:
    """Return each source's validation loss for the weights that are kept."""
    last: dict[str, float] = next((entry for entry in reversed(trainer.state.log_history) if "eval_loss" in entry), {})
    prefix = f"eval_{SOURCE_LOSS}"
    losses = {name.removeprefix(prefix): loss for name, loss in last.items() if name.startswith(prefix)}
    return {source: loss for source, loss in losses.items() if math.isfinite(loss)}


def _write(
    student: Student,
    ctx: RunContext,
    trainer: DistillationTrainer,
    weights: Any,
    teaching: Teaching | None,
    made_from: str,
) -> None:
    plan, arguments, measured = student.plan, trainer.args, _validations(trainer)
    # With load_best_model_at_end, the last step is measured again on other weights than its own.
    curve = [next(same) for _, same in groupby(measured, lambda point: point.step)]
    manifest = StudentManifest(
        steps=trainer.state.global_step,
        val_loss=measured[-1].val_loss if curve else None,
        val_kl=measured[-1].val_kl if curve else None,
        val_loss_by_source=_losses_by_source(trainer),
        teaching=teaching,
        tokenizer=student.tokenizer.fingerprint,
        rows_per_step=arguments.train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size,
        curve=curve,
        base=None if plan.training.lora is None else plan.model.base_key(),
        made_from=made_from,
        libraries=installed_versions(),
    )
    figures = {
        "steps": manifest.steps,
        "val_loss": manifest.val_loss,
        "val_kl": manifest.val_kl,
        "top_k": teaching.top_k if teaching and manifest.val_kl is not None else None,
        "val_loss_by_source": manifest.val_loss_by_source or None,
    }
    metrics = {name: value for name, value in figures.items() if value is not None}
    tables = {
        "loss": [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry],
        "val_loss": [(point.step, point.val_loss) for point in curve],
        "val_kl": [(point.step, point.val_kl) for point in curve if point.val_kl is not None],
    }
    with write_artifact(ctx, "students", plan.student) as draft:
        student.save(weights, draft.path / "model")
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        for name, rows in tables.items():
            (draft.path / f"{name}.csv").write_bytes(to_csv(("step", name), rows))
        # Safetensors makes files that only their owner can read.
        for file in (draft.path / "model").glob("*.safetensors"):
            shutil.copymode(draft.path / "metrics.json", file)
        draft.manifest = manifest
    said = "".join(f", {name} {metrics[name]:.4g}" for name in ("val_loss", "val_kl", "top_k") if name in metrics)
    size = f"steps {manifest.steps:,}, sequences a step {manifest.rows_per_step:,}"
    say(f"train {plan.student}: {size}{said} → {ctx.shown('students', plan.student)}")


@contextmanager
def _explained(plan: TrainPlan) -> Iterator[None]:
    """Turn a lack of memory or of disk space, which torch reports only in an exception's text, into a clear error."""
    try:
        yield
    except (SafetensorError, RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise KilnError(f"students.{plan.student}: training runs out of memory. {memory_advice(plan)}") from None
        if found := re.search(r"os error (\d+)|PytorchStreamWriter failed writing|unexpected pos", str(error)):
            code = int(found[1] or errno.ENOSPC)
            raise OSError(code, os.strerror(code)) from None
        raise

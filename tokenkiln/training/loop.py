"""Fine-tune or distil one student, and measure it on the validation split."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from transformers import set_seed

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turn_tokens import pieces_of_end
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.terminal import counted, is_watched, say, warn
from tokenkiln.models import resident
from tokenkiln.models.inference.devices import is_out_of_memory
from tokenkiln.models.loading import dtype_name, pick_device, pick_dtype
from tokenkiln.preparation.records import SPLITS, Packed, PackedData
from tokenkiln.training.assign import shards_hash
from tokenkiln.training.config import TrainPlan
from tokenkiln.training.dataset import PackedDataset
from tokenkiln.training.dpo import USUAL_DPO_BETA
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
from tokenkiln.training.losses import USUAL_BETA
from tokenkiln.training.memory import estimate, loads_in_turn, memory_advice, require_room
from tokenkiln.training.on_policy import RoundMaker
from tokenkiln.training.pair_dataset import PairDataset
from tokenkiln.training.pair_trainer import Keep, PairTrainer
from tokenkiln.training.records import Teaching, TrainedStudent
from tokenkiln.training.reference import Reference
from tokenkiln.training.result import Result, losses_by_source, save_result, validations
from tokenkiln.training.starting import continuing, starting_from
from tokenkiln.training.student import checked_config, load_student
from tokenkiln.training.teaching import taught_share
from tokenkiln.training.trainer import DistillationTrainer

_FEW_STEPS = 20


@dataclass(frozen=True)
class _Split:
    """The examples of one split, and the folder of the teacher's shards for each source that has a teacher."""

    data: PackedData
    logits: dict[str, Path]


@dataclass(frozen=True)
class _Job:
    """One run of the trainer, as each of its processes gets it."""

    plan: TrainPlan
    ctx: RunContext
    train: _Split
    val: _Split
    checkpoints: Path
    processes: int
    in_turn: bool
    result: Result


def train(
    plan: TrainPlan, ctx: RunContext, data: PackedData, earlier: TrainedStudent | None, made_from: str, folder: Path
) -> None:
    """Train a student, or the last of its rounds, and save it in `folder`. `earlier` is what it starts from.

    A killed run resumes if `made_from` is the same, and from a checkpoint if its number of processes is too.
    """
    if not data.manifest.splits["train"].rows:
        raise KilnError(f"students.{plan.student}: there is nothing to train on. Add a source.")
    require_loggers(plan)
    work = ctx.work / "resume" / f"student-{made_from[:16]}"
    is_later_round = bool(plan.training.on_policy and plan.training.on_policy.rounds > 1)
    result = Result(folder, made_from, earlier if is_later_round else None)
    resident.unload()  # a teacher that an earlier stage left loaded would hold the GPU
    device = pick_device(ctx.runtime.device)
    if plan.data.has_pairs and not plan.training.is_baseline:
        dtype = dtype_name(pick_dtype(plan.model.loading.dtype, device))
        result = replace(result, reference=Reference.gather(plan, ctx, data, earlier, dtype))
    if earlier:
        plan, ctx = continuing(plan, earlier, ctx, work / "start")
    processes = 1 if plan.training.is_baseline else count_processes(plan, ctx.runtime, device)
    row_tokens = min(data.manifest.seq_len, data.manifest.splits["train"].tokens)
    needs = estimate(plan, checked_config(plan, ctx, data), device, row_tokens)
    in_turn = loads_in_turn(plan, needs, processes)
    require_room(plan, ctx, needs, device, processes, in_turn)
    ctx.locate_model(plan.model.base or plan.model.origin)  # downloads it once, and not in each process
    train = val = _Split(
        data, {source: ctx.input("logits", name, source) for source, name in plan.data.teachers.items()}
    )
    if plan.data.has_pairs and not data.manifest.splits["val"].examples:
        warn(
            f"students.{plan.student}: no pair is held out, so it will have no val_accuracy. Raise pack.val_fraction, "
            "or add a source of pairs with use: val."
        )
    if plan.rounds:
        mix, logits, figures = RoundMaker(plan, ctx, data, work).make()
        checked_config(plan, ctx, mix)
        train, result = _Split(mix, logits), replace(result, this_round=figures)
    checkpoints = ctx.work / "resume" / f"train-{plan.student}-{digest([made_from, processes])[:16]}"
    with kept_logs(plan, ctx):
        job = _Job(plan, ctx, train, val, checkpoints, processes, in_turn, result)
        run_together(f"train {plan.student}", partial(_train_on, job), processes, device)
    if result.reference:
        result.reference.finish()
    for finished in (checkpoints, work):
        shutil.rmtree(finished, ignore_errors=True)


def measure(
    plan: TrainPlan, ctx: RunContext, trained: TrainedStudent, packed: Packed
) -> tuple[float | None, dict[str, float]]:
    """Return a trained student's loss on the pack's validation split, and on each source's part of that."""
    if not packed.manifest.splits["val"].examples:
        return None, {}
    training = replace(plan.training, lora=plan.training.lora if plan.saves_adapter else None)
    plan, ctx = starting_from(replace(plan, training=training), trained.path / "model", ctx)
    resident.unload()
    checked_config(plan, ctx, packed)
    with tempfile.TemporaryDirectory() as folder, _explained(plan):
        unlogged = replace(training, args=training.args | {"report_to": "none"})
        arguments = training_arguments(
            replace(plan, training=unlogged), Path(folder), pick_device(ctx.runtime.device), 1, False
        )
        student = load_student(plan, ctx, Tokenizer(ctx.input("tokenizer")), packed, arguments.device, is_sharded=False)
        trainer = DistillationTrainer(student.model, arguments, eval_dataset=PackedDataset(packed, "val", {}))
        show_steps(trainer, f"train {plan.student}")
        return trainer.evaluate()["eval_loss"], losses_by_source(trainer)


def _train_on(job: _Job, device: torch.device) -> None:
    plan, ctx, training, resume_folder = job.plan, job.ctx, job.plan.training, job.checkpoints
    tokenizer, processes, in_turn = Tokenizer(ctx.input("tokenizer")), job.processes, job.in_turn
    data, held_out = _datasets(job, tokenizer)
    if ctx.runtime.threads:
        torch.set_num_threads(ctx.runtime.threads)
    if device.type == "cuda":  # cuDNN's attention plans anew for each shape, and padded batches all differ
        torch.backends.cuda.enable_cudnn_sdp(False)
    arguments = training_arguments(plan, resume_folder, device, processes, validates=len(held_out) > 0)
    is_first, checkpoint = arguments.process_index == 0, last_checkpoint(resume_folder)
    teaching = _teaching(plan, job.train.data, data, held_out, tokenizer) if data.teachers and is_first else None
    if teaching:
        _say_teaching(plan, teaching, taught_share(job.val.data, held_out.teachers, "val") if len(held_out) else 1)
    if isinstance(data, PairDataset) and np.isnan(data.reference).any():
        checkpoint = None  # only the starting weights give the reference
    if checkpoint:
        arguments.eval_on_start = False
    if checkpoint and is_first:
        say(f"train {plan.student}: resuming from {checkpoint.name}")
    set_seed(arguments.seed)  # an adapter's first values are random
    reference = job.result.reference if is_first else None
    with _explained(plan), reference.keeping() if reference else nullcontext() as keep:
        with own_turn(arguments.process_index, processes) if in_turn else nullcontext():
            student = load_student(
                plan, ctx, tokenizer, job.train.data, arguments.device, is_sharded=bool(arguments.fsdp)
            )
            student.rehearse_saving()
            if student.towers and is_first:
                say(f"train {plan.student}: no text reaches {', '.join(student.towers)}, so that is frozen")
            trainer = _trainer(
                plan,
                keep,
                model=student.model,
                args=arguments,
                train_dataset=data,
                eval_dataset=held_out if len(held_out) else None,
                callbacks=[Checkpoints()],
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
        curve = validations(trainer)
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
        save_result(job.result, student, ctx, trainer, weights, teaching)


def _datasets(job: _Job, tokenizer: Tokenizer) -> list[PackedDataset]:
    """Return the training data and the validation data."""
    splits = dict(zip(SPLITS, (job.train, job.val), strict=True))
    if job.plan.data.has_pairs:
        reference = job.result.reference
        return [
            PairDataset(own.data, split, reference.logprobs(split) if reference else None)
            for split, own in splits.items()
        ]
    markup, pieces = (tokenizer.markup, pieces_of_end(tokenizer, job.plan.template)) if job.train.logits else ({}, 0)
    return [
        PackedDataset(own.data, split, own.logits, markup=markup, end_pieces=pieces) for split, own in splits.items()
    ]


def _trainer(plan: TrainPlan, keep: Keep | None, **options: Any) -> DistillationTrainer:
    """Make the trainer for a student's loss, with Trainer's own `options`."""
    training = plan.training
    if training.loss == "dpo":
        return PairTrainer(student=plan.student, beta=training.beta or USUAL_DPO_BETA, keep=keep, **options)
    return DistillationTrainer(
        alpha=training.teachers_share if options["train_dataset"].teachers else 0,
        divergence=training.divergence,
        beta=USUAL_BETA if training.beta is None else training.beta,
        **options,
    )


def _teaching(
    plan: TrainPlan, packed: PackedData, data: PackedDataset, held_out: PackedDataset, tokenizer: Tokenizer
) -> Teaching:
    covering = [logits for logits in data.teachers.values() if len(logits)]
    untaught = sorted({token for own in data.untaught.values() for token, occurs in own.items() if occurs})
    return Teaching(
        teacher=" and ".join(dict.fromkeys(plan.data.teachers.values())),
        top_k=max((logits.manifest.asked_top_k or logits.manifest.top_k for logits in covering), default=0),
        rows=digest(
            [[shards_hash(logits) for logits in held_out.teachers.values() if len(logits)], list(plan.data.mix or ())]
        )[:16],
        share=round(taught_share(packed, data.teachers), 6),
        untaught_tokens=[tokenizer.decode([token]) for token in untaught],
    )


def _say_teaching(plan: TrainPlan, teaching: Teaching, validation_share: float) -> None:
    rest = ", and the rest take cross-entropy alone" if teaching.share < 1 else ""
    say(f"train {plan.student}: {teaching.share:.1%} of its targets have a row from {teaching.teacher}{rest}")
    if 0 < validation_share < 1:
        say(f"train {plan.student}: val_kl covers only the {validation_share:.1%} of validation targets that have one")
    if teaching.untaught_tokens:
        tokens = ", ".join(map(repr, teaching.untaught_tokens))
        say(f"train {plan.student}: {teaching.teacher} does not expect {tokens}, so only the labels teach that")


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

"""Fine-tunes or distils one student, and measures it on the validation split."""

import dataclasses
import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import TrainingArguments

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.packed import SPLITS, Packed
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import StudentManifest
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.config.plans import TrainPlan
from tokenkiln.config.schema import Template
from tokenkiln.engines.devices import pick_device, pick_dtype
from tokenkiln.engines.loading import load_weights
from tokenkiln.inference.model import context_length
from tokenkiln.loading.dataset import PackedDataset, Tensors
from tokenkiln.loading.loss import target_losses
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.train.trainer import (
    DistillingTrainer,
    arguments_on,
    isolates_packed_examples,
    last_checkpoint,
    student_logits,
)
from tokenkiln.tokenization.resolve import require_same_tokenizer
from tokenkiln.tokenization.saving import save_for_transformers
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import digest, to_json
from tokenkiln.util.tables import to_csv
from tokenkiln.util.terminal import progress, say

_DEFAULT_ARGS = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "report_to": "none",
    "seed": 1337,
}


def train(plan: TrainPlan, site: Site) -> None:
    tokenizer, packed, teacher = Tokenizer(site.input("tokenizer")), Packed(site.input("packed")), plan.training.teacher
    logits = site.input("logits", teacher) if teacher else None
    data, held_out = (
        PackedDataset(packed, split, logits, packed=True, shift_labels=False, verify=True) for split in SPLITS
    )
    device = pick_device(site.runtime.device)
    model = _load(plan, site, tokenizer, packed).to(device)
    collate = partial(data.collate, unpack=not isolates_packed_examples(model))

    checksums = [packed.manifest.checksum]
    if logits:
        checksums += [TeacherLogits(logits / source.name).manifest.checksum for source in packed.manifest.sources]
    key = digest([dataclasses.asdict(plan), stage_code(site.root, "train"), checksums])
    side = site.work / "resume" / f"train-{plan.student}-{key[:16]}"
    losses: list[tuple[int, float]] = []  # by step
    steps = 0
    if plan.training.args.get("max_steps") != 0:  # an untrained baseline; to Trainer, 0 would mean no limit
        arguments = _arguments(plan, side, device)
        if checkpoint := last_checkpoint(side):
            say(f"train {plan.student}: resuming from {checkpoint.name}")
        options = {"train_dataset": data, "eval_dataset": held_out if len(held_out) else None, "data_collator": collate}
        trainer = DistillingTrainer(plan.training.alpha, model=model, args=arguments, **options)
        with _disk_errors():
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        losses = [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]
        steps = trainer.state.global_step
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            shutil.rmtree(side, ignore_errors=True)
            raise KilnError(f"students.{plan.student}: training diverged. Lower args.learning_rate.")

    measured = _held_out(model, held_out, collate, plan.student)
    metrics = {"steps": steps, **measured}
    with writing(site, "students", plan.student) as draft, _disk_errors():
        model.config.use_cache = True
        model.save_pretrained(draft.path / "model")
        save_for_transformers(tokenizer, draft.path / "model", _chat_template(plan.template, tokenizer))
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        (draft.path / "loss.csv").write_bytes(to_csv(("step", "loss"), losses))
        draft.manifest = StudentManifest(
            steps=steps,
            val_loss=measured.get("val_loss"),
            val_kl=measured.get("val_kl"),
            tokenizer=tokenizer.fingerprint,
        )
    shutil.rmtree(side, ignore_errors=True)
    figures = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
    say(f"train {plan.student}: {figures} → {site.shown('students', plan.student)}")


def _chat_template(template: Template, tokenizer: Tokenizer) -> str | None:
    """The one that the student was trained on, in a form that needs none of our settings."""
    if not template.jinja:
        return tokenizer.spec.chat_templates.get("default")
    if template.add_bos and tokenizer.bos_id is not None:
        return "{{ bos_token }}" + template.jinja
    return template.jinja


@contextmanager
def _disk_errors() -> Iterator[None]:
    """safetensors and torch report a failed write only in the text of their own exceptions."""
    try:
        yield
    except (SafetensorError, RuntimeError) as error:
        if found := re.search(r"os error (\d+)|PytorchStreamWriter failed writing|unexpected pos", str(error)):
            code = int(found[1] or errno.ENOSPC)
            raise OSError(code, os.strerror(code)) from None
        raise


def _load(plan: TrainPlan, site: Site, tokenizer: Tokenizer, packed: Packed) -> Any:
    key = plan.model.origin.key
    if not packed.manifest.splits["train"].rows:
        raise KilnError(f"{key}: there is nothing to train on. Add a source.")
    require_same_tokenizer(tokenizer, plan.tokenizer, site, key)
    if site.runtime.threads:
        torch.set_num_threads(site.runtime.threads)
    # Weights stay float32, or small updates would be rounded away. `dtype` sets the precision of the arithmetic.
    model = load_weights(plan.model, site.locate_model(plan.model.origin), torch.float32, None)
    if (size := model.get_input_embeddings().weight.shape[0]) < tokenizer.vocab_size:
        raise KilnError(f"{key}: it has {size:,} tokens, and the data's tokenizer has {tokenizer.vocab_size:,}.")
    longest = min(packed.manifest.seq_len, max(packed.index(split)["length"].max(initial=0) for split in SPLITS))
    if longest > context_length(model.config):
        raise KilnError(f"{key}: its context is {context_length(model.config):,} tokens. Lower pack.seq_len to that.")
    return model


def _arguments(plan: TrainPlan, side: Path, device: torch.device) -> TrainingArguments:
    dtype = pick_dtype(plan.model.loading.dtype, device)
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    fixed = {
        "output_dir": str(side),
        "remove_unused_columns": False,
        "use_cpu": device.type == "cpu",
        "label_names": ["labels"],
    }
    usual = {"dataloader_pin_memory": device.type == "cuda", "prediction_loss_only": True}
    try:
        arguments = arguments_on(device, **_DEFAULT_ARGS | precision | usual | plan.training.args | fixed)
    except (TypeError, ValueError) as error:
        raise KilnError(f"students.{plan.student}.args: {error}") from None
    if arguments.n_gpu > 1:
        arguments._n_gpu = 1  # DataParallel would cut the teacher's rows apart from their labels
    return arguments


@torch.no_grad()
def _held_out(
    model: Any, data: PackedDataset, collate: Callable[[list[Tensors]], Tensors], name: str
) -> dict[str, float]:
    sums, counts = torch.zeros(2, dtype=torch.float64), torch.zeros(2)
    with progress(f"validate {name}", len(data), "rows") as advance:
        for item in data:
            batch = {key: value.to(model.device) for key, value in collate([item]).items()}
            cross_entropy, _, kl = target_losses(student_logits(model.eval(), batch), batch)
            sums += torch.stack([cross_entropy.sum(), kl.sum()]).cpu()
            counts += torch.tensor([len(cross_entropy), len(kl)])
            advance(1)
    means = zip(("val_loss", "val_kl"), sums, counts, strict=True)
    return {metric: float(total / count) for metric, total, count in means if count}

"""A student's TrainingArguments."""

import importlib.util
import os
from pathlib import Path

import torch
from transformers import TrainingArguments

from tokenkiln.config.plans import TrainPlan
from tokenkiln.config.schema import Options
from tokenkiln.engines.devices import pick_dtype
from tokenkiln.util.errors import KilnError

_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "report_to": "none",
    "seed": 1337,
}
_CURVE = {"eval_strategy": "steps", "eval_steps": 0.25, "eval_on_start": True}
_LOGGERS = {"tensorboard": ("tensorboard", "tensorboardX"), "azure_ml": ("azureml",), "flyte": ("flytekit",)}


class _PlacedArguments(TrainingArguments):
    """Left alone, Trainer takes the first card whichever one the model is on."""

    @property
    def device(self) -> torch.device:
        super().device  # noqa: B018 - it sets accelerate up, and makes the first card the current one
        device = torch.device(os.environ["ACCELERATE_TORCH_DEVICE"])
        torch.cuda.set_device(device)
        return device


def arguments_on(device: torch.device, **options: object) -> TrainingArguments:
    if device.type != "cuda" or not device.index or torch.distributed.is_initialized():
        return TrainingArguments(**options)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # where accelerate puts the model and the batches
    return _PlacedArguments(**options)


def require_loggers(plan: TrainPlan) -> None:
    """Not `configure`'s job, since a teammate who only pulls needs none of them."""
    names = plan.training.args.get("report_to") or []
    for name in [names] if isinstance(names, str) else names:
        packages = _LOGGERS.get(name, (str(name),))
        if name not in ("none", "all") and not any(map(importlib.util.find_spec, filter(str.isidentifier, packages))):
            raise KilnError(
                f"students.{plan.student}.args.report_to: {name} is not installed. Install that logger's package, or "
                "leave report_to out: `dvc plots show` and the report have the curves."
            )


def _accumulation(plan: TrainPlan, given: Options, processes: int) -> Options:
    if not (rows := plan.training.rows_per_step):
        return {}
    size = given["per_device_train_batch_size"]
    if rows % (size * processes):
        raise KilnError(
            f"students.{plan.student}.rows_per_step: {rows} is no multiple of per_device_train_batch_size ({size}) "
            f"times runtime.train_processes ({processes})."
        )
    return {"gradient_accumulation_steps": rows // (size * processes)}


def training_arguments(
    plan: TrainPlan, side: Path, device: torch.device, processes: int, validates: bool
) -> TrainingArguments:
    dtype, given = pick_dtype(plan.model.loading.dtype, device), _DEFAULTS | plan.training.args
    usual = {
        "bf16": dtype == torch.bfloat16 and not given.get("fp16"),
        "fp16": dtype == torch.float16 and not given.get("bf16"),
        "dataloader_pin_memory": device.type == "cuda",
        "per_device_eval_batch_size": given["per_device_train_batch_size"],
    }
    if given.get("eval_strategy", "steps") == "steps":
        usual |= _CURVE
    fixed: Options = {"output_dir": str(side), "use_cpu": device.type == "cpu", "label_names": ["labels"]}
    if not validates:
        fixed |= {"eval_strategy": "no", "eval_on_start": False}
    if processes == 1:  # there is nothing to shard over, and transformers would refuse
        given = {name: value for name, value in given.items() if not name.startswith("fsdp")}
    try:
        arguments = arguments_on(device, **usual | given | fixed | _accumulation(plan, given, processes))
    except (TypeError, ValueError) as error:
        raise KilnError(f"students.{plan.student}.args: {error}") from None
    if arguments.n_gpu > 1:  # one process was asked for
        arguments._n_gpu = 1
    return arguments

"""Set up a training run: its TrainingArguments, a process for each GPU, safe checkpoints, and its progress line."""

import importlib.util
import os
import pickle
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn
from transformers import (
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from tokenkiln.core.context import RunContext, RuntimeConfig
from tokenkiln.core.errors import KilnError
from tokenkiln.core.settings import Options
from tokenkiln.core.terminal import progress, say
from tokenkiln.models.loading import pick_dtype
from tokenkiln.training.config import TrainPlan

USUAL_SEED = 1337
_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "num_train_epochs": 1,
    "logging_steps": 1,
    "report_to": "none",
    "seed": USUAL_SEED,
}
_CURVE = {"eval_strategy": "steps", "eval_steps": 0.25, "eval_on_start": True}
_LOGGERS = {"tensorboard": ("tensorboard", "tensorboardX"), "azure_ml": ("azureml",), "flyte": ("flytekit",)}

_LOG_FOLDER = "TENSORBOARD_LOGGING_DIR"
# With these, Trainer's batches depend on the number of processes.
_ONE_PROCESS_ONLY = {
    "dataloader_drop_last": (True,),
    "train_sampling_strategy": ("group_by_length", "batch_rebalance"),
}

_COMPLETE = "complete"
_SAVE_EVERY_S = 600


class _PlacedArguments(TrainingArguments):
    """TrainingArguments for a GPU other than the first, which Trainer would otherwise take."""

    @property
    def device(self) -> torch.device:
        super().device  # noqa: B018 - it sets accelerate up, and makes the first card the current one
        device = torch.device(os.environ["ACCELERATE_TORCH_DEVICE"])
        torch.cuda.set_device(device)
        return device


def arguments_on(device: torch.device, **options: object) -> TrainingArguments:
    """Make TrainingArguments that train on this device."""
    if device.type != "cuda" or not device.index or torch.distributed.is_initialized():
        return TrainingArguments(**options)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # where accelerate puts the model and the batches
    return _PlacedArguments(**options)


def require_loggers(plan: TrainPlan) -> None:
    """Raise an error if a logger in `report_to` is missing. `configure` does not, since pulling needs none."""
    names = plan.training.args.get("report_to") or []
    for name in [names] if isinstance(names, str) else names:
        packages = _LOGGERS.get(name, (str(name),))
        if name not in ("none", "all") and not any(map(importlib.util.find_spec, filter(str.isidentifier, packages))):
            raise KilnError(
                f"students.{plan.student}.args.report_to: {name} is not installed. Install that logger's package, or "
                "leave report_to out: `dvc plots show` and the report have the curves."
            )


@contextmanager
def kept_logs(plan: TrainPlan, ctx: RunContext) -> Iterator[None]:
    """Send TensorBoard's files to a new folder that no stage owns. Trainer would put them among the checkpoints."""
    if _LOG_FOLDER in os.environ:
        yield
        return
    run = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    folder = ctx.data / "tensorboard" / plan.student / run
    os.environ[_LOG_FOLDER] = str(folder)
    try:
        yield
    finally:
        del os.environ[_LOG_FOLDER]
        if folder.exists():
            say(f"train {plan.student}: TensorBoard's events → {folder.relative_to(ctx.root)}")


def training_arguments(
    plan: TrainPlan, resume_folder: Path, device: torch.device, processes: int, validates: bool
) -> TrainingArguments:
    """Make a student's TrainingArguments from our defaults and its `args`, with checkpoints in `resume_folder`."""
    dtype, given = pick_dtype(plan.model.loading.dtype, device), _DEFAULTS | plan.training.args
    usual: Options = {
        "bf16": dtype == torch.bfloat16 and not given.get("fp16"),
        "fp16": dtype == torch.float16 and not given.get("bf16"),
        "dataloader_pin_memory": device.type == "cuda",
        "per_device_eval_batch_size": given["per_device_train_batch_size"],
    }
    if plan.training.loss == "dpo":  # Trainer's usual rate would wreck the model, and its `eval_loss` is not DPO's
        usual["learning_rate"] = 1e-6 if plan.training.lora is None else 1e-5
        usual |= {"metric_for_best_model": "dpo_loss"} if given.get("load_best_model_at_end") else {}
    checkpointing = [value or {} for name, value in plan.training.args.items() if name.endswith("checkpointing_kwargs")]
    if not any(options.get("use_reentrant") for options in checkpointing):
        usual["ddp_find_unused_parameters"] = True  # with checkpointing, Trainer would promise that all are used
    if given.get("eval_strategy", "steps") == "steps":
        usual |= _CURVE
    fixed: Options = {"output_dir": str(resume_folder), "use_cpu": device.type == "cpu", "label_names": ["labels"]}
    fixed["gradient_accumulation_steps"] = plan.training.batches_per_step // processes
    if not validates:
        fixed |= {"eval_strategy": "no", "eval_on_start": False}
    if processes == 1:  # there is nothing to shard over, and transformers would refuse
        given = {name: value for name, value in given.items() if not name.startswith("fsdp")}
    try:
        arguments = arguments_on(device, **usual | given | fixed)
    except (TypeError, ValueError) as error:
        raise KilnError(f"students.{plan.student}.args: {error}") from None
    if arguments.n_gpu > 1:  # one process was asked for
        arguments._n_gpu = 1
    return arguments


def count_processes(plan: TrainPlan, runtime: RuntimeConfig, device: torch.device) -> int:
    """Return the most processes that this machine offers, and that give the same training as a single one."""
    training, offered = plan.training, _offered_processes(runtime, device)
    batches = training.batches_per_step
    count = max(number for number in range(1, offered + 1) if batches % number == 0)
    cause = f"they must share a step's {batches} batches evenly. Set rows_per_step to use more"
    for name, values in _ONE_PROCESS_ONLY.items():
        if training.args.get(name) in values:
            count, cause = 1, f"args.{name} would give them other batches"
    if count < offered:
        say(f"train {plan.student}: it uses {count} of {offered} processes (runtime.train_processes), since {cause}")
    elif count > 1:
        say(f"train {plan.student}: it uses {count} processes")
    return count


def _offered_processes(runtime: RuntimeConfig, device: torch.device) -> int:
    """Return `runtime.train_processes`, or else the number of GPUs."""
    if device.type == "cpu":
        return runtime.train_processes or 1
    cards = torch.cuda.device_count() if device.type == "cuda" and device.index is None else 1
    if (runtime.train_processes or cards) > cards:
        raise KilnError(
            f"runtime.train_processes: each needs its own GPU, and runtime.device ({runtime.device}) gives {cards}."
        )
    return runtime.train_processes or cards


def run_together(label: str, work: Callable[[torch.device], None], count: int, device: torch.device) -> None:
    """Call `work` in `count` processes that form one process group. They die if this process does."""
    if count == 1:
        work(device)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_member, (work, count, device.type, Path(folder)), count)
        except (ProcessRaisedException, ProcessExitedException) as error:
            for failure in sorted(Path(folder).glob("failed-*")):
                raise pickle.loads(failure.read_bytes()) from None
            if isinstance(error, ProcessRaisedException):
                raise
            raise KilnError(f"{label}: {error}, as happens when memory runs out. Run again to resume.") from None


def _member(rank: int, work: Callable[[torch.device], None], count: int, kind: str, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # they meet through a file, and talk on loopback
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))))
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    elif kind == "cpu":  # accelerate would say "cpu:0", onto which transformers 5.17 cannot load a checkpoint
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    backend = "cuda:nccl,cpu:gloo" if kind == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, (folder / "meeting").as_uri(), world_size=count, rank=rank)
    try:
        work(device)
    except (KilnError, OSError) as error:
        (folder / f"failed-{rank}").write_bytes(pickle.dumps(error))
        raise
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


@contextmanager
def own_turn(rank: int, count: int) -> Iterator[None]:
    """Run the block in one process at a time, and in the first process last."""

    def wait(turns: int) -> None:
        for _ in range(turns):
            torch.distributed.all_reduce(torch.zeros(1))  # by gloo, which waits longer than NCCL

    wait(count - 1 - rank)
    yield
    wait(rank + 1)


def keep_first_copy(trainer: Any) -> None:
    """Free the weights of all processes but the first, from which FSDP is then to take each one's share.

    Every process has loaded real weights, since the probes run on them and must agree. Buffers stay as they are.
    """
    trainer.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading = True
    if trainer.args.process_index:
        for weight in trainer.model.parameters():
            weight.data = weight.new_zeros(()).expand_as(weight)


def _is_of_use(args: TrainingArguments, state: TrainerState) -> bool:
    """Say whether to save a checkpoint at this step. The last step's is of use only as a candidate for the best."""
    return state.global_step < state.max_steps or args.load_best_model_at_end


class Checkpoints(TrainerCallback):
    """A callback that saves at least every ten minutes, and marks each checkpoint that is complete."""

    def __init__(self) -> None:
        self._saved = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Ask for a checkpoint if the last one is too old."""
        overdue = torch.tensor(time.monotonic() - self._saved > _SAVE_EVERY_S, dtype=torch.int32)
        if args.world_size > 1:  # all must save at the same step, so one clock decides
            torch.distributed.broadcast(overdue := overdue.to(args.device), 0)
        control.should_save = (control.should_save or bool(overdue)) and _is_of_use(args, state)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Skip a checkpoint that nothing would use."""
        control.should_save = control.should_save and _is_of_use(args, state)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Mark the new checkpoint as complete, and only then delete the older ones."""
        PartialState().wait_for_everyone()
        self._saved = time.monotonic()
        if not state.is_world_process_zero or state.global_step >= state.max_steps:  # no run resumes from the end
            return
        newest = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        (newest / _COMPLETE).touch()
        for other in set(newest.parent.glob("checkpoint-*")) - {newest}:
            (other / _COMPLETE).unlink(missing_ok=True)
            if str(other) != state.best_model_checkpoint:
                shutil.rmtree(other)


def last_checkpoint(folder: Path) -> Path | None:
    """Return the newest complete checkpoint in a folder, or None."""
    whole = [marker.parent for marker in folder.glob(f"checkpoint-*/{_COMPLETE}")]
    return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)


class _Steps(TrainerCallback):
    def __init__(self, label: str) -> None:
        self._label, self._open = label, ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._advance = self._open.enter_context(progress(self._label, state.max_steps - state.global_step, "steps"))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._advance(1)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._open.close()


def show_steps(trainer: Any, label: str) -> None:
    """Replace Trainer's own progress output with a count of steps, for `tokenkiln repro` to draw."""
    for own in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(own)
    if trainer.args.process_index == 0:
        trainer.add_callback(_Steps(label))

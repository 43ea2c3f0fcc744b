"""Checkpoints that are safe to resume from."""

import shutil
import time
from pathlib import Path

import torch
from accelerate import PartialState
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

_COMPLETE = "complete"
_SAVE_EVERY_S = 600


def _is_of_use(args: TrainingArguments, state: TrainerState) -> bool:
    """The last step's checkpoint serves only as a candidate for the best one."""
    return state.global_step < state.max_steps or args.load_best_model_at_end


class Checkpoints(TrainerCallback):
    def __init__(self) -> None:
        self._saved = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        overdue = torch.tensor(time.monotonic() - self._saved > _SAVE_EVERY_S, dtype=torch.int32)
        if args.world_size > 1:  # all must save at the same step, so one clock decides
            torch.distributed.broadcast(overdue := overdue.to(args.device), 0)
        control.should_save = (control.should_save or bool(overdue)) and _is_of_use(args, state)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_save and _is_of_use(args, state)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Older checkpoints go only once this one is whole."""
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
    whole = [marker.parent for marker in folder.glob(f"checkpoint-*/{_COMPLETE}")]
    return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)

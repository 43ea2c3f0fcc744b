"""transformers' Trainer with the distillation loss, and checkpoints that are safe to resume from."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tokenkiln.loading.loss import distillation_loss

_COMPLETE = "complete"
_SAVE_EVERY_S = 600


class _PlacedArguments(TrainingArguments):
    """Left alone, Trainer takes the first card whichever one the model is on."""

    @property
    def device(self) -> torch.device:
        super().device  # noqa: B018 - it sets accelerate up, and makes the first card the current one
        device = torch.device(os.environ["ACCELERATE_TORCH_DEVICE"])
        torch.cuda.set_device(device)
        return device


def arguments_on(device: torch.device, **options: object) -> TrainingArguments:
    if device.type != "cuda" or not device.index:
        return TrainingArguments(**options)
    os.environ["ACCELERATE_TORCH_DEVICE"] = str(device)  # where accelerate puts the model and the batches
    return _PlacedArguments(**options)


def student_logits(model: Any, batch: Mapping[str, Tensor]) -> Tensor:
    return model(
        **{name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch},
        use_cache=False,
    ).logits


@torch.no_grad()
def isolates_packed_examples(model: Any) -> bool:
    """Whether restarting position_ids hides earlier tokens. It does not for recurrent models, and some older ones."""
    if getattr(model, "_is_stateful", False):
        return False
    positions = torch.tensor([[0, 1, 2, 0, 1, 2]], device=model.device)
    pair = torch.tensor([[1, 2, 3, 1, 2, 3], [3, 0, 2, 1, 2, 3]], device=model.device)
    try:
        first, second = (
            student_logits(model.eval(), {"input_ids": ids[None], "position_ids": positions})[0, 3:] for ids in pair
        )
    except (TypeError, ValueError, RuntimeError):
        return False
    return torch.allclose(first, second, rtol=0, atol=1e-6)


class DistillingTrainer(Trainer):
    def __init__(self, alpha: float, **options: object) -> None:
        super().__init__(callbacks=[_Checkpoints()], **options)
        self._alpha = alpha
        self.model_accepts_loss_kwargs = True  # the loss is divided by all accumulated batches' targets

    def compute_loss(
        self,
        model: Any,
        inputs: Mapping[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, dict[str, Tensor]]:
        logits = student_logits(model, inputs)
        loss = distillation_loss(logits, inputs, self._alpha, num_items_in_batch)
        if self.args.average_tokens_across_devices and num_items_in_batch is not None:
            loss = loss * self.accelerator.num_processes
        return (loss, {"logits": logits}) if return_outputs else loss


class _Checkpoints(TrainerCallback):
    def __init__(self) -> None:
        self._saved = time.monotonic()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        overdue = time.monotonic() - self._saved > _SAVE_EVERY_S
        control.should_save = (control.should_save or overdue) and state.global_step < state.max_steps

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_save = control.should_save and state.global_step < state.max_steps

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Older checkpoints go only once this one is whole."""
        newest = Path(args.output_dir) / f"checkpoint-{state.global_step}"
        (newest / _COMPLETE).touch()
        for other in set(newest.parent.glob("checkpoint-*")) - {newest}:
            (other / _COMPLETE).unlink(missing_ok=True)
            shutil.rmtree(other)
        self._saved = time.monotonic()


def last_checkpoint(folder: Path) -> Path | None:
    whole = [marker.parent for marker in folder.glob(f"checkpoint-*/{_COMPLETE}")]
    return max(whole, key=lambda path: int(path.name.partition("-")[2]), default=None)

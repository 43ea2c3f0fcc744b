"""Under `tokenkiln repro`, a count of steps takes the place of Trainer's bars and its line for each step."""

from contextlib import ExitStack
from typing import Any

from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from tokenkiln.util.terminal import progress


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
    for own in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(own)
    if trainer.args.process_index == 0:
        trainer.add_callback(_Steps(label))

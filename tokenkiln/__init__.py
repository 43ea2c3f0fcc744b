"""The public names. They load on first use, so that `import tokenkiln` never pays for torch."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from tokenkiln._old_names import OldNames

if TYPE_CHECKING:
    from tokenkiln.evaluation.harness.model import LmEvalModel
    from tokenkiln.loading.loss import distillation_loss
    from tokenkiln.loading.trainer import DistillationTrainer
    from tokenkiln.loading.workspace import Workspace
    from tokenkiln.stages.predict.custom import GenerationRequest
    from tokenkiln.stages.script import run_stage
    from tokenkiln.util.errors import KilnError

__all__ = [
    "DistillationTrainer",
    "GenerationRequest",
    "KilnError",
    "LmEvalModel",
    "Workspace",
    "distillation_loss",
    "run_stage",
]

_HOMES = {
    "DistillationTrainer": "loading.trainer",
    "GenerationRequest": "stages.predict.custom",
    "KilnError": "util.errors",
    "LmEvalModel": "evaluation.harness.model",
    "Workspace": "loading.workspace",
    "distillation_loss": "loading.loss",
    "run_stage": "stages.script",
}

sys.meta_path.insert(0, OldNames())


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenkiln' has no attribute {name!r}")
    return getattr(import_module(f"tokenkiln.{_HOMES[name]}"), name)

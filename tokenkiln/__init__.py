"""The public names. They load on first use, so that `import tokenkiln` never pays for torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenkiln.core.scripts import require_upgrade_if_outdated

if TYPE_CHECKING:
    from tokenkiln.core.errors import KilnError
    from tokenkiln.evaluation.custom_generator import GenerationRequest
    from tokenkiln.evaluation.lm_eval.backend import LmEvalModel
    from tokenkiln.pipeline.script import run_stage
    from tokenkiln.pipeline.standalone import prepare
    from tokenkiln.training.loss import distillation_loss
    from tokenkiln.training.trainer import DistillationTrainer
    from tokenkiln.training.workspace import Workspace

__version__ = "0.2.0"
__all__ = [
    "DistillationTrainer",
    "GenerationRequest",
    "KilnError",
    "LmEvalModel",
    "Workspace",
    "distillation_loss",
    "prepare",
    "run_stage",
]

_HOMES = {
    "DistillationTrainer": "training.trainer",
    "GenerationRequest": "evaluation.custom_generator",
    "KilnError": "core.errors",
    "LmEvalModel": "evaluation.lm_eval.backend",
    "Workspace": "training.workspace",
    "distillation_loss": "training.loss",
    "prepare": "pipeline.standalone",
    "run_stage": "pipeline.script",
}

require_upgrade_if_outdated()  # here, since an outdated script fails in its own imports, before it calls any of ours


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenkiln' has no attribute {name!r}")
    return getattr(import_module(f"tokenkiln.{_HOMES[name]}"), name)

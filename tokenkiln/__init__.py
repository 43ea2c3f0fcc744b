"""Read what the pipeline made. Names load on first use, so that `import tokenkiln` never pays for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenkiln.loading.loss import distillation_loss
    from tokenkiln.loading.workspace import Workspace
    from tokenkiln.stages.predict.custom import GenerationRequest
    from tokenkiln.util.errors import KilnError

__all__ = ["GenerationRequest", "KilnError", "Workspace", "distillation_loss"]

_HOMES = {
    "GenerationRequest": "stages.predict.custom",
    "KilnError": "util.errors",
    "Workspace": "loading.workspace",
    "distillation_loss": "loading.loss",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenkiln' has no attribute {name!r}")
    return getattr(import_module(f"tokenkiln.{_HOMES[name]}"), name)

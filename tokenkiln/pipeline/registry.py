"""The list of stages, which the runner, `configure`, `status`, `verify` and `clean` all read.

dvc.yaml has the same stages with their inputs, and a test holds the two together. `configure` is not listed, since it
has no plan: it writes the others' plans.
"""

from importlib import import_module
from typing import Any

from tokenkiln.core.stage import Stage

# Each of these modules has a `STAGE`. A stage stands after those whose plans or outputs it reads.
_MODULES = (
    "chat.tokenizer_stage",
    "preparation.download",
    "preparation.generate",
    "preparation.format",
    "evaluation.task",
    "preparation.pack",
    "distill.logits",
    "training.assign",
    "training.train",
    "evaluation.score",
    "report.stage",
)

_LISTED = [import_module(f"tokenkiln.{module}").STAGE for module in _MODULES]
STAGES: dict[str, Stage[Any]] = {stage.name: stage for listed in _LISTED for stage in (*listed.steps, listed)}


def is_built_in(address: str) -> bool:
    """Say whether a stage of DVC's, such as `score_student@tuned`, is tokenkiln's and not the user's own."""
    return address.partition("@")[0].removesuffix("_student") in STAGES


def stage_of(plan: object) -> Stage[Any]:
    """Return the stage that a plan is for."""
    return next(stage for stage in STAGES.values() if isinstance(plan, stage.plan_type))

"""The divergences that a student can be distilled with. To add one, write its module and list its name here."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `configure` checks a name against the list, and must not import torch
    from torch import Tensor

LOSSES = (
    "forward",
    "reverse",
    "jsd",
)
USUAL_ALPHA = USUAL_BETA = 0.5


@dataclass(frozen=True)
class Buckets:
    """Both distributions over each target's stored tokens and one bucket for all others, as [targets, k + 1]."""

    student_logprobs: "Tensor"
    teacher_probs: "Tensor"
    teacher_logprobs: "Tensor"  # 0 in an unused bucket
    is_used: "Tensor"  # false where the teacher stored fewer than k tokens, or left none out
    beta: float = USUAL_BETA  # the teacher's share in a mixture of both


@dataclass(frozen=True)
class Loss:
    """A divergence between the teacher and the student."""

    divergence: Callable[[Buckets], "Tensor"]  # gives one value for each target
    least_tail: float = 0  # for the teacher's last bucket, which rounding for storage can leave at 0
    keeps_label: bool = False  # gives the target's own token a bucket, where the teacher's top k lack it
    at_ends: tuple[str, str] | None = None  # the losses that take its place at beta 0 and 1, if it takes a beta


def load_loss(name: str, beta: float = USUAL_BETA) -> Loss:
    """Return the loss of a name in `LOSSES`."""
    loss: Loss = import_module(f"{__name__}.{name}").LOSS
    return load_loss(loss.at_ends[int(beta)]) if loss.at_ends and beta in (0, 1) else loss

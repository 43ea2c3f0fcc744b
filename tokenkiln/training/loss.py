"""The distillation loss, from a teacher's top k with one more bucket for all other tokens."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tokenkiln.core.errors import KilnError, choose
from tokenkiln.training.losses import LOSSES, USUAL_BETA, Buckets, load_loss

IGNORED = -100
NEVER = -1e30  # the logit of a token that is not there. With -inf, gradients would be NaN


@dataclass(frozen=True)
class Targets:
    """A batch's targets in order, each with its teacher's top k. Without a teacher, its `logprobs` are all -inf."""

    labels: Tensor  # [targets]
    ids: Tensor  # [targets, k]
    logprobs: Tensor
    actual: Tensor  # the teacher's log-probability of the label, or NaN where that is not known
    temperature: float
    weights: Tensor | None = None  # a factor on each target's cross-entropy

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Tensor) -> "Targets":
        return self._mapped(lambda tensor: tensor[rows])

    def to(self, device: torch.device) -> "Targets":
        """Return a copy on this device."""
        return self._mapped(lambda tensor: tensor.to(device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Targets":
        tensors: dict[str, Any] = {name: change(own) for name, own in vars(self).items() if isinstance(own, Tensor)}
        return replace(self, **tensors)

    @property
    def covered(self) -> Tensor:
        """Say for each target whether it has a teacher distribution."""
        return self.logprobs[:, 0] > -torch.inf

    @property
    def label_is_stored(self) -> Tensor:
        """Say for each target whether its own token is among the teacher's top k."""
        return ((self.ids == self.labels[:, None]) & (self.logprobs > -torch.inf)).any(1)


def targets_of(batch: Mapping[str, Tensor], with_teacher: bool = True) -> tuple[Tensor, Targets]:
    """Return a mask of the batch's positions that predict a target, and those targets."""
    labels, taught = batch["labels"], batch.get("teacher_mask") if with_teacher else None
    wanted = labels != IGNORED
    predicting = wanted
    if "labels_are_shifted" not in batch:
        wanted[:, 0] = False  # nothing stands before it
        predicting = wanted.roll(-1, 1)
    labels = labels[wanted]
    width = 1 if taught is None else batch["teacher_ids"].shape[1]
    ids, actual = labels.new_zeros(len(labels), width), torch.full(labels.shape, torch.nan, device=labels.device)
    logprobs = torch.full(ids.shape, -torch.inf, device=labels.device)
    if taught is None:
        return predicting, Targets(labels, ids, logprobs, actual, 1.0)
    covered, rows = taught[wanted], wanted[taught]  # the caller may have masked more labels
    ids[covered], logprobs[covered] = batch["teacher_ids"][rows], batch["teacher_logprobs"][rows].float()
    if "teacher_actual" in batch:
        actual[covered] = batch["teacher_actual"][rows].float()
    return predicting, Targets(labels, ids, logprobs, actual, float(batch.get("teacher_temperature", 1.0)))


def sparse_kl(
    logits: Tensor, ids: Tensor, logprobs: Tensor, divergence: str = "forward", beta: float = USUAL_BETA
) -> Tensor:
    """Return each target's divergence from the teacher's top k. `logprobs` is -inf where the teacher stored fewer."""
    loss, student = load_loss(divergence, beta), logits.float().log_softmax(-1)
    stored = logprobs > -torch.inf
    ids = torch.where(stored, ids, ids[:, :1])
    # Summing the others, rather than subtracting from 1, stays exact when the student's tail is tiny.
    student_tail = student.scatter(1, ids, NEVER).logsumexp(-1, keepdim=True)
    probs = logprobs.float().exp()
    tail = (1 - probs.sum(-1, keepdim=True)).clamp(min=loss.least_tail)
    has_tail = student_tail > NEVER / 2  # otherwise the row holds every token
    teacher = torch.cat([probs, tail * has_tail], -1)
    total = teacher.sum(-1, keepdim=True)  # rounding for storage can leave it above 1
    is_used = torch.cat([stored, has_tail], -1)
    buckets = Buckets(
        student_logprobs=torch.cat([student.gather(1, ids), student_tail], -1),
        teacher_probs=teacher / total,
        teacher_logprobs=(torch.cat([logprobs.float(), tail.log()], -1) - total.log()).masked_fill(~is_used, 0),
        is_used=is_used,
        beta=beta,
    )
    return loss.divergence(buckets)


def target_losses(
    logits: Tensor, tempered: Tensor, targets: Targets, divergence: str = "forward", beta: float = USUAL_BETA
) -> tuple[Tensor, Tensor]:
    """Return every target's cross-entropy, and each covered target's divergence. `tempered` is logits / T."""
    cross_entropy = torch.nn.functional.cross_entropy(logits, targets.labels, reduction="none")
    covered = targets.covered
    if not covered.any():
        return cross_entropy, cross_entropy[:0]
    taught = targets[covered]
    ids, logprobs = taught.ids, taught.logprobs
    if load_loss(divergence, beta).keeps_label:
        own = taught.actual.masked_fill(taught.label_is_stored | taught.actual.isnan(), -torch.inf)
        ids, logprobs = torch.cat([ids, taught.labels[:, None]], 1), torch.cat([logprobs, own[:, None]], 1)
    return cross_entropy, sparse_kl(tempered[covered], ids, logprobs, divergence, beta)


@dataclass(frozen=True)
class Objective:
    """The mix of losses: `alpha` is the weight of the divergence, and the rest goes to the cross-entropy."""

    alpha: float = 0.5
    divergence: str = "forward"
    beta: float = USUAL_BETA

    def __post_init__(self) -> None:
        for name, value in (("alpha", self.alpha), ("beta", self.beta)):
            if not 0 <= value <= 1:
                raise KilnError(f"{name}: must be from 0 to 1, but is {value}.")
        object.__setattr__(self, "divergence", choose("divergence", self.divergence, LOSSES))

    def total(self, cross_entropy: Tensor, kl: Tensor, targets: Targets) -> Tensor:
        """Sum the mixed loss over targets. A target with no teacher distribution takes cross-entropy alone."""
        if targets.weights is not None:
            cross_entropy = cross_entropy * targets.weights
        from_labels = (cross_entropy * (1 - self.alpha * targets.covered.float())).sum()
        return from_labels + self.alpha * targets.temperature**2 * kl.sum()


def distillation_loss(
    logits: Tensor,
    batch: Mapping[str, Tensor],
    alpha: float = 0.5,
    num_items: Tensor | int | None = None,
    divergence: str = "forward",
    beta: float = USUAL_BETA,
) -> Tensor:
    """Return the mean over targets of alpha * T² * KL + (1 - alpha) * cross-entropy, at the teacher's temperature T.

    A target with no teacher distribution takes cross-entropy alone. `num_items` replaces the number of targets as the
    divisor, for gradient accumulation.
    """
    objective = Objective(alpha, divergence, beta)
    predicting, targets = targets_of(batch, with_teacher=alpha > 0)
    chosen = logits[predicting].float()
    tempered = chosen if targets.temperature == 1 else chosen / targets.temperature
    total = objective.total(*target_losses(chosen, tempered, targets, objective.divergence, beta), targets)
    return total / (max(len(targets), 1) if num_items is None else num_items)

"""Distillation from a teacher's top k, with one more bucket for all other tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tokenkiln.loading.dataset import IGNORED
from tokenkiln.util.errors import KilnError


def sparse_kl(logits: Tensor, ids: Tensor, logprobs: Tensor) -> Tensor:
    """KL(teacher ‖ student) for each row. `logprobs` is -inf where a ragged row has no entry."""
    student = logits.float().log_softmax(-1)
    stored = logprobs > -torch.inf
    ids = torch.where(stored, ids, ids[:, :1])
    # Summing the others, rather than subtracting from 1, stays exact when the student's tail is tiny.
    student_tail = student.scatter(1, ids, torch.finfo(student.dtype).min).logsumexp(-1, keepdim=True)
    probs = logprobs.float().exp()
    tail = (1 - probs.sum(-1, keepdim=True)).clamp(min=0)
    tail = tail.masked_fill(stored.sum(-1, keepdim=True) >= logits.shape[-1], 0)  # no token is left for a tail
    teacher = torch.cat([probs, tail], -1)
    teacher = teacher / teacher.sum(-1, keepdim=True)  # rounding for storage can leave a sum above 1
    buckets = torch.cat([student.gather(1, ids), student_tail], -1).masked_fill(teacher == 0, 0)
    return (torch.xlogy(teacher, teacher) - teacher * buckets).sum(-1)


def target_losses(logits: Tensor, batch: Mapping[str, Tensor], with_kl: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's cross-entropy, which targets have a teacher row, and the KL of those."""
    labels, taught = batch["labels"], batch.get("teacher_mask")
    if taught is None or not with_kl:
        taught = torch.zeros_like(labels, dtype=torch.bool)
    if "labels_are_shifted" not in batch:
        logits, labels, taught = logits[:, :-1], labels[:, 1:], taught[:, 1:]
    targets = labels != IGNORED
    logits, covered = logits[targets].float(), taught[targets]
    cross_entropy = torch.nn.functional.cross_entropy(logits, labels[targets], reduction="none")
    if not covered.any():
        return cross_entropy, covered, cross_entropy[:0]
    rows = targets[taught]  # the caller may have masked more labels
    scaled = logits[covered] / batch.get("teacher_temperature", 1.0)
    return cross_entropy, covered, sparse_kl(scaled, batch["teacher_ids"][rows], batch["teacher_logprobs"][rows])


def distillation_loss(
    logits: Tensor, batch: Mapping[str, Tensor], alpha: float = 0.5, num_items: Tensor | int | None = None
) -> Tensor:
    """The mean over targets of alpha * T² * KL + (1 - alpha) * cross-entropy, at the teacher's temperature T.

    A target with no teacher row takes cross-entropy alone. `num_items` replaces the number of targets as the divisor,
    for gradient accumulation.
    """
    if not 0 <= alpha <= 1:
        raise KilnError(f"alpha: must be from 0 to 1, but is {alpha}.")
    cross_entropy, covered, kl = target_losses(logits, batch, with_kl=alpha > 0)
    from_labels = (cross_entropy * (1 - alpha * covered.float())).sum()
    from_teacher = alpha * batch.get("teacher_temperature", 1.0) ** 2 * kl.sum()
    if num_items is None:
        num_items = max(len(cross_entropy), 1)
    return (from_labels + from_teacher) / num_items

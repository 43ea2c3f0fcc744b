"""The distillation loss written the direct way, on every position's logits. The chunked one is compared with it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def full_logits_loss(model: Any, batch: Mapping[str, Tensor], alpha: float) -> Tensor:
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "attention_mask") if name in batch}
    labels, temperature = batch["labels"][:, 1:], batch.get("teacher_temperature", 1.0)
    logits = model(**inputs, use_cache=False).logits[:, :-1][labels != -100].float()
    cross_entropy = torch.nn.functional.cross_entropy(logits, labels[labels != -100], reduction="none")
    if not alpha:
        return cross_entropy.mean()
    covered = batch["teacher_mask"][:, 1:][labels != -100]
    student, probs = (logits[covered] / temperature).log_softmax(-1), batch["teacher_logprobs"].exp()
    ids = torch.where(probs > 0, batch["teacher_ids"], batch["teacher_ids"][:, :1])
    student_tail = student.scatter(1, ids, torch.finfo(student.dtype).min).logsumexp(-1, keepdim=True)
    tail = (1 - probs.sum(-1, keepdim=True)).clamp(min=0) * (probs.shape[1] < logits.shape[1])
    teacher = torch.cat([probs, tail], -1)
    teacher = teacher / teacher.sum(-1, keepdim=True)
    buckets = torch.cat([student.gather(1, ids), student_tail], -1).masked_fill(teacher == 0, 0)
    kl = (torch.xlogy(teacher, teacher) - teacher * buckets).sum()
    return ((cross_entropy * (1 - alpha * covered)).sum() + alpha * temperature**2 * kl) / len(cross_entropy)


def random_batch(rows: int, length: int, vocab: int, k: int, prompt: int = 1) -> dict[str, Tensor]:
    """Every token after the prompt is a target, with a teacher row that holds 90% of the probability."""
    seeded = torch.Generator().manual_seed(0)
    ids = torch.randint(2, vocab, (rows, length), generator=seeded)
    taught = (torch.arange(length) >= prompt).expand(rows, -1)
    firsts = ids[taught][:, None] + torch.randint(0, 2, (int(taught.sum()), 1), generator=seeded)  # half hold the label
    return {
        "input_ids": ids,
        "labels": ids.where(taught, -100),
        "teacher_mask": taught,
        "teacher_ids": (firsts + torch.arange(k)) % vocab,
        "teacher_logprobs": (0.9 * torch.randn(len(firsts), k, generator=seeded).softmax(1)).log(),
    }

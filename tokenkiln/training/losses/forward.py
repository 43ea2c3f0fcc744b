"""KL(teacher ‖ student), which makes the student cover all that the teacher finds likely."""

import torch
from torch import Tensor

from tokenkiln.training.losses import Buckets, Loss


def _forward_kl(buckets: Buckets) -> Tensor:
    teacher = buckets.teacher_probs
    return (torch.xlogy(teacher, teacher) - teacher * buckets.student_logprobs.masked_fill(teacher == 0, 0)).sum(-1)


LOSS = Loss(_forward_kl)

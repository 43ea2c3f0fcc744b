"""The generalised Jensen-Shannon divergence of GKD (arXiv 2306.13649), as TRL computes it.

With M = beta * teacher + (1 - beta) * student, it is beta * KL(teacher ‖ M) + (1 - beta) * KL(student ‖ M). That tends
to 0 at both ends, so beta 0 stands for the forward KL and beta 1 for the reverse one.
"""

import math

import torch
from torch import Tensor

from tokenkiln.training.losses import Buckets, Loss


def _jsd(buckets: Buckets) -> Tensor:
    beta, is_used = buckets.beta, buckets.is_used
    student, teacher = buckets.student_logprobs.masked_fill(~is_used, 0), buckets.teacher_logprobs
    mixture = torch.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    both = beta * buckets.teacher_probs * (teacher - mixture) + (1 - beta) * student.exp() * (student - mixture)
    return (both * is_used).sum(-1)


LOSS = Loss(_jsd, least_tail=1e-30, at_ends=("forward", "reverse"))  # the tail needs a logarithm

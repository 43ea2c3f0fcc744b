"""KL(student ‖ teacher), which keeps the student away from what the teacher finds unlikely."""

from torch import Tensor

from tokenkiln.training.losses import Buckets, Loss


def _reverse_kl(buckets: Buckets) -> Tensor:
    student, is_used = buckets.student_logprobs, buckets.is_used
    return (student.exp() * is_used * (student.masked_fill(~is_used, 0) - buckets.teacher_logprobs)).sum(-1)


# From a tail of 0 it would be infinite. The student's own token is where the student is most likely to be wrong.
LOSS = Loss(_reverse_kl, least_tail=1e-6, keeps_label=True)

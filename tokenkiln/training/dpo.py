"""Direct preference optimisation (arXiv 2305.18290): a pair's loss is -log sigmoid(beta * ((c - c0) - (r - r0))).

c and r are the sums of the student's log-probabilities over the chosen and the rejected answer. c0 and r0 are those of
the model that it starts as, the "reference", which a batch holds as numbers.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tokenkiln.training.loss import targets_of

USUAL_DPO_BETA = 0.1


class PairObjective:
    """The loss of one batch from `PairDataset`, as a function of each target's cross-entropy."""

    def __init__(self, batch: Mapping[str, Tensor], beta: float) -> None:
        self._beta, self._reference = beta, batch["reference"]
        # An answer's number is even if it is chosen, and the next odd one if it is rejected.
        self._answers = batch["answer_of_token"][targets_of(batch, with_teacher=False)[0]]
        self.lengths = torch.bincount(self._answers, minlength=len(self._reference))
        self._is_real = self.lengths[::2] > 0  # a pair that only fills a process's last batch has no labels
        self.count = int(self._is_real.sum())

    def logprobs(self, cross_entropy: Tensor) -> Tensor:
        """Return the log-probability of each answer."""
        answers = self._answers.to(cross_entropy.device)
        return cross_entropy.new_zeros(len(self._reference)).index_add(0, answers, -cross_entropy)

    def log_ratios(self, cross_entropy: Tensor) -> Tensor:
        """Return how much likelier each answer is than under the reference, in nats."""
        return self.logprobs(cross_entropy).to(self._reference.device) - self._reference

    def margins(self, cross_entropy: Tensor) -> Tensor:
        """Return by how much each pair's chosen answer has gained more than its rejected one, times beta."""
        ratios = self.log_ratios(cross_entropy)
        return self._beta * (ratios[::2] - ratios[1::2])[self._is_real]

    def __call__(self, cross_entropy: Tensor) -> Tensor:
        """Return the sum of the pairs' losses."""
        return -torch.nn.functional.logsigmoid(self.margins(cross_entropy)).sum()
